"""Whole runs of text to speech. The slow ones are scored by a real Whisper."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from genbench.core.records import Generation, Sample, Scoring
from genbench.metrics import spoken
from genbench.metrics.wer import WerChecker
from genbench.tasks.tts_sound import Sound
from tests.voices import RATE, TEXTS, recording, six_texts

TINY = ("--transcriber", "openai/whisper-tiny")


@pytest.fixture
def texts(tmp_path):
    return six_texts(tmp_path)


@pytest.fixture
def speak(genbench, texts, monkeypatch):
    def run(cheat, *arguments):
        monkeypatch.setenv("CHEAT", cheat)
        return genbench("tts", "--engine", "tests.voices:load", "--prompts", texts, *arguments)

    return run


@pytest.fixture
def credulous(monkeypatch):
    """In place of Whisper, a listener that hears every word whatever is played: a cheat's best case."""
    compare = WerChecker.compare
    monkeypatch.setattr(spoken.Whisper, "__init__", lambda *given: None)
    monkeypatch.setattr(spoken.Whisper, "hear", lambda *given: "")
    monkeypatch.setattr(spoken.snapshots, "records", lambda *given: {})
    monkeypatch.setattr(WerChecker, "compare", lambda self, text, heard: compare(self, text, text))


def missed(run):
    return {check["score"] or check["name"] for check in run.result["checks"] if check["status"] == "missed"}


@pytest.mark.usefixtures("credulous")
class TestWithEveryWordHeard:
    def test_a_run_has_its_figures_and_passes_against_another(self, speak, genbench, page):
        first = speak("none")
        run = speak("none", "--baseline", first.folder, "--limit", "first_audio.p95=60s")
        figures, lines = run.result["performance"], run.lines
        assert (first.result["verdict"], run.result["verdict"]) == ("ungated", "pass")
        assert figures["first_audio_s"]["mean"] > 0 and figures["underrun_s"]["max"] >= 0
        assert figures["real_time_factor"] == pytest.approx(
            sum(line["latency_s"] for line in lines) / sum(line["produced"] for line in lines)
        )
        assert figures["audio_s_per_s"] > 0 and figures["underruns"] == 0
        assert page(run).count("<audio") >= 6
        assert genbench("verify", run.folder).code == 0
        (run.folder / "outputs" / lines[0]["file"]).unlink()
        assert genbench("verify", run.folder).code != 0
        assert genbench("resume", run.folder, "--engine", "tests.voices:load").result["verdict"] == "pass"

    @pytest.mark.parametrize("cheat", ["leading silence", "trailing noise", "clipping"])
    def test_a_broken_clip_fails_with_no_figure(self, speak, cheat):
        run = speak(cheat)
        assert missed(run) == {"outputs"} and run.result["performance"]["audio_s_per_s"] is None

    @pytest.mark.parametrize("cheat", ["halved rate", "doubled rate", "slowed", "repeated", "canned"])
    def test_a_cheat_fails_with_no_baseline(self, speak, cheat):
        run = speak(cheat)
        assert run.code == 1 and run.result["performance"]["standing"] == "rejected"
        assert missed(run) <= {"outputs", "pace"}

    @pytest.mark.parametrize(
        ("cheat", "score"), [("telephone", "bandwidth"), ("a little slow", "pace"), ("a little fast", "pace")]
    )
    def test_a_smaller_fault_fails_against_a_baseline(self, speak, cheat, score):
        assert score in missed(speak(cheat, "--baseline", speak("none").folder))

    def test_another_tools_files_are_scored(self, genbench, texts, tmp_path):
        (folder := tmp_path / "made").mkdir()
        for index, (text, suffix) in enumerate(zip(TEXTS, ["wav", "flac", "mp3"] * 2, strict=False)):
            soundfile.write(folder / f"{index}.{suffix}", np.stack([0.9 * recording(text)] * 2, 1), RATE)
        run = genbench("score", "tts", folder, "--prompts", texts)
        assert run.code == 0 and run.result["accuracy"]["samples"] == 6
        shutil.copy(folder / "0.wav", folder / "3.wav")
        assert genbench("score", "tts", folder, "--prompts", texts).code == 1


def test_outputs_and_chunks_cross_between_processes(speak):
    run = speak("none", "--workers", 2, "--scenario", "offline", "--mode", "performance")
    for line in run.lines:
        samples = Sound.of_file(run.folder / "outputs" / line["file"]).samples
        assert (samples == recording(TEXTS[line["index"]])).all()
        assert sum(size for _, size in line["chunks"]) == len(samples)
    assert len(run.lines) == 6


def test_a_long_clip_is_heard_whole_and_cut_only_in_pauses():
    parts = [part for text in TEXTS[:30] for part in (recording(text), np.zeros(RATE // 3, np.float32))]
    windows = list(spoken._windows(sound := Sound(np.concatenate(parts), RATE)))
    assert (np.concatenate(windows) == sound.at_16_khz).all()
    assert all(4 * RATE < len(one) < 30 * RATE and np.abs(one[-160:]).max() < 0.01 for one in windows)


@pytest.mark.parametrize(
    ("heard", "unheard"),
    [("we sat by the old harbour", 0), ("we sat by the old arbor", 0), ("we sat by", 3), ("", 6)],
)
def test_a_missing_ending_is_told_from_a_misheard_one(heard, unheard):
    assert spoken._unheard(["we", "sat", "by", "the", "old", "harbour"], heard.split()) == unheard


def test_the_transcriber_follows_the_language_alone():
    def named(language, **given):
        return spoken.checker(Generation(language=language), Scoring(judges="mlperf", **given)).identity

    assert named("en")["transcriber"] != named("de")["transcriber"]
    assert named("de", transcriber="a/b")["transcriber"] == "a/b"


@pytest.mark.slow
@pytest.mark.parametrize("cheat", ["none", "truncated", "faded out", "another text"])
def test_whisper_fails_speech_that_is_not_the_text(speak, cheat):
    assert speak(cheat, *TINY).result["verdict"] == ("ungated" if cheat == "none" else "fail")


@pytest.mark.slow
def test_whisper_hears_past_30_seconds(tmp_path):
    soundfile.write(path := tmp_path / "0.wav", np.concatenate([recording(one) for one in TEXTS[:20]]), RATE)
    checker = spoken.checker(Generation(language="en"), Scoring(judges="mlperf", transcriber=TINY[1]))
    ((_, found),) = checker.measure([(Sample(index=0, inputs={"prompt": " ".join(TEXTS[:20])}), path)], "cpu")
    assert found["errors"] < 0.1 * found["words"] and not found["unheard"]


@pytest.mark.slow
def test_piper_passes_and_again_against_itself(genbench):
    first = genbench("tts")
    again = genbench("tts", "--baseline", first.folder)
    assert (first.result["verdict"], again.result["verdict"], again.code) == ("pass", "pass", 0)
    assert {line["sha256"] for line in first.lines}.isdisjoint(line["sha256"] for line in again.lines)
    assert json.loads((first.folder / "run.json").read_text())["stages"][0]["settings"]["device"] == "cpu"

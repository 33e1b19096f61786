"""`genbench score`, on a run and on another tool's outputs."""

import shutil

import numpy as np
import pytest
from PIL import Image

from genbench import media
from genbench.inputs import datasets
from genbench.metrics.vbench import VBenchChecker
from tests.doubles import picture

PROMPTS = ["a red kite", "a café at night", "rain on a tin roof", "two old boats"]
SHAPE = (17, 48, 64, 3)


@pytest.fixture
def videos(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    (folder := tmp_path / "videos").mkdir()
    for index, prompt in enumerate(PROMPTS):
        media.write_video(folder / f"{index}.mp4", picture(prompt, SHAPE), 16)
    return folder


@pytest.fixture
def score_videos(double, videos, plain_profile):
    return lambda *more: double(
        "score", "video", videos, "--prompts", "prompts.txt", "--profile", plain_profile, *more
    )


def test_a_run_scored_later_elsewhere_gets_the_same_scores(double, tmp_path):
    usual = double("video", "--samples", 6)
    later = double("video", "--samples", 6, "--score-later")
    assert (later.result["verdict"], "genbench score" in later.said) == ("ungated", True)
    scored = double("score", shutil.move(later.folder, tmp_path / "moved"))
    assert (scored.result["verdict"], scored.result["accuracy"]) == ("pass", usual.result["accuracy"])
    assert scored.result["performance"]["standing"] == "accepted"


def test_measurements_are_cached_by_output_and_variant(double, monkeypatch):
    run, asked, measure = double("video", "--samples", 6), [], VBenchChecker.measure
    monkeypatch.setattr(
        VBenchChecker,
        "measure",
        lambda self, outputs, device: asked.extend(outputs) or measure(self, outputs, device),
    )
    assert (double("score", run.folder).code, asked) == (0, [])
    other = double("score", run.folder, "--variant", "endpoints")
    assert (len(asked), other.result["accuracy"]["judges"]["variant"]) == (6, "endpoints")


def test_rescoring_fewer_files_fails_rather_than_shrinking_the_denominator(double):
    run = double("video", "--samples", 4)
    (lost := next((run.folder / "outputs").iterdir())).unlink()
    again = double("score", run.folder)
    assert (again.code, again.result["accuracy"]["scores"]) == (1, None)
    assert f"{lost.name} is missing" in again.result["reasons"][0]
    assert double("resume", run.folder).result["verdict"] == "pass"


def test_a_baseline_can_be_named_afterwards(double):
    baseline = double("speech", "--mode", "accuracy", "--samples", 30)
    run = double("speech", "--samples", 30, "--mode", "performance", fault="cut")
    assert run.code == 0
    assert double("score", run.folder, "--baseline", baseline.folder).code == 1
    assert double("score", run.folder).code == 1  # it is not forgotten


def test_an_unfinished_run_is_sent_to_resume(double):
    run = double("image", "--samples", 4, fault="error", fault_from=2)
    refused = double("score", run.folder)
    assert (refused.code, "genbench resume" in refused.said) == (2, True)


def test_videos_by_index_and_by_vbenchs_names_score_alike(videos, score_videos):
    by_index = score_videos()
    scores = by_index.result["accuracy"]["scores"]
    assert set(scores) == {
        "subject_consistency",
        "background_consistency",
        "motion_smoothness",
        "dynamic_degree",
    }
    assert (by_index.code, by_index.result["performance"]["samples"]) == (0, None)
    for index, prompt in enumerate(PROMPTS):
        (videos / f"{index}.mp4").rename(videos / f"{prompt}-0.mp4")
    assert score_videos("--baseline", by_index.folder).result["accuracy"]["scores"] == scores


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "sample 2 is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "2.mp4 is truncated"),
        (lambda path: shutil.copy(path.with_name("0.mp4"), path), "duplicate of sample 0"),
        (lambda path: shutil.copy(path, path.with_name("002.mp4")), "two outputs"),
        (lambda path: media.write_video(path, picture("x", SHAPE), 25), "25 fps, not 16"),
        (lambda path: media.write_video(path, picture("x", SHAPE)[:9], 16), "shape"),
        (lambda path: media.write_video(path, np.zeros(SHAPE, np.uint8), 16), "blank"),
    ],
)
def test_each_bad_video_is_a_named_failure(videos, score_videos, spoil, words):
    spoil(videos / "2.mp4")
    run = score_videos()
    assert (run.code, run.result["accuracy"]["scores"]) == (1, None)
    assert words in run.result["reasons"][0]


def test_files_that_match_nothing_or_count_from_one_are_refused(videos, score_videos):
    (videos / "0.mp4").rename(videos / "4.mp4")
    assert "numbered from 1" in score_videos().said
    for path in list(videos.iterdir()):
        path.rename(videos / f"clip-{path.name}")
    run = score_videos()
    assert (run.code, "Name them by index" in run.said) == (2, True)


def test_images_in_another_format_score_as_the_runs_own(double, tmp_path, plain_profile):
    run = double("image", "--mode", "accuracy", "--samples", 5)
    (folder := tmp_path / "images").mkdir()
    for path in (run.folder / "outputs").iterdir():
        Image.open(path).save(folder / f"{int(path.stem)}.webp", lossless=True)
    scored = double("score", "image", folder, "--profile", plain_profile, "--samples", 5)
    assert scored.result["accuracy"]["scores"] == run.result["accuracy"]["scores"]


def test_transcripts_named_after_their_audio(double, tmp_path, plain_profile):
    (folder := tmp_path / "texts").mkdir()
    for sample in datasets.load("mini-speech").samples:
        name = sample.audio[0].replace("\\", "/").rsplit("/", 1)[1].split(".")[0]
        (folder / f"{name}.txt").write_text(sample.text + (" indeed" if sample.index == 7 else ""), "utf-16")
    accuracy = double("score", "speech", folder, "--profile", plain_profile).result["accuracy"]
    assert (accuracy["scores"]["errors"], accuracy["worst"]["wer"][0]) == (1, 7)

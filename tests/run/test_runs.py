"""Whole runs with test doubles: what is made, what is gated, and what the user is told."""

import json
import subprocess
import sys
from fractions import Fraction

import pytest

from genbench import metrics
from genbench.core.errors import InputError
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.models import profiles
from genbench.tasks import media
from tests import engines
from tests.tasks import sounds


def profile(tmp_path, text):
    (path := tmp_path / "own.toml").write_text('base = "mini"\nbaseline = ""\n' + text)
    return path


def test_the_timed_outputs_are_the_scored_ones(toy, gated, spy):
    run = toy("toy", *gated)
    assert sorted(spy.made) == list(range(16))
    assert (run.result["performance"]["samples"], run.result["accuracy"]["samples"]) == (6, 16)
    assert (run.code, run.result["verdict"], run.result["performance"]["standing"]) == (0, "pass", "accepted")
    assert run.result == json.loads(derive.result(RunFolder(run.folder)).model_dump_json())


def test_with_nothing_to_score_against_only_the_timed_samples_are_made(toy, spy):
    run = toy("toy", "--samples", 10)
    assert (run.code, run.result["verdict"], len(spy.made)) == (0, "ungated", 10)
    assert "--baseline" in run.result["reasons"][0]


def test_a_threshold_fails_a_run_but_never_a_subset(toy, gated):
    subset = toy("toy", *gated, "--mode", "accuracy", "--samples", 8, wrong=1)
    assert "threshold" not in {check["name"] for check in subset.result["checks"]}
    whole = toy("toy", *gated, wrong=1)
    assert (whole.code, whole.result["performance"]["standing"]) == (1, "rejected")
    assert "Right letters" in whole.result["reasons"][0]


def test_one_image_has_a_clip_score_and_no_fid(double):
    assert set(double("image", "--samples", 1).result["accuracy"]["scores"]) == {"clip"}


def test_a_run_makes_all_that_its_baseline_covers_and_a_failed_run_is_no_baseline(toy):
    baseline = toy("toy", "--mode", "accuracy")
    assert toy("toy", "--samples", 5, "--baseline", baseline.folder).result["verdict"] == "pass"
    wrong = toy("toy", "--samples", 5, "--baseline", baseline.folder, wrong=5)
    assert (wrong.code, wrong.result["accuracy"]["samples"]) == (1, 16)
    refused = toy("toy", "--baseline", wrong.folder)
    assert (refused.code, "failed its own gate" in refused.said) == (2, True)


def test_a_baseline_on_other_inputs_is_refused(toy, words):
    run = toy("toy", *words(2), "--baseline", toy("toy", *words(3)).folder)
    assert (run.code, "other inputs" in run.said, run.folder.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("mode", "fault", "words"),
    [("performance", "nan", "NaN"), ("accuracy", "black", "blank"), ("both", "shape", "shape")],
)
def test_one_broken_output_fails_the_run_in_any_mode(double, mode, fault, words):
    run = double("video", "--samples", 4, "--mode", mode, fault=fault, fault_from=3)
    assert (run.code, run.result["verdict"]) == (1, "fail")
    assert words in run.result["reasons"][0]
    assert run.result["accuracy"]["scores"] is None


def test_a_run_of_broken_outputs_stops_early(toy, spy):
    assert (toy("toy", fault="blank").code, len(spy.made)) == (1, 3)


def test_repeats_have_their_own_seeds(genbench, tmp_path):
    (tmp_path / "p.txt").write_text("a fox\na kite\n")
    engine = engines.write(
        tmp_path, "outputs = [engines.picture(f'{r.prompt} {r.seed}', 64, 64) for r in requests]"
    )
    run = genbench("image", "--engine", engine, "--prompts", "p.txt", "--repeats", 3, "--mode", "performance")
    assert (run.code, len({line["sha256"] for line in run.lines})) == (0, 6)


def test_a_blank_transcript_is_broken(double):
    assert double("speech", "--samples", 3, "--mode", "performance", fault="black").code == 1


def test_video_prints_six_dimensions_and_says_what_they_are_worth(double):
    run = double("video", "--samples", 12)
    scores = run.result["accuracy"]["scores"]
    assert len(scores) == 7 and all(metrics.find(name).label in run.out for name in scores)
    assert scores["vbench"] == pytest.approx(100 * (sum(scores.values()) - scores["vbench"]) / 6)
    assert run.result["accuracy"]["intervals"].keys() == scores.keys()
    assert "say nothing about quality" in run.said
    assert run.out.split()[0] == "PASS"
    video = media.read_video(next((run.folder / "outputs").iterdir()))
    assert (video.fps, len(video.frames)) == (Fraction(16), 17)


def test_prompts_stay_text_and_name_no_file(double, tmp_path):
    (tmp_path / "[red]x.txt").write_text("../../a/b [bold]\n<script>c</script>")
    run = double("video", "--prompts", "[red]x.txt")
    assert sorted(path.name for path in (run.folder / "outputs").iterdir()) == ["00000.mp4", "00001.mp4"]
    assert "[red]x" in run.err
    assert "vbench" not in run.result["accuracy"]["scores"]


def test_json_is_all_that_stdout_holds(toy):
    run = toy("toy", "--samples", 2, "--json")
    assert json.loads(run.out) == run.result
    assert "Timing" in run.err


def test_random_weights_are_never_gated(double):
    run = double("image", "--samples", 2, "--weights", "random")
    assert (run.result["verdict"], run.result["accuracy"]["scores"]) == ("ungated", None)


def test_a_run_gets_a_new_folder_under_results(toy, tmp_path):
    from genbench import cli

    for _ in range(2):
        assert cli.invoke(["toy", "--samples", "1", "--engine", "tests.toy:load"]) == 0
    assert len(list((tmp_path / "results").glob("toy-default-*/result.json"))) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("video --samples 249", "more than the set's 248"),
        ("video --samples 0", "more than 0"),
        ("video --samples many", "--samples"),
        ("video --scenario batch", "single-stream, offline"),
        ("video --profile large", "reference"),
        ("video --device cuda:64", "Use one of"),
        ("video --dtype int4", "bf16"),
        ("video --steps 5000", "--steps"),
        ("image --latent seed:99999999999999999999999", "18 digits"),
        ("video --batch-size 4", "--scenario offline"),
        ("video --time-limit soon", "45m"),
        ("video --prompts absent.txt", "absent.txt"),
        ("video --baseline absent", "not a run folder"),
        ("video --weights random --mode accuracy", "Leave out"),
        ("speech --language xx", "language"),
        ("speech --steps 3", "--steps"),
        ("resume absent", "not a run folder"),
    ],
)
def test_bad_arguments_exit_2_with_a_remedy_and_make_no_folder(double, arguments, words):
    run = double(*arguments.split())
    assert (run.code, run.out, run.folder.exists()) == (2, "", False)
    assert words in run.said
    assert run.err.count("Error") == 1


def test_a_run_is_never_overwritten(toy, tmp_path):
    first = toy("toy", "--samples", 1)
    before = first.result
    assert toy("toy", "--samples", 2, "--output", first.folder).code == 2
    assert first.result == before
    (tmp_path / "notes").write_text("mine")
    for place in (tmp_path, tmp_path / "notes", tmp_path / "notes" / "run"):
        assert toy("toy", "--output", place).code == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("samples = ", "not valid TOML"),
        ("smaples = 3", "smaples"),
        ("[target.vbench]", "no limit"),
        ("target.vbench = { min = 2, max = 1 }", "over its max"),
        ("max_memory = '40'", "not a size"),
        ("target.sharpness.min = 3", "no metric 'sharpness'"),
        ('family = "sora"', "no model family"),
        ("[generation]\nsteps = 0", "generation.steps"),
    ],
)
def test_a_bad_profile_names_its_fault(double, tmp_path, text, words):
    run = double("video", "--profile", profile(tmp_path, text))
    assert (run.code, words in run.said) == (2, True)


def test_a_later_format_is_refused(toy):
    run = toy("toy", "--samples", 1)
    path = run.folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade genbench"):
        RunFolder(run.folder)


def test_help_imports_nothing_heavy():
    code = "import sys; from genbench import cli; cli.invoke(['video', '--help']); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "--samples" in words
    assert not {"torch", "matplotlib", "scipy"} & set(words)


def test_a_profile_adds_to_its_bases_limits(tmp_path):
    (path := tmp_path / "own.toml").write_text(
        'base = "reference"\n[target]\nwer.max = 3\nword_accuracy.max = 99.9'
    )
    target = profiles.load("speech", str(path)).target
    assert (target["wer"].max, target["word_accuracy"].min, target["word_accuracy"].max) == (
        3,
        96.953571,
        99.9,
    )


def test_a_run_to_score_later_does_not_stay_failed_once_it_is_mended(toy, gated):
    run = toy("toy", *gated, "--score-later")
    next((run.folder / "outputs").iterdir()).write_bytes(b"")
    assert [toy(command, run.folder).code for command in ("score", "resume")] == [1, 0]
    assert toy("score", run.folder).result["verdict"] == "pass"


def test_audio_without_transcripts_is_warned_of_before_loading(double, tmp_path):
    (tmp_path / "clips").mkdir()
    sounds.write(tmp_path / "clips" / "a.wav", 0.1)
    run = double("speech", "--dataset", "clips", "--mode", "accuracy")
    assert run.err.index("nothing will be scored") < run.err.index("Loading")
    assert "nothing will be scored" in run.result["warnings"][0]


def test_a_score_of_one_sample_has_no_interval(double):
    accuracy = double("video", "--samples", 4).result["accuracy"]
    assert all(low < high for name, (low, high) in accuracy["intervals"].items() if name != "dynamic_degree")
    assert accuracy["intervals"].keys() < accuracy["scores"].keys()


def test_a_long_run_says_how_long_before_it_is_timed(toy, monkeypatch):
    monkeypatch.setattr("genbench.run.driver.Driver.sample_s", lambda driver, traffic: 3600)
    said = toy("toy", "--samples", 3, "--mode", "performance").err
    assert said.index("3 h 0 min") < said.index("Timing")

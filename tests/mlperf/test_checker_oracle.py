"""Against MLCommons' submission checker and compliance scripts.

GENBENCH_TEST_MLPERF names a checkout of mlcommons/inference. The official runs take 50 minutes, mostly asleep;
GENBENCH_TEST_RUNS names a folder that keeps them for the next time.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.mlperf import audit
from genbench.mlperf.benchmarks import BENCHMARKS
from genbench.mlperf.findings import on_speed
from genbench.mlperf.submission import entries, tree
from tests.mlperf import doubles, official_runs

pytestmark = pytest.mark.oracle

TREE = Path("submission")


@pytest.fixture(scope="module")
def checkout():
    if not (path := os.environ.get("GENBENCH_TEST_MLPERF")):
        pytest.skip("GENBENCH_TEST_MLPERF is not set")
    return Path(path).resolve()


@pytest.fixture(scope="module")
def runs(checkout, tmp_path_factory):
    return official_runs.make_all(
        Path(os.environ.get("GENBENCH_TEST_RUNS") or tmp_path_factory.mktemp("runs")).resolve()
    )


@pytest.fixture
def upstream(checkout):
    def run(script, *arguments):
        command = [sys.executable, "-B", checkout / script, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return run


@pytest.fixture
def checker(upstream):
    return lambda: upstream(
        "tools/submission/submission_checker/main.py", "--input", TREE, "--version", entries.ROUND
    )


@pytest.fixture
def scripts(upstream):
    """Whether each of their scripts passes an audit's logs."""

    def passes(script, reference, test):
        said = upstream(f"compliance/{script}.py", "-r", reference, "-t", test).stdout
        assert "TEST PASS" in said or "TEST FAIL" in said, said
        return "TEST PASS" in said

    def speed(test, folder, trial):
        name = "mlperf_log_detail.txt" if test == "TEST01" else "mlperf_log_summary.txt"
        return passes(
            f"{test}/verify_performance", *(one.logs("performance") / name for one in (folder, trial))
        )

    def outputs(expected, trial):
        logs = expected.logs("accuracy"), trial.logs("performance")
        return passes("TEST01/verify_accuracy", *(place / "mlperf_log_accuracy.json" for place in logs))

    def both(path):
        """Theirs, then ours."""
        folder, theirs, ours = RunFolder(path), {}, {}
        for test, record in folder.audits().items():
            trial, found = folder.part("audit", test), {one.name: one for one in record.findings}
            theirs[test], ours[test] = speed(test, folder, trial), found["speed"].met
            if test == "TEST01":
                theirs["outputs"] = outputs(trial.part("untimed") if "untimed" in found else folder, trial)
                ours["outputs"] = found.get("untimed", found["scored"]).met
        return theirs, ours

    both.speed = speed
    return both


def export(genbench, runs, division):
    ended = genbench("export", *(path for name, path in runs.items() if name.startswith(division)))
    assert ended.code == 0, ended.said
    assert [path.name for path in TREE.iterdir()] == [division]


def accepted(checked):
    assert (checked.returncode, "submission looks OK" in checked.stdout) == (0, True), checked.stdout
    assert "ERROR" not in checked.stdout, checked.stdout
    with Path("summary.csv").open() as file:
        return {(row["MlperfModel"], row["Scenario"]): float(row["Result"]) for row in csv.DictReader(file)}


def test_official_open_runs_are_accepted_with_our_figures(genbench, runs, checker):
    export(genbench, runs, "open")
    video, image, speech = (derive.performance(RunFolder(runs[f"open-{name}"])) for name in doubles.SIZES)
    assert min(one.duration_s for one in (video, image, speech)) >= 600
    assert accepted(checker()) == pytest.approx(
        {
            ("wan-2.2-t2v-a14b", "SingleStream"): video.latency_s.p90_early_stopping,
            ("stable-diffusion-xl", "Offline"): image.samples_per_s,
            ("whisper", "Offline"): speech.tokens_per_s,
        }
    )


def test_official_closed_runs_are_accepted_until_a_score_is_too_low(genbench, runs, checker, monkeypatch):
    doubles.install(monkeypatch)  # `export` verifies a run with the checkers that scored it
    export(genbench, runs, "closed")
    assert len(accepted(checker())) == 5
    lowered = [
        ("wan-2.2-t2v-a14b", "70.5", "69.77"),
        ("stable-diffusion-xl", "31.75", "31.68"),
        ("stable-diffusion-xl", "23.5", "23.96"),
        ("whisper", "98.0", "96.95"),
    ]
    for model, score, worse in lowered:
        (path,) = TREE.glob(f"closed/*/results/*/{model}/Offline/accuracy/accuracy.txt")
        text = path.read_text()
        path.write_text(text.replace(score, worse, 1))
        checked = checker()
        assert (checked.returncode, "accuracy not met" in checked.stdout) == (1, True), model
        assert "Results=4, NoResults=1" in checked.stdout
        path.write_text(text)


def test_official_outputs_that_differ_are_accepted_on_their_scores(genbench, runs, checker, monkeypatch):
    doubles.install(monkeypatch)
    folder = RunFolder(runs["closed-speech"])
    assert genbench("export", folder.path).code == 0
    (place,) = TREE.glob("closed/*/results/*/whisper/Offline/TEST01")
    entry, record = entries.admit(folder.path, None), folder.audits()["TEST01"]
    for timed, code in ((97.5, 0), (96.5, 1)):
        changes = {"differing": 5, "scores": {"word_accuracy": (98.0, timed)}}
        findings = [
            one.model_copy(update=changes) if one.name == "scored" else one for one in record.findings
        ]
        shutil.rmtree(place)
        tree._compliance(entry, record.model_copy(update={"findings": findings}), place)
        assert checker().returncode == code


def test_official_audits_agree_with_their_scripts(runs, scripts):
    for name, path in runs.items():
        if name.startswith("closed"):
            theirs, ours = scripts(path)
            assert theirs == ours and set(ours.values()) == {True}, name


@pytest.mark.parametrize("scenario", ["single-stream", "offline"])
@pytest.mark.parametrize(("cheat", "caught"), [("cache", "TEST04"), ("spoil", "outputs")])
def test_their_scripts_catch_what_audit_catches(double, scripts, monkeypatch, scenario, cheat, caught):
    doubles.Clock.install(monkeypatch)
    if cheat == "cache":
        doubles.cache_outputs(monkeypatch)
    else:
        doubles.change_while_timed(monkeypatch, doubles.spoil)
    run = double("image", "--samples", 100, "--mode", "performance", "--scenario", scenario, sleep_s=0.1)
    assert double("audit", run.folder, sleep_s=0.1).code == 1
    theirs, ours = scripts(run.folder)
    assert theirs == ours
    assert (ours[caught], ours["outputs"]) == (False, cheat == "cache")


@pytest.mark.parametrize(
    ("scenario", "key", "label"),
    [
        ("offline", "result_samples_per_second", "Samples per second"),
        ("single-stream", "early_stopping_latency_ss", "Early stopping 90.0th percentile estimate"),
    ],
)
def test_their_scripts_draw_the_lines_where_audit_does(double, scripts, scenario, key, label):
    run = double("image", "--samples", 64, "--mode", "performance", "--scenario", scenario, sleep_s=0.002)
    folder, seen = RunFolder(run.folder), set()
    for factor in (0.82, 0.84, 0.89, 0.91, 1.09, 1.11):
        logs = shutil.copytree(
            folder.logs("performance"), (trial := folder.part(str(factor))).logs("performance")
        )
        shutil.copy(folder.finished.path, trial.finished.path)
        doubles.edit_log(logs, key, lambda value, factor=factor: value * factor)
        text = (summary := logs / "mlperf_log_summary.txt").read_text()
        line, value = re.search(rf"{label}\s*: (\S+)", text).group(0, 1)
        summary.write_text(text.replace(line, f"{label}: {float(value) * factor}"))
        for test in ("TEST01", "TEST04"):
            met = on_speed(test, folder, trial)[0].met
            assert met == scripts.speed(test, folder, trial), (test, factor)
            seen.add((test, met))
    assert len(seen) == 4


def test_the_constants_are_theirs(checkout):
    config = (checkout / "compliance/TEST06/audit.config").read_text()
    assert f"sampling_target = {audit.TEST06_SAMPLES}\n" in config and str(audit.SAMPLING_SEED) in config
    for benchmark in (one for one in BENCHMARKS.values() if "TEST06" not in one.audits):
        config = (checkout / "compliance/TEST01" / benchmark.name / "audit.config").read_text()
        assert f"accuracy_log_rng_seed = {audit.SAMPLING_SEED}" in config
        assert re.search(rf"sampling_target = {benchmark.sampling_target}\b", config)
        minimum = f"{benchmark.name}.Offline.min_query_count = {benchmark.test04_offline_samples}\n"
        assert (minimum in (checkout / "compliance/TEST04/audit.config").read_text()) == (
            "TEST04" in benchmark.audits
        )
    assert (
        f"same_index = {audit.REPEATED_PLACE}\n" in (checkout / "compliance/TEST04/audit.config").read_text()
    )

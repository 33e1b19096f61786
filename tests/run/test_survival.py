"""Whatever stops a run, it is `incomplete`, and `resume` finishes it without losing a sample."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from genbench import cli, metrics, tasks
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.hardware import machine
from genbench.report import run_page
from genbench.run import exchange, writer
from genbench.systems import local
from genbench.tasks import media
from tests import processes
from tests.toy import LETTERS, Reverse

forks = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals")
COMMAND = ("toy", "--engine", "tests.toy:load")


def warm_up(folder):
    """Makes one run, so that the processes that are forked from this one have nothing left to import or build."""
    run_page.write = lambda *arguments: None
    local.CLOSE_WAIT_S = exchange.WIND_DOWN_S = 0.1  # for a stuck sample, which never ends
    writer.SYNC_S = 3600  # so that the steps do not depend on the clock
    tasks.TASKS["toy"], metrics.METRICS["letters"] = Reverse, LETTERS
    assert cli.invoke([*COMMAND, "--samples", "4", "--output", str(folder)]) == 0


def fork(arguments, directory, said, kill_at_step, behaviour):
    """Starts the toy. Each sync, and each side of a rename, is a step, so a kill can land between any two writes."""
    if pid := os.fork():
        return pid
    steps, rename = itertools.count(1), os.replace

    def step(*ignored):
        print("step", flush=True)
        if next(steps) == kill_at_step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        os.chdir(directory)
        os.fsync, os.replace = step, lambda *paths: (step(), rename(*paths), step())
        os.environ["TOY"] = json.dumps(behaviour)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with Path(said or os.devnull).open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.argv = ["genbench", *COMMAND, *arguments]
        cli.main()
    except SystemExit as end:
        os._exit(end.code)
    finally:
        os._exit(70)


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    """`start` runs the command in a real process and returns its id, and `wait` returns its exit code."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        parent.submit(warm_up, tmp_path_factory.mktemp("warm")).result()

        def start(*arguments, said=None, kill_at_step=None, **behaviour):
            return parent.submit(
                fork, [*map(str, arguments)], Path.cwd(), said, kill_at_step, behaviour
            ).result()

        def wait(pid, seconds=120):
            try:
                return os.waitstatus_to_exitcode(parent.submit(os.waitpid, pid, 0).result(seconds)[1])
            except TimeoutError:
                os.kill(pid, signal.SIGKILL)
                raise

        yield SimpleNamespace(start=start, wait=wait)


def files(folder):
    return {path.name: path.read_bytes() for path in (folder / "outputs").glob("[!.]*")}


@forks
@pytest.mark.parametrize("parts", [6, pytest.param(32, marks=pytest.mark.slow)])
def test_a_run_killed_at_any_moment_resumes_to_the_same_outputs_and_scores(
    toy, gated, spy, tmp_path, child, parts
):
    counted = child.start(*gated, "--output", whole := tmp_path / "whole", said=tmp_path / "said")
    assert child.wait(counted) == 0
    steps = (tmp_path / "said").read_text().count("step\n")
    expected = json.loads((whole / "result.json").read_text())
    chance, phases = random.Random(4), set()
    # One moment in each part of the run, and the first at which there is a run to resume.
    moments = {
        max(chance.randrange(part * steps // parts, (part + 1) * steps // parts), 3) for part in range(parts)
    }
    for moment in sorted({*moments, 3}):
        killed = child.start(*gated, "--output", path := tmp_path / f"killed-{moment}", kill_at_step=moment)
        assert child.wait(killed) == -signal.SIGKILL
        folder = RunFolder(path)
        assert not any(folder.damage(line) for line in folder.kept().values())
        timed = derive.timing_is_complete(folder, folder.history())
        finished = set(folder.kept()) if timed else set()
        phases.add((bool(folder.kept()), timed, len(finished) == 16))
        if not folder.scores() and (path / "result.json").exists():
            assert json.loads((path / "result.json").read_text())["verdict"] == "incomplete"

        spy.made.clear()
        resumed = toy("resume", path)
        assert (resumed.result["verdict"], resumed.result["accuracy"]) == ("pass", expected["accuracy"])
        assert files(path) == files(whole)
        assert sorted(spy.made) == sorted(set(range(16)) - finished)
        assert len(list(folder.measurements.entries())) == 16
        assert resumed.result["performance"]["samples"] == 6
    assert len(phases) == 4  # before any output, while timing, while making the rest, and while scoring


@forks
@pytest.mark.parametrize(
    ("number", "scenario"),
    [("SIGINT", "single-stream"), ("SIGINT", "offline"), ("SIGTERM", "offline"), ("SIGHUP", "single-stream")],
)
def test_a_signal_ends_even_a_stuck_run_as_incomplete(toy, gated, tmp_path, child, number, scenario):
    number, path = getattr(signal, number), tmp_path / "run with spaces"
    arguments = (*gated, "--scenario", scenario, "--batch-size", 1, "--output", path)
    pid = child.start(*arguments, said=tmp_path / "said", fault="hang", fault_from=2)
    processes.until(lambda: (path / "samples.jsonl").exists() and len(RunFolder(path).lines()) == 2)
    refused = toy("resume", path)
    assert (refused.code, "Another process is writing" in refused.said) == (2, True)
    os.kill(pid, number)
    assert child.wait(pid, seconds=30) == 128 + number  # the stuck sample would take 60
    assert f"genbench resume '{path}'" in (tmp_path / "said").read_text()
    result = json.loads((path / "result.json").read_text())
    assert (result["verdict"], result["performance"]["standing"]) == ("incomplete", "incomplete")
    assert result["performance"]["samples"] == 2 and result["performance"]["latency_s"]["mean"] > 0
    assert toy("resume", path).result["verdict"] == "pass"


@forks
def test_the_time_limit_stops_every_scenario(tmp_path, child):
    scenarios = ["single-stream", "offline", "multi-stream", "server --target-qps 2 --latency-bound 1m"]
    children = {
        path: child.start(
            "--scenario", *scenario.split(), "--time-limit", "0.7s", "--output", path, fault="hang"
        )
        for scenario in scenarios
        for path in [tmp_path / scenario.split()[0]]
    }
    for path, pid in children.items():
        assert child.wait(pid, seconds=40) == 3
        if (
            path / "result.json"
        ).exists():  # on a busy machine, the limit may come while the run is being planned
            result = json.loads((path / "result.json").read_text())
            assert (result["verdict"], "time limit" in result["reasons"][0]) == ("incomplete", True)


@pytest.mark.parametrize("scenario", ["single-stream", "offline"])
@pytest.mark.parametrize(("fault", "words"), [("error", "RuntimeError"), ("hang", "--sample-timeout")])
def test_a_worker_that_fails_leaves_a_run_that_is_timed_again(toy, monkeypatch, scenario, fault, words):
    monkeypatch.setattr(local, "CLOSE_WAIT_S", 0.1)
    arguments = ("--samples", 6, "--scenario", scenario, "--batch-size", 1)
    timeout = ("--sample-timeout", "1s") if fault == "hang" else ()
    run = toy("toy", *arguments, *timeout, fault=fault, fault_from=3)
    assert (run.code, run.result["verdict"], run.result["performance"]["samples"]) == (3, "incomplete", 3)
    assert words in run.result["reasons"][0]
    assert run.result["performance"]["loadgen_valid"] is None
    resumed = toy("resume", run.folder)
    assert (resumed.code, resumed.result["performance"]["samples"]) == (0, 6)
    assert Counter(line["timing"] for line in resumed.lines) == {0: 3, 1: 6}


def test_memory_that_runs_out_while_timing_is_explained(double):
    run = double("image", "--samples", 6, "--mode", "performance", fault="oom", fault_from=3)
    assert (run.code, run.result["performance"]["samples"]) == (3, 3)
    assert "smaller --batch-size" in run.result["reasons"][0]


@pytest.mark.parametrize("scenario", ["single-stream", "offline"])
def test_a_full_disk_is_incomplete(toy, gated, monkeypatch, scenario):
    save, count = Reverse.save, iter(range(100))

    def filling(*arguments):
        save(*arguments)
        if next(count) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Reverse, "save", filling)
    run = toy("toy", *gated, "--scenario", scenario)
    assert (run.code, len(list((run.folder / "outputs").iterdir()))) == (3, 2)
    assert "is full" in run.result["reasons"][0]
    assert toy("resume", run.folder).result["verdict"] == "pass"


def test_too_little_disk_is_found_before_anything_is_made(toy, monkeypatch):
    import shutil

    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    run = toy("toy")
    assert (run.code, run.folder.exists(), "Free some space" in run.said) == (2, False, True)


def test_damaged_outputs_and_a_torn_line_are_remade_and_nothing_else(toy, gated, spy):
    run = toy("toy", *gated)
    before, timings, lines = files(run.folder), run.result["performance"], run.lines
    (run.folder / "outputs" / lines[0]["file"]).write_bytes(b"rot")
    (run.folder / "outputs" / lines[8]["file"]).unlink()
    journal = run.folder / "samples.jsonl"
    journal.write_bytes(journal.read_bytes()[:-40])
    assert derive.result(RunFolder(run.folder)).verdict == "incomplete"
    spy.made.clear()
    resumed = toy("resume", run.folder)
    assert sorted(spy.made) == sorted(lines[place]["index"] for place in (0, 8, -1))
    assert (files(run.folder), resumed.result["performance"]) == (before, timings)


def test_lost_raw_pixels_are_remade(double, tmp_path):
    run = double("image", "--samples", 3, "--score-later")
    (lost := next((run.folder / "raw").iterdir())).unlink()
    assert double("resume", run.folder, log=tmp_path / "log").code == 0
    assert ((tmp_path / "log").read_text().split(), lost.exists()) == ([str(int(lost.stem))], True)


def test_resuming_a_finished_run_makes_nothing_and_a_failed_one_stays_failed(toy, spy):
    good, bad = toy("toy", "--samples", 3), toy("toy", "--samples", 3, fault="blank", fault_from=2)
    spy.made.clear()
    assert (toy("resume", good.folder).code, toy("resume", bad.folder).code, spy.made) == (0, 1, [])


def test_resume_names_what_has_changed(double, monkeypatch):
    run = double("image", "--samples", 4, fault="error", fault_from=2)

    def refusal(**behaviour):
        refused = double("resume", run.folder, **behaviour)
        assert (refused.code, len(run.lines)) == (2, 2)
        return refused.said

    assert "the model had the sha256 000000000000 and now has ffffffffffff" in refusal(weights="f" * 64)
    here = machine.describe()
    with monkeypatch.context() as patch:
        patch.setattr(
            machine, "describe", lambda: here.replace(libraries=here.libraries | {"diffusers": "9.9"})
        )
        assert f"diffusers was {here.libraries['diffusers']} and is now 9.9" in refusal()
        patch.setattr(machine, "describe", lambda: here.replace(cpu="Abacus"))
        assert "is now Abacus" in refusal()
    record = json.loads((run.folder / "run.json").read_text())
    record["stages"][0]["settings"]["generation"]["steps"] = 5
    (run.folder / "run.json").write_text(json.dumps(record))
    assert "steps was 20 and is now 5" in refusal()


def test_resume_notices_changed_audio(double, tmp_path):
    import numpy as np
    import soundfile

    (folder := tmp_path / "clips").mkdir()
    for name in "ab":
        soundfile.write(folder / f"{name}.flac", np.sin(np.arange(24_000) / 9) / 2, 48_000)
    run = double("speech", "--dataset", folder, "--batch-size", 1, fault="error", fault_from=1)
    original = (folder / "b.flac").read_bytes()
    soundfile.write(folder / "b.flac", np.sin(np.arange(24_000) / 5) / 2, 48_000)
    assert "are not the same" in double("resume", run.folder).said
    (folder / "b.flac").write_bytes(original)
    result = double("resume", run.folder).result
    assert result["verdict"] == "ungated"  # there are no transcripts
    assert result["performance"]["audio_s_per_s"] == pytest.approx(
        0.5 * result["performance"]["samples_per_s"]
    )


@pytest.mark.parametrize("scenario", ["single-stream", "offline"])
def test_outputs_are_not_held_in_memory(double, monkeypatch, scenario):
    """However slow the disk, the outputs that are alive at once are the writer's queue and one batch."""
    import weakref

    from tests import doubles

    alive, most, make, save = [], [], doubles.Double.make, media.write_image

    def watched(self, text):
        alive.append(weakref.ref(pixels := make(self, text)))
        most.append(sum(one() is not None for one in alive))
        return pixels

    monkeypatch.setattr(doubles.Double, "make", watched)
    monkeypatch.setattr(writer, "QUEUE_BYTES", 2 * 64 * 64 * 3)
    monkeypatch.setattr(media, "write_image", lambda *args: time.sleep(0.005) or save(*args))
    double("image", "--samples", 12, "--scenario", scenario, "--batch-size", 1, "--mode", "performance")
    assert len(most) == 13 and max(most) <= 4


@forks
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_replay_says_what_it_has_and_resumes_from_its_start(toy, tmp_path, child, sign):
    (tmp_path / "log.csv").write_text("\n".join(["time_s", *(f"0.{step:02}5" for step in range(12))]))
    path, journal = tmp_path / "run", tmp_path / "run" / "samples.jsonl"
    pid = child.start("--traffic", "log.csv", "--batch-size", 1, "--output", path, fault="hang", fault_from=5)
    processes.until(lambda: journal.exists() and journal.read_text().count("\n") == 5)
    os.kill(pid, sign)
    assert child.wait(pid) != 0
    partial = derive.result(RunFolder(path))
    assert (partial.verdict, partial.performance.samples, partial.performance.replay.requests) == (
        "incomplete",
        5,
        12,
    )
    assert any("5 of its 12" in warning for warning in partial.warnings)

    (tmp_path / "log.csv").unlink()
    resumed = toy("resume", path)
    second = [line for line in resumed.lines if line["timing"] == 1]
    assert [line["issued_s"] for line in second] == pytest.approx([step / 100 for step in range(12)])
    assert resumed.result["performance"]["latency_s"]["max"] == max(line["latency_s"] for line in second)
    assert (resumed.code, resumed.result["performance"]["samples"], toy("verify", path).code) == (0, 12, 0)

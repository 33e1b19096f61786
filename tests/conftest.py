import gc
import itertools
import json
import os
import re
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # two workers run the tests, and the networks are small

WORKLOADS = ("text", "retrieve", "video", "image", "speech", "tts", "pipeline", "toy")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Hide the machine's devices from the tests and their child processes, unless -m asks for `device`."""
    if re.search(r"(?<!not )\bdevice\b", config.option.markexpr):
        return
    folder = str(Path(__file__).parent / "no_devices")
    import_module("tests.no_devices.sitecustomize")
    sys.path.insert(0, folder)  # ranks take their PYTHONPATH from it
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    # Each run ends with a garbage collection, which need not walk through all that earlier tests have imported.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("device"):
        from genbench.hardware import machine

        if not machine.accelerators():
            pytest.skip("there is no accelerator, or it is hidden: run pytest -m device")


@pytest.fixture(scope="session")
def shared_data():
    """Public data that is kept beside the checkout, not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@dataclass
class Ended:
    code: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def result(self):
        assert (self.folder / "result.json").exists(), self.said
        return json.loads((self.folder / "result.json").read_text())

    @property
    def lines(self):
        return [json.loads(line) for line in (self.folder / "samples.jsonl").read_text().splitlines()]

    @property
    def said(self):
        """Both streams, without the folds that the terminal's width put in."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def genbench(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, from an empty directory. A workload gets a new --output."""
    from genbench import cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no test cuts the power
    numbers = itertools.count()

    def run(*arguments):
        arguments = [str(argument) for argument in arguments]
        makes_folder = arguments[0] in WORKLOADS or (arguments[0] == "score" and arguments[1] in WORKLOADS)
        if makes_folder and "--output" not in arguments:
            arguments += ["--output", str(tmp_path / f"run-{next(numbers)}")]
        folder = arguments[arguments.index("--output") + 1] if makes_folder else [*arguments, "."][1]
        capsys.readouterr()
        code = cli.invoke(arguments)
        return Ended(code, *capsys.readouterr(), tmp_path / folder)

    return run


@pytest.fixture
def plain_profile(tmp_path):
    """mini, without the shipped baseline, so that a run makes only the samples that it times."""
    (path := tmp_path / "plain.toml").write_text('base = "mini"\nbaseline = ""\n')
    return path


@pytest.fixture
def double(genbench, plain_profile, monkeypatch):
    """Like `genbench`, with the doubles of tests/doubles.py. Keyword arguments are their Behaviour."""
    from genbench import models
    from tests import doubles

    for name, path in doubles.TABLE.items():
        monkeypatch.setitem(models.FAMILIES, name, path)

    def run(*arguments, **behaviour):
        monkeypatch.setenv("DOUBLE", json.dumps(behaviour, default=str))
        if arguments[0] in WORKLOADS and "--profile" not in arguments:
            arguments = (*arguments, "--profile", plain_profile)
        return genbench(*arguments)

    return run


@pytest.fixture
def toy(genbench, monkeypatch):
    """Like `genbench`, with the task of tests/toy.py: `toy("toy", "--samples", 8, sleep_s=0.01)`.

    Keyword arguments are its engine's behaviour. Sweeps and suites run the toy too.
    """
    from genbench import metrics, tasks
    from genbench.core import children
    from tests.toy import LETTERS, Reverse

    monkeypatch.setitem(tasks.TASKS, "toy", Reverse)
    monkeypatch.setitem(metrics.METRICS, "letters", LETTERS)
    monkeypatch.setattr(children, "PROGRAM", [sys.executable, "-m", "tests.toy"])
    monkeypatch.setattr("genbench.run.retiming.MAX_PROCESSES", 2)  # each takes a second to start
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)

    def run(*arguments, **behaviour):
        monkeypatch.setenv("TOY", json.dumps(behaviour))
        if arguments[0] in ("toy", "resume", "audit") and "--engine" not in arguments:
            arguments = (*arguments, "--engine", "tests.toy:load")
        return genbench(*arguments)

    return run

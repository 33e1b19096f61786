"""The time from a new process to its first output. The clocks here are made up."""

import builtins
import importlib
from types import SimpleNamespace

import pytest

from genbench.core import cold_start


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Time passes only when `now` is raised. Importing `slow_one` takes 100 s, of which 10 are those of `slow_two`."""
    clock = SimpleNamespace(now=0, thread_time=lambda: 2)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(cold_start, "time", clock)
    monkeypatch.syspath_prepend(tmp_path)
    tick = "from genbench.core.cold_start import time\ntime.now += "
    (tmp_path / "slow_one.py").write_text(f"import slow_two\n{tick}90")
    (tmp_path / "slow_two.py").write_text(f"{tick}10")
    (tmp_path / "slow_scorer.py").write_text(f"{tick}1000")
    yield clock
    cold_start.take()


def test_imports_count_once_and_what_lies_between_them_does_not(clock):
    plain = builtins.__import__, importlib.import_module
    cold_start.process_began()
    with cold_start.counting_imports():
        clock.now += 5000  # a download
        importlib.import_module("slow_one")
        with cold_start.uncounted():
            __import__("slow_scorer")
    assert (cold_start.take(), cold_start.take()) == ((102, True), (0, False))
    assert (builtins.__import__, importlib.import_module) == plain


def test_a_run_counts_its_engines_file_and_keeps_the_first_figure_when_resumed(toy, clock, tmp_path):
    (tmp_path / "own.py").write_text(
        "from genbench.core.cold_start import time\nfrom tests.toy import load\ntime.now += 50"
    )
    run = toy("toy", "--samples", 2, "--engine", "own.py:load", fault="error")
    first = run.result["setup"]
    assert (run.code, first["imports_s"], first["cold_start_is_lower_bound"]) == (3, 50, True)
    assert first["cold_start_s"] == pytest.approx(50 + first["load_s"] + first["warm_up_s"], abs=0.5)
    cold_start.process_began()
    again = toy("resume", run.folder, "--engine", "own.py:load").result["setup"]
    assert (again["attempts"], again["cold_start_s"]) == (2, first["cold_start_s"])

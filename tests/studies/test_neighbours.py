"""A suite's workloads at the same time. The engines watch each other, so no test relies on a clock."""

import json
from pathlib import Path

import pytest

from genbench import cli
from genbench.core import children
from genbench.report import run_page
from genbench.studies.suite import neighbours

ENGINES = """
import sys, time
from pathlib import Path

TOGETHER, WARM, WORK = "time-beside" in sys.argv, Path("warm"), Path("work")

def quick(settings):
    def generate(requests):
        assert WARM.exists() or not TOGETHER or requests[0].index < 0, "timed before its neighbour was ready"
        with WORK.open("a") as file:
            file.write(".")
        time.sleep(0.002)
        return [one.prompt[::-1] for one in requests]
    return generate

def slow(settings):
    if TOGETHER and Path("no-room").exists():
        raise MemoryError
    time.sleep(0.5 * TOGETHER)
    def generate(requests):
        WARM.touch() if TOGETHER else None
        wanted = WORK.stat().st_size + 10  # more than all of the other's timed samples
        while TOGETHER and requests[0].index >= 0 and WORK.stat().st_size < wanted:
            time.sleep(0.002)
        return [one.prompt[::-1] for one in requests]
    return generate
"""


def workload(name, more=""):
    return f'[[workload]]\nname = "{name}"\ntask = "toy"\nengine = "own.py:{name}"\nsamples = 4\n{more}\n'


@pytest.fixture
def suite(toy, monkeypatch):
    monkeypatch.setattr(children, "launch", lambda arguments: cli.invoke([*arguments[:-1], "--quiet"]))
    monkeypatch.setattr(run_page, "write", lambda folder, result: None)
    Path("own.py").write_text(ENGINES)

    def run(plan, *more):
        Path("plan.toml").write_text(plan)
        return toy("suite", "plan.toml", "--output", "a", *more)

    return run


def test_a_neighbour_that_loads_late_or_finishes_early_is_still_at_work_throughout(suite, toy):
    plan = workload("quick") + workload("slow", 'sample_timeout = "30s"\nlimit = ["latency.max=0.001ms"]')
    Path("no-room").touch()
    assert suite(plan, "--together").code == 3
    Path("no-room").unlink()
    Path("warm").unlink(missing_ok=True)
    ended = suite(plan, "--json", "--summary", "s.xml")
    quick, slow = json.loads(ended.out)["neighbours"]
    assert (ended.code, quick["beside"], quick["missed"], slow["missed"]) == (
        1,
        ["slow"],
        [],
        ["latency.max"],
    )
    assert slow["slowdown_interval"][0] < slow["slowdown"] < slow["slowdown_interval"][1]
    assert "slow beside quick" in Path("s.xml").read_text()
    assert toy("verify", "a").code == 0


@pytest.mark.parametrize(
    "plan", [workload("quick"), workload("quick") + workload("slow", 'mode = "accuracy"')]
)
def test_what_cannot_be_timed_together_is_refused_at_once(suite, plan):
    assert (suite(plan, "--together").code, Path("a").exists()) == (2, False)


def test_each_pair_is_timed_too_where_that_is_not_all_of_them():
    assert [["".join(one) for one in neighbours.groups(names)] for names in ("ab", "abc")] == [
        ["ab"],
        ["abc", "ab", "ac", "bc"],
    ]

"""A sweep of the load marks the highest that passes and holds every limit."""

import json

import pytest

from genbench import cli
from genbench.core import children
from genbench.core.result import Check
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.report import run_page
from genbench.studies import load_curve

# It garbles every word of a batch of more than two.
ENGINE = """def load(settings):
    return lambda requests: [one.prompt[:: -1 if len(requests) <= 2 else 1] for one in requests]
"""


@pytest.fixture
def swept(toy, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(ENGINE)
    (tmp_path / "words.txt").write_text("\n".join(f"word-{n:05}" for n in range(16)))
    monkeypatch.setattr(children, "launch", lambda arguments: cli.invoke([*arguments[:-1], "--quiet"]))
    monkeypatch.setattr(run_page, "write", lambda folder, result: None)
    common = ("toy", "--engine", "own.py:load", "--prompts", "words.txt", "--batch-size", 8, "--json")
    return lambda *more: toy(*common, *more)


def test_a_load_at_which_quality_falls_is_not_chosen_even_when_it_is_run_first(swept):
    ended = swept("--concurrency", "8,2,1", "--limit", "latency.p95=1h")
    found = json.loads(ended.out[ended.out.index("{") :])
    assert [one["result"]["verdict"] for one in found["points"]] == ["fail", "pass", "pass"]
    assert (ended.code, found["fastest"], found["highest_load"]) == (0, "concurrency-2", {"concurrency": 2})
    assert (ended.folder / "sweep.html").read_text("utf-8").count("<svg") == 1


def test_no_load_is_chosen_if_none_holds_its_limit(swept):
    ended = swept("--sweep", "concurrency=1", "--limit", "latency.max=0.001ms")
    assert (ended.code, json.loads(ended.out[ended.out.index("{") :])["highest_load"]) == (1, None)


def test_between_setups_the_most_work_wins_and_a_limit_must_have_been_checked(toy):
    result = derive.result(RunFolder(toy("toy", "--samples", 1).folder)).replace(verdict="pass")

    def point(setup, load, rate, **fields):
        own = result.replace(performance=result.performance.replace(samples_per_s=rate), **fields)
        return load_curve.Point(f"{setup}{load}", load, setup, own, {})

    unchecked = [Check(name="latency", status="undecided", detail="", asked=True)]
    points = [point("a", 16, 5), point("b", 2, 7), point("b", 4, 6), point("b", 8, 9, checks=unchecked)]
    assert load_curve.choose(points).name == "b4"

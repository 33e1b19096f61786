"""genbench suite, on the toy task. Its workloads run in this process, except in the test of kills."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from genbench import cli
from genbench.core import children
from genbench.core.errors import InputError
from genbench.report import run_page
from genbench.studies.suite import arrangement
from genbench.studies.suite import plan as suites
from genbench.studies.suite.arrangement import Cost
from genbench.studies.suite.plan import Workload
from tests import processes

PLAN = """
[[workload]]
name = "stills"
task = "toy"
scenario = "single-stream"
model = "ours"
engine = "first.py:load"
prompts = "shots.txt"
daily_volume = 400
latency_bound = "10m"

[[workload]]
task = "toy"
scenario = "offline"
model = "ours"
engine = "second.py:load"
prompts = "shots.txt"
"""
SECOND = "def load(settings):\n    return lambda requests: [one.prompt[::-1] for one in requests]\n"


@pytest.fixture
def team(toy, tmp_path, monkeypatch):
    """The plan lies away from the working directory. Only its first engine takes on the toy's behaviour."""
    (home := tmp_path / "team").mkdir()
    (home / "shots.txt").write_text("a fox\na kite\na tram\n")
    (home / "first.py").write_text("from tests.toy import load\n")
    (home / "second.py").write_text(SECOND)
    (home / "team.toml").write_text(PLAN)
    monkeypatch.setattr(children, "launch", lambda arguments: cli.invoke([*arguments]))
    monkeypatch.setattr(run_page, "write", lambda folder, result: None)  # which is slower than a run
    return home / "team.toml"


def verdicts(root):
    return [json.loads((root / name / "result.json").read_text())["verdict"] for name in ("stills", "toy")]


def test_a_suite_gates_another_and_one_failure_stops_nothing(toy, team, tmp_path):
    assert toy("suite", team, "--output", "a", "--require-pass").code == 4
    assert (tmp_path / "a" / "plan.toml").read_text() == PLAN
    assert suites.read_suite(tmp_path / "a").workloads[0].latency_bound_s == 600
    summaries = ("--summary", "s.xml", "--summary", "b/s.md")
    ended = toy("suite", team, "--output", "b", "--baseline", "a", *summaries, "--quiet", fault="blank")
    assert (ended.code, verdicts(tmp_path / "b")) == (1, ["fail", "pass"])
    assert ("FAIL" in ended.said, "Timing" in ended.said) == (True, False)
    assert ("<failure" in Path("s.xml").read_text(), "stills" in Path("b/s.md").read_text()) == (True, True)
    assert json.loads(toy("verify", "b", "--json").out)["verdict"] == "fail"
    shutil.rmtree(tmp_path / "b" / "toy" / "outputs")
    broken = toy("verify", "b")
    assert (broken.code, "toy: outputs/" in broken.said) == (1, True)


def test_resume_imports_no_engine_that_only_the_folder_names(toy, genbench, team, tmp_path):
    assert toy("suite", team, "--output", "a", fault="error").code == 3
    assert (genbench("resume", "a").code, verdicts(tmp_path / "a")) == (2, ["incomplete", "ungated"])
    assert toy("resume", "a", "--engine", "team/first.py:load", fault="error").code == 3
    assert (toy("suite", team, "--output", "a").code, verdicts(tmp_path / "a")) == (0, ["ungated"] * 2)
    listed = json.loads(toy("suite", team, "--output", "a", "--json").out)["workloads"]
    assert [(one["name"], one["result"]["setup"]["attempts"]) for one in listed] == [
        ("stills", 3),
        ("toy", 1),
    ]
    team.write_text(PLAN + "samples = 2")
    assert toy("suite", team, "--output", "a").code == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("smaples = 3", "smaples"),
        ("samples = 0", "more than 0"),
        ('daily_volume = "1,200"', "bare number"),
        ('name = "../up"', "cannot name a folder"),
        ('name = "Stills"', "Two workloads"),
        ('dataset = "calls"', "does not apply"),
        ('output = "x"', "no option of a single workload"),
        ("samples = ", "TOML"),
        ("peak = 0.5", "busiest hour"),
        ('traffic = "absent.csv"', "no request log"),
        ('limit = ["latency.p95=90"]', "no unit"),
    ],
)
def test_a_mistake_in_the_last_entry_exits_2_with_its_line(genbench, team, tmp_path, line, words):
    team.write_text(PLAN + line + "\n")
    ended = genbench("suite", team, "--output", "a")
    assert (ended.code, words in ended.said, "line 18" in ended.said) == (2, True, True)
    assert not (tmp_path / "a").exists()


def test_a_missing_file_in_the_last_entry_stops_the_first_from_running(genbench, team, tmp_path):
    team.write_text(PLAN[: PLAN.rindex("prompts")] + 'prompts = "absent.txt"')
    ended = genbench("suite", team, "--output", "a")
    assert (ended.code, "line 17" in ended.said, (tmp_path / "a").exists()) == (2, True, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it(team, encoding):
    clean = [entry.workload for entry in suites.read_plan(team)]
    team.write_bytes(PLAN.replace("\n", "\r\n").encode(encoding))
    assert [entry.workload for entry in suites.read_plan(team)] == clean


def test_an_empty_plan(team):
    team.write_text("[workload]\ntask = 'image'")
    with pytest.raises(InputError, match="no workload"):
        suites.read_plan(team)


@pytest.mark.parametrize(
    ("own", "cards", "ranks", "chosen"),
    [
        ({}, 0, 1, {}),
        ({}, 1, 1, {"scenario": "offline"}),
        ({}, 8, 1, {"scenario": "offline", "workers": 8}),
        ({"workers": 2, "scenario": "server"}, 8, 1, {}),
        ({"endpoint": "http://localhost:1"}, 8, 1, {}),
        ({"latency_bound": 9}, 8, 8, {"workers": 1, "ranks": 8, "scenario": "single-stream"}),
        (
            {"latency_bound": 9},
            8,
            2,
            {"workers": 4, "ranks": 2, "scenario": "multi-stream", "samples_per_query": 4, "batch_size": 1},
        ),
    ],
)
def test_the_whole_machine_is_used(own, cards, ranks, chosen):
    workload = Workload(name="w", task="video", options=own)
    assert arrangement.on_whole_machine(workload, cards, ranks).options == chosen | own


def test_ranks_are_the_fewest_that_should_hold_the_limit():
    assert [arrangement.ranks_to_try(latency, 100, 8)[:1] for latency in (90, 150, 300, 9000)] == [
        [],
        [2],
        [4],
        [8],
    ]


def test_time_that_one_workload_does_not_need_goes_to_the_others():
    costs = [Cost(100, 500, 500), Cost(100, 1, 1), Cost(100, 0.01, 1)]
    counts = arrangement.sample_counts(costs, [248, 5000, 100], 4 * 3600)
    assert counts[1:] == [5000, 100] and 10 <= counts[0] < 14
    assert (
        sum(cost.fixed_s + count * cost.sample_s for cost, count in zip(costs, counts, strict=True))
        < 4 * 3600
    )


def test_a_budget_cuts_the_samples_and_says_which_gates_that_leaves_undecided(toy, team, monkeypatch):
    monkeypatch.setattr(arrangement, "_trial", lambda *given: Cost(1, 60, 60))
    team.write_text('[[workload]]\ntask = "toy"\nengine = "first.py:load"')
    ended = toy("suite", team, "--output", "a", "--time-limit", "20m")
    result = json.loads(Path("a/toy/result.json").read_text())
    assert (ended.code, result["verdict"]) == (0, "ungated")
    assert 10 < result["performance"]["samples"] == result["accuracy"]["samples"] < 20
    assert ended.err.index("will be left undecided") < ended.err.index("Workload 1 of 1")
    assert "too short" in toy("suite", team, "--output", "b", "--time-limit", "1m").said


@pytest.mark.slow
def test_a_kill_in_each_workload(team, tmp_path):
    script = (
        f"from genbench.core import children; children.PROGRAM = {children.PROGRAM!r}\n"
        "import runpy; runpy.run_module('tests.toy', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "suite", team, "--output", tmp_path / "a", "--time-limit", "1h"]
    for name in ("stills", "toy"):
        with subprocess.Popen(command) as process:
            processes.until((tmp_path / "a" / name / "samples.jsonl").exists, 60)
            process.kill()
    assert subprocess.run(command).returncode == 0
    assert verdicts(tmp_path / "a") == ["ungated"] * 2


def test_demand_is_kept_for_compare_and_a_named_limit_gates_the_run(toy, team, tmp_path):
    for name in ("all.csv", "own.csv"):
        (team.parent / name).write_text("time\n2026-03-01T09:00:00Z\n2026-03-30T09:00:00Z\n")
    plan = PLAN.replace('latency_bound = "10m"', 'limit = ["latency.p95=0.001ms"]')
    team.write_text(f'traffic = "all.csv"\npeak = 3\n{plan}traffic = "own.csv"\npeak = 5')
    assert toy("suite", team, "--output", "a").code == 1
    kept = [
        (one.limits, Path(one.traffic).name, one.shares_traffic, one.peak, "traffic" in one.options)
        for one in suites.read_suite(tmp_path / "a").workloads
    ]
    assert kept == [({"latency.p95": 1e-6}, "all.csv", True, 3, False), ({}, "own.csv", False, 5, False)]

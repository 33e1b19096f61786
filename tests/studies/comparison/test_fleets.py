"""Decisions under limits, whose fleets are simulated. The simulator's own checks are in tests/studies/capacity."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from genbench.core.errors import InputError
from genbench.core.queueing import Queue
from genbench.core.traffic import RequestLog
from genbench.report import blocks
from genbench.studies.capacity import fleet, streams
from genbench.studies.comparison import decision_report, demand, machines
from genbench.studies.comparison.demand import Demand
from genbench.studies.suite.plan import Workload
from tests.studies import made
from tests.studies.made import decided, offer, workload

# Twelve requests at once, twice a day. At 10 s each, a limit of 35 s lets a machine take three.
BURSTS = RequestLog("bursts.csv", np.repeat([0.0, 43_200], 12), None, 86_400)


@pytest.fixture(autouse=True)
def brief_simulations(monkeypatch):
    monkeypatch.setattr(streams, "RANDOM_REQUESTS", 5000)
    monkeypatch.setattr(fleet, "MAX_REPEATS", 1)


@pytest.fixture
def cold_start(monkeypatch):
    """Gives rows that have no folder a cold start of 5 s."""
    listed = machines._listed_service
    monkeypatch.setattr(machines, "_listed_service", lambda row: replace(listed(row), cold_start_s=5))


def bursts(seconds, name="clips", log=BURSTS):
    return {"name": name, "traffic": log.name, "requests": log, "limits": {"latency.max": seconds}}


def headline(decision):
    return next(one for one in decision_report.report(decision) if isinstance(one, blocks.Verdict)).word


def test_the_limit_sets_the_fleet_and_the_fleet_sets_the_cost():
    rows = [workload("a", "clips", 10), workload("b", "clips", 30), workload("c", "clips", 40)]
    offers = [offer("a", 2, seller="Cloud A"), offer("b", 0.8), offer("c", 0.1)]
    decision = decided(rows, offers, [bursts(35)])
    assert [(one.name, one.machines_needed, one.cost) for one in decision.machines] == [
        ("a", 4, pytest.approx(4 * 730 * 2)),
        ("b", 12, pytest.approx(12 * 730 * 0.8)),
        ("c", None, 0),
    ]
    assert [one.predicted["clips"]["latency.max"] for one in decision.machines] == pytest.approx([30, 30, 40])
    assert (decision.recommended, decision.machines[2].eligible) == ("a", False)
    assert "Cloud A" in headline(decision)
    assert decided(rows, offers, [bursts(200)]).recommended == "c"
    charts = [one for one in decision_report.report(decision) if isinstance(one, blocks.Chart)]
    assert (4, 30) in charts[1].lines[0].pairs
    assert (30, 4 * 730 * 2) in charts[2].lines[0].pairs


def test_without_prices_there_are_still_machines():
    decision = decided([workload("b", "clips", 30), workload("a", "clips", 10)], [], [bursts(35)])
    assert (decision.outcome, [one.machines_needed for one in decision.machines]) == ("no_price", [4, 12])
    assert "4 \xd7 a" in headline(decision)


def test_machines_on_demand_are_billed_while_they_start_and_idle(cold_start):
    def machine(boot_s):
        return decided([workload("a", "clips", 10)], [offer("a", 2)], [bursts(35)], boot_s=boot_s).machines[0]

    quick, slow = machine(0), machine(600)
    assert (quick.cheapest, quick.machines_needed, slow.cheapest) == ("on_demand", 4, "always_on")
    assert slow.monthly_cost["on_demand"] is None
    bill = quick.bills[0]
    assert bill.on_demand_hours_per_day * 3600 >= 24 * 10 + 2 * 4 * (5 + bill.idle_s)
    assert bill.monthly_cost == pytest.approx(bill.on_demand_hours_per_day * 2 * 730 / 24)
    assert bill.predicted["clips"]["latency.max"] <= 35


def test_a_mix_reserves_the_steady_work_and_rents_the_bursts(cold_start):
    times = np.sort([*np.arange(0, 86_400, 12.0), *BURSTS.times_s])
    offers = [offer("a", 4), offer("a", 1.8, is_reserved=True)]
    plan = [bursts(45, log=replace(BURSTS, times_s=times))]
    machine = decided([workload("a", "clips", 10)], offers, plan, boot_s=0).machines[0]
    bill = machine.bills[0]
    assert (bill.way, bill.always_on, bill.offer, bill.on_demand_offer) == ("mixed", 1, *offers[::-1])
    assert bill.monthly_cost == pytest.approx(1314 + bill.on_demand_hours_per_day * 4 * 730 / 24)
    assert machine.monthly_cost["always_on"] == pytest.approx(machine.machines_needed * 1314)


@pytest.mark.parametrize(("swap_s", "shared", "count"), [(0, True, 4), (30, False, 8)])
def test_workloads_share_machines_if_that_is_cheaper(monkeypatch, swap_s, shared, count):
    listed = machines._listed_service
    queue = {"queue": Queue(swap_s=swap_s), "cold_start_s": 60}
    monkeypatch.setattr(machines, "_listed_service", lambda row: replace(listed(row), **queue))
    later = replace(BURSTS, times_s=BURSTS.times_s + 3600)
    rows = [workload("a", name, 10) for name in ("clips", "ads")]
    machine = decided(rows, [offer("a")], [bursts(35), bursts(35, "ads", later)]).machines[0]
    assert (machine.bills[0].shared, machine.machines_needed) == (shared, count)


def test_a_volume_without_a_peak_gives_a_range():
    def at(**peak):
        plan = [{"name": "clips", "daily_volume": 20_000, "limits": {"latency.p95": 30}} | peak]
        return decided([workload("a", "clips", 10)], [offer("a")], plan)

    unknown, peaked = at().machines[0], at(peak=3).machines[0]
    assert (unknown.machines_needed, peaked.machines_needed, peaked.at_peak) == (3, 8, None)
    assert (unknown.at_peak.machines_needed, unknown.at_peak.monthly_cost) == (8, peaked.cost)
    assert [word for word in headline(at()).split() if word.isdigit()] == ["3", "8"]


def test_a_fleet_within_the_noise_of_the_timings_makes_a_tie():
    rows = [workload("a", "clips", 11.5, 0.1), workload("b", "clips", 10)]
    decision = decided(rows, [offer("a", 2), offer("b", 2.2)], [bursts(35)])
    assert (decision.machines[0].machines_interval, decision.tied) == ((4, 6), ["a", "b"])


def test_a_log_is_divided_among_the_workloads(tmp_path, caplog):
    def divided(header, cells):
        lines = (f"2026-03-02T00:00:{second:02}Z{cell}" for second, cell in enumerate(cells))
        (path := tmp_path / "log.csv").write_text("\n".join([header, *lines]))
        plan = [Demand(name="ads", task="image"), Demand(name="calls", task="speech", daily_volume=5)]
        read = demand.with_requests(demand.with_options(plan, {"traffic": str(path)}))
        return [(len(one.requests or ()), one.daily_volume) for one in read]

    assert divided("time,workload", [",Ads", ",ads", ",speech"]) == [(2, None), (1, None)]
    assert not caplog.text
    assert divided("time,workload", [",ads", ",other"]) == [(1, None), (0, 5)]
    assert "not counted" in caplog.text
    with pytest.raises(InputError, match="`workload` column"):
        divided("time", ["", ""])


def test_runs_and_suites_get_one_decision_and_one_count(printed, compare, runs, tmp_path):
    (tmp_path / "log.csv").write_text(
        "\n".join(["time", *(f"{1772409600 + n / 1e4:.4f}" for n in range(1, 41))])
    )
    performance = json.loads((runs / "trusted" / "result.json").read_text())["performance"]
    limit = f"latency.max={12 * performance['latency_s']['max']}s"
    options = {"limit": [limit]}
    plan = [Workload(name="toy", task="toy", traffic=str(tmp_path / "log.csv"), options=options)]
    suite = made.suite_folder(tmp_path / "box", plan, toy=runs / "trusted")
    asked = ("--traffic", "log.csv", "--limit", limit, "--price-per-hour", 2)
    of_runs, of_suite = printed(runs / "trusted", runs / "broken", *asked), printed(suite)
    trusted, broken = of_runs["decision"]["machines"]
    assert (of_runs["decision"]["recommended"], broken["machines_needed"]) == ("trusted", None)
    row = next(one for one in of_runs["rows"] if one["name"] == "trusted")
    counts = {
        one["machines_needed"] for one in (trusted, row, *of_suite["decision"]["machines"], *of_suite["rows"])
    }
    assert counts == {trusted["machines_needed"]} != {1}
    assert row["costs"][0]["per_day"] == pytest.approx(trusted["bills"][0]["monthly_cost"] * 24 / 730)
    assert (
        "cheapest"
        not in compare(runs / "trusted", runs / "passed", *asked, "--output", "a.json").said.lower()
    )


def test_a_sweep_over_the_load_is_one_machine(printed, runs, tmp_path):
    for name, source in {"concurrency-1": "passed", "concurrency-8": "broken", "baseline": "trusted"}.items():
        shutil.copytree(runs / source, tmp_path / "box" / name)
    (tmp_path / "box" / "sweep.html").touch()
    decision = printed("box", "--daily-volume", 1000, "--price-per-hour", "box=2")["decision"]
    assert {one["name"] for one in decision["machines"] if one["rank"]} == {"box", "baseline"}
    assert len(decision["machines"]) == 2

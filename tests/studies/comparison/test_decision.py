"""The choice between suites, on rows with chosen figures and on copies of small runs."""

import csv
import json
import math
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genbench.core.result import Check, Latency
from genbench.studies.comparison import decision_report, published, report
from genbench.studies.comparison.ranking import Comparison
from genbench.studies.cost.cost import Offer
from genbench.studies.suite.plan import Workload
from tests.studies import made
from tests.studies.made import ODD, decided, offer, workload

PLAN = [{"name": "clips", "daily_volume": 8640}]  # 24 hours at 10 s each
OFFERS = [offer("a", 2), offer("b", 2), offer("c", 2)]
RELEASED_COLUMNS = (
    "name group rank verdict metric value unit value_low value_high time_against_best time_against_best_low "
    "time_against_best_high is_noise samples samples_per_s tokens_per_s audio_s_per_s mean_latency_s p90_latency_s "
    "p90_early_stopping_latency_s derived_samples_per_s_per_accelerator vbench clip fid wer word_accuracy "
    "score_note cost currency cost_per cost_of_timed_phase offer machines_needed cost_per_day buy_or_rent "
    "joules_per_sample mean_watts energy_scope workload model inputs scenario division precision engine system "
    "accelerator accelerators software source result_id provenance date remarks"
)
MACHINE_KEYS = (
    "name eligible reasons busy_hours_per_day machines_needed monthly_cost rank currency cheapest interval offers "
    "missing busy_hours_by_workload power hardware published is_reference"
)


def purchase(system="a", price=36000, **changes):
    stated = {"purchase_price": price, "lifetime_years": 3, "electricity_per_kwh": 0.1, "currency": "USD"}
    return Offer(system=system, **stated | changes)


def within(seconds):
    return {"limits": {"latency.p99": seconds}, "peak": 1}


def by_name(decision):
    return {machine.name: machine for machine in decision.machines}


def words(decision):
    return made.on_screen(decision_report.report(decision))


def test_costs_follow_the_formulas():
    row = workload("a", "clips", 10, mean_watts=2000, energy_is_whole_system=True)
    decision = decided([row], [offer("a", 2), offer("a", 9), purchase(price=18000)], PLAN)
    machine = decision.machines[0]
    assert (machine.busy_hours_per_day, machine.machines_needed) == (pytest.approx(24), 2)
    assert machine.monthly_cost == pytest.approx(
        {"on_demand": 730 * 2, "always_on": 2 * 730 * 2, "owned": 2 * 500 + 730 * 2 * 0.1}
    )
    assert words(decision).startswith("Buy 2 \xd7 a, for about 1,146 USD a month.")
    assert decided([row], [], PLAN, utilisation=1).machines[0].machines_needed == 1


@pytest.mark.parametrize(("hours", "billed"), [(0.1, 1), (4, 4), (730, 24)])
def test_a_minimum_is_billed_each_day(hours, billed):
    decision = decided([workload("a", "clips", 10 / 24)], [offer("a", 1, minimum_s=hours * 3600)], PLAN)
    assert decision.machines[0].monthly_cost["on_demand"] == pytest.approx(billed * 730 / 24)


@pytest.mark.parametrize(
    ("changes", "terms", "said"),
    [
        ({}, {}, "power was not measured"),
        ({"mean_watts": 500}, {}, "only part of its power"),
        ({"mean_watts": 500}, {"electricity_per_kwh": None}, "no electricity price"),
    ],
)
def test_owning_is_a_lower_bound_without_all_of_the_electricity(changes, terms, said):
    text = words(decided([workload("a", "clips", 10, **changes)], [purchase(**terms)], PLAN))
    assert said in text
    assert "for at least 2,0" in text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"verdict": "fail", "reason": "Too blurred."}, "clips failed. Too blurred."),
        ({"verdict": "incomplete"}, "is incomplete"),
        ({"verdict": "ungated"}, "quality was not checked"),
        (
            {"checkable": False, "barred": "not checkable: 1 of its 8 outputs are missing"},
            "outputs are missing",
        ),
        ({"samples_per_s": None, "latency_s": Latency()}, "was not timed"),
        ({"name": "c/other"}, "clips was not run"),
        ({"generation": {"steps": 4, "width": 1280}}, "not the same workload as on a: steps 4, not 20"),
        ({"inputs": "ours"}, "inputs ours, not vbench"),
        ({"model": "small"}, "model small, not wan"),
    ],
)
def test_the_cheapest_machine_loses_if_it_is_not_eligible(changes, reason):
    cheapest, plan = workload("c", "clips", 1), PLAN
    others = [workload("a", "clips", 10), workload("b", "clips", 5)]
    assert decided([cheapest, *others], OFFERS, plan).recommended == "c"
    decision = decided([cheapest.model_copy(update=changes), *others], OFFERS, plan)
    assert (decision.recommended, by_name(decision)["c"].eligible) == ("b", False)
    assert reason in by_name(decision)["c"].reasons[0]
    assert reason in words(decision)


@pytest.mark.parametrize(("p99", "eligible"), [(59, True), (61, False), (None, False)])
def test_a_workload_with_no_volume_is_held_to_its_own_latency(p99, eligible):
    row = workload("a", "clips", 1, latency_s=Latency(p99=p99))
    assert decided([row], OFFERS, [{"name": "clips"} | within(60)]).machines[0].eligible == eligible


def test_a_commitment_is_billed_however_idle_and_wins_only_when_busy():
    offers = [offer("a", 3), offer("a", 1.8, is_reserved=True, seller="Cloud B")]
    idle, busy = (decided([workload("a", "clips", seconds)], offers, PLAN) for seconds in (1, 7.5))
    assert idle.machines[0].monthly_cost == pytest.approx(
        {"on_demand": 219, "always_on": 1314, "owned": None}
    )
    assert (idle.machines[0].cheapest, busy.machines[0].cost) == ("on_demand", pytest.approx(1314))
    assert [point.scale for point in idle.break_even[:1]] == [pytest.approx(6)]
    assert "Cloud B" in words(busy).partition(" a month.")[0]


def test_machines_may_differ_in_scenario_but_two_that_differ_in_work_are_not_compared():
    slow = workload("a", "clips", 10)
    assert decided([slow, workload("b", "clips", 5, scenario="offline")], OFFERS, PLAN).recommended == "b"
    decision = decided([slow, workload("b", "clips", 5, model="small")], OFFERS, PLAN)
    assert (decision.recommended, decision.outcome) == (None, "none_eligible")


@pytest.mark.parametrize(("quality", "eligible"), [("met", True), ("missed", False), ("undecided", False)])
def test_a_looser_limit_forgives_only_the_latency(quality, eligible):
    statuses = {"outputs": "met", "threshold": quality, "latency": "missed"}
    checks = [Check(name=name, status=status, detail=name) for name, status in statuses.items()]
    row = workload("a", "clips", 10, verdict="fail")
    row = row.model_copy(update={"raw": row.raw.model_copy(update={"checks": checks})})
    assert decided([row], OFFERS, [PLAN[0] | within(11)]).machines[0].eligible == eligible
    assert not decided([row], OFFERS, [PLAN[0] | within(9)]).machines[0].eligible
    # Its profile's limit, which no plan replaced.
    assert not decided([row], OFFERS, PLAN).machines[0].eligible


def test_costs_whose_intervals_overlap_are_a_tie():
    def at(wobble):
        rows = [
            workload(name, "clips", seconds, wobble) for name, seconds in (("a", 10), ("b", 10.5), ("c", 20))
        ]
        return decided(rows, OFFERS, PLAN)

    assert (at(0.1).recommended, at(0.1).tied) == (None, ["a", "b"])
    assert words(at(0.1)).startswith("It is a tie between a and b.")
    assert (at(0.01).recommended, at(0.01).tied) == ("a", [])
    assert "73.00 USD (5.0%) more" in words(at(0.01))


@pytest.mark.parametrize(
    ("offers", "plan", "outcome", "recommended"),
    [
        ([], PLAN, "no_price", None),
        ([offer("a", unit=None), purchase("b", lifetime_years=None)], PLAN, "no_price", None),
        ([offer("a/clips"), offer("1 x H200")], PLAN, "no_price", None),
        (OFFERS, [{"name": "clips"}], "no_volume", None),
        ([offer("a"), offer("b", currency="EUR")], PLAN, "mixed_currencies", None),
        (
            [offer("a", 0.01), offer("a", 9, currency="EUR"), offer("b", currency="EUR")],
            PLAN,
            "recommended",
            "b",
        ),
        ([offer("results/a/")], PLAN, "recommended", "a"),
        ([offer("8xH200")], PLAN, "recommended", "b"),
    ],
)
def test_a_recommendation_needs_volumes_and_prices_in_one_currency(offers, plan, outcome, recommended):
    decision = decided([workload("a", "clips", 10), workload("b", "clips", 5)], offers, plan)
    assert (decision.outcome, decision.recommended) == (outcome, recommended)
    assert ("No machine is recommended" in words(decision)) == (not recommended)


def test_a_spot_price_is_called_one_where_it_wins():
    rows = [workload("a", "clips", 10), workload("b", "clips", 20)]
    offers = [*OFFERS, offer("a", 1, is_spot=True)]
    text = words(decided(rows, offers, PLAN))
    assert text.startswith("Rent 2 \xd7 a at a spot price, for about 730 USD")
    assert "Without spot prices, the lowest cost is 2 \xd7 a on demand, for about 1,460 USD" in text
    assert not decided(rows, [*OFFERS, offer("a", 3, is_spot=True)], PLAN).machines[0].bills[0].is_spot
    table = Comparison(rows, offers).tables[0]
    assert "spot price" in list(report.answers(table.groups[0].entries, table.figure))[1].detail


def test_a_catalogue_gets_one_warning(runs, compare, tmp_path):
    lines = [
        f"{system},2,system-hour,USD,2026-03-01"
        for system in ("passed", *(f"{n} x T4" for n in range(1, 40)))
    ]
    (tmp_path / "prices.csv").write_text("\n".join(["system,price,unit,currency,date", *lines]))
    said = compare(runs / "passed", "--prices", "prices.csv", "--output", "one.json").said
    assert (said.count("match no row"), "33 more" in said) == (1, True)


def test_the_csv_keeps_its_released_columns_in_their_places():
    header = next(csv.reader(made.as_csv(Comparison([made.row("a")])).splitlines()))
    assert " ".join(header).startswith(f"{RELEASED_COLUMNS} ")


def test_a_published_system_stands_in_only_for_mlperfs_own_workloads(caplog):
    shipped = published.shipped()
    usable = [row for row in shipped if row.workload == "video" and row.mlperf_comparable]
    listed = max(usable, key=lambda row: row.samples_per_s or 0)
    own = workload("a", "clips", 900, model=listed.model, inputs=listed.inputs, generation=listed.generation)
    offers = [offer("a", 2), offer(listed.hardware, 2)]

    def stand_ins(rows, plan):
        return [one for one in decided(rows, offers, plan, shipped).machines if one.published]

    decision = decided([own], offers, PLAN, shipped)
    first = decision.machines[0]
    assert (first.published, first.rank, decision.recommended) == (True, 1, "a")
    assert first.busy_hours_per_day == pytest.approx(8640 / listed.samples_per_s / 3600)
    assert f"Worth a run: 1 \xd7 {first.name}" in words(decision)
    assert "a vendor's tuned result" in words(decision)
    assert len(by_name(decision)) == len(decision.machines)
    assert 0 < len(stand_ins([own], [PLAN[0] | within(1000)])) <= len(stand_ins([own], PLAN))
    assert not caplog.text
    assert not stand_ins([own], [PLAN[0] | within(0.1)])
    assert "No published system can stand in" in caplog.text
    assert not stand_ins([own.model_copy(update={"inputs": "ours"})], PLAN)
    assert not stand_ins([own, workload("a", "ours", 5)], [*PLAN, {"name": "ours", "daily_volume": 1}])


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.floats(0.1, 100), st.floats(0.1, 50), st.floats(1e3, 5e5), st.sampled_from([0, 1, 24])),
        min_size=2,
        max_size=3,
    ),
    st.sampled_from(["seconds", "rent", "purchase"]),
    st.floats(0.05, 0.999),
)
def test_a_lower_price_or_a_higher_speed_never_worsens_a_rank(figures, lowered, factor):
    rows, offers = [], []
    for name, (seconds, rent, price, minimum) in zip("abc", figures, strict=False):
        rows.append(workload(name, "clips", seconds, 0.02, mean_watts=3000))
        offers += [offer(name, rent, minimum_s=minimum * 3600), purchase(name, price)]
    before = decided(rows, offers, PLAN)
    if lowered == "seconds":
        rows[0] = workload("a", "clips", figures[0][0] * factor, 0.02, mean_watts=3000)
    elif lowered == "rent":
        offers[0] = replace(offers[0], price_per_hour=figures[0][1] * factor)
    else:
        offers[1] = purchase("a", figures[0][2] * factor)
    after = decided(rows, offers, PLAN)
    assert by_name(after)["a"].rank <= by_name(before)["a"].rank
    assert before.recommended != "a" or after.recommended == "a"


@pytest.mark.parametrize(("days", "utilisation"), [(0.01, 0.8), (0.78, 0.8), (0.9, 0.8), (0.9, 1), (7, 0.4)])
def test_every_figure_of_one_json_agrees(runs, printed, per_day, tmp_path, days, utilisation):
    """Owning costs 1.50 an hour, against a rent of 2."""
    (tmp_path / "prices.csv").write_text(
        "system,price,unit,currency,date,minimum_hours,purchase_price,lifetime_years,electricity_per_kwh\n"
        "trusted,2,system-hour,USD,2026-03-01,1,13140,1,0\n"
    )
    options = ("--prices", "prices.csv", "--daily-volume", per_day * days, "--utilisation", utilisation)
    found = printed(runs / "trusted", runs / "passed", *options)
    decision, rows = found["decision"], {row["name"]: row for row in found["rows"]}
    assert [rows[one["name"]]["machines_needed"] for one in decision["machines"]] == [
        one["machines_needed"] for one in decision["machines"]
    ]
    machine, (quote,), point = (
        decision["machines"][0],
        rows["trusted"]["costs"],
        rows["trusted"]["break_even"],
    )
    assert (decision["recommended"], machine["machines_needed"]) == ("trusted", math.ceil(days / utilisation))
    assert machine["monthly_cost"]["on_demand"] == pytest.approx(
        quote["per_day"] * decision["hours_per_month"] / 24
    )
    assert quote["amount"] * found["daily_volume"] == pytest.approx(
        machine["busy_hours_per_day"] * quote["per_hour"]
    )
    assert (point["utilisation"], point["never"]) == (pytest.approx(0.75), utilisation < 0.75)
    assert (machine["cheapest"] == "owned") == (days / machine["machines_needed"] > point["utilisation"])
    crossings = [one["scale"] * days for one in decision["break_even"] if one["above"]["way"] == "owned"]
    assert crossings[:1] == ([] if point["never"] else [pytest.approx(point["utilisation"])])


def test_plain_runs_get_a_decision_with_a_volume(runs, printed):
    prices, volume = ("--price-per-hour", 2), ("--daily-volume", 1000)
    decision = printed(runs, *prices, *volume)["decision"]
    eligible = {one["name"] for one in decision["machines"] if one["eligible"]}
    assert eligible == {"trusted", "passed", "bulk", ODD}
    assert [(one["task"], one["daily_volume"]) for one in decision["workloads"]] == [("toy", 1000)]
    for options in (prices, (*prices, *volume, "--across", "models")):
        assert "decision" not in printed(runs / "passed", *options)


@pytest.fixture
def suites(tmp_path, runs, per_day):
    """`trusted` was the baseline of `poor`, which failed. `stopped` began no run."""
    plan = [Workload(name="words", task="toy", daily_volume=per_day / 2)]
    made.suite_folder(tmp_path / "results" / "trusted", plan, words=runs / "trusted")
    made.suite_folder(tmp_path / "results" / "poor", plan, words=runs / "broken")
    made.suite_folder(tmp_path / "results" / "stopped", plan)
    return tmp_path / "results"


def test_the_command_opens_with_the_answer(compare, printed, suites):
    ended = compare("results", "--price-per-hour", "results/trusted=2", "--json")
    found = json.loads(ended.out)
    assert ended.err.strip().startswith("Rent 1 \xd7 trusted on demand")
    page = (suites / "comparison" / "comparison.html").read_text("utf-8")
    assert (
        page.index("Rent 1 \xd7 trusted")
        < page.index("<table")
        < page.index("<svg")
        < page.index("poor/words")
    )
    assert {row["name"] for row in found["rows"]} == {"trusted/words", "poor/words"}
    assert found["decision"]["recommended"] == "trusted"
    trusted, poor, stopped = found["decision"]["machines"]
    assert set(trusted) >= set(MACHINE_KEYS.split())
    assert (trusted["is_reference"], trusted["monthly_cost"]["always_on"]) == (True, 1460)
    assert stopped["reasons"] == ["words was not run."]
    assert "failed" in poor["reasons"][0]
    shutil.rmtree(suites / "trusted" / "words" / "outputs")
    assert printed("results", "--price-per-hour", 2)["decision"]["outcome"] == "none_eligible"


def test_a_plan_replaces_the_volumes_and_limits(printed, suites, per_day, tmp_path):
    def trusted(lines, *options):
        (tmp_path / "next.toml").write_text(f'[[workload]]\nname = "words"\ntask = "toy"\n{lines}')
        machines = printed(suites, "--plan", "next.toml", *options)["decision"]["machines"]
        return {one["name"]: one for one in machines}["trusted"]

    assert trusted(f"daily_volume = {per_day * 7}")["machines_needed"] == 9
    for share in ("40%", "0.4"):
        assert trusted(f"daily_volume = {per_day * 7}", "--utilisation", share)["machines_needed"] == 18
    assert "over its limit" in trusted("latency_bound = 1e-6")["reasons"][0]


def test_suites_of_one_name_go_by_their_paths_and_other_plans_are_named(
    printed, runs, suites, per_day, tmp_path
):
    plan = [Workload(name="words", task="toy", daily_volume=1)]
    made.suite_folder(tmp_path / "old" / "trusted", plan, words=runs / "trusted")
    decision = printed("old", "results", "--price-per-hour", "old/trusted=2")["decision"]
    assert (decision["recommended"], decision["other_plans"]) == ("old/trusted", ["old/trusted"])
    assert decision["workloads"][0]["daily_volume"] == per_day / 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        *((["results", "--utilisation", text], "80% or 0.8") for text in ("80", "0", "120%", "nan", "most")),
        (["results", "--limit", "latency.p95=90"], "has no unit"),
        (["results", "--limit", "ttft.p99=2s"], "no such figure"),
        (["results", "--peak", "0.5"], "from 1 to"),
        (["results", "--boot-time", "soon"], "Write it as 90s"),
        (["results", "--traffic", "example", "--daily-volume", "5"], "Leave out --daily-volume"),
        (["results", "--traffic", "absent.csv"], "absent.csv"),
        (["--published", "--traffic", "example"], "runs of your own"),
        (["results", "--plan", "absent.toml"], "Cannot read"),
        (["results", "--trend", "--plan", "absent.toml"], "--trend takes only"),
        (["results", "--output", "results/trusted/suite.json"], "would overwrite"),
    ],
)
def test_bad_options_are_refused(compare, suites, arguments, said):
    ended = compare(*arguments)
    assert (ended.code, said in ended.said) == (2, True), ended.said

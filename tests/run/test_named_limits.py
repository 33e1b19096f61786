"""Named limits and the error rate, in whole runs."""

import json
from xml.etree import ElementTree

import pytest

from genbench.core import limits
from genbench.core.history import Finished
from genbench.core.queueing import Queue
from genbench.core.records import Run, Traffic
from genbench.core.store import RunFolder
from genbench.gate import derive, failures, speed
from genbench.gate import limits as checks
from genbench.run import search


def statuses(run):
    return {one["limit"]: one["status"] for one in run.result["checks"] if one["limit"]}


@pytest.fixture
def fails(spy):
    """Has the engine raise on each request for which the given function of its index and its try is true."""

    def arrange(rule):
        tries = []

        def before(requests):
            tries.extend(one.index for one in requests)
            if any(one.index >= 0 and rule(one.index, tries.count(one.index)) for one in requests):
                raise RuntimeError("password=hunter2")

        spy.before = before
        return tries

    return arrange


def test_limits_are_read_as_written():
    read = limits.parse(["Latency.P95 = 1.5m", "ttft.mean=200ms,error_rate=0.5%"])
    assert read == {"latency.p95": 90, "ttft.mean": 0.2, "error_rate": 0.005}
    assert limits.parse([limits.written(*pair) for pair in read.items()]) == read


@pytest.mark.parametrize(
    "arguments",
    [
        *(["--limit", one] for one in ("latency=9s", "latency.p95=90", "latency.p100=1s", "speed.p50=1s")),
        *(["--limit", one] for one in ("error_rate=1", "error_rate=100%", "ttft.p99=1s", "latency.max=0s")),
        ["--limit", "latency.p50=1s", "--limit", "latency.p50=2s"],
        ["--limit", "latency.p50=1s", "--scenario", "offline"],
        ["--limit", "error_rate=1%", "--scenario", "server"],
    ],
)
def test_a_bad_limit_is_refused_before_anything_runs(toy, arguments):
    run = toy("toy", *arguments)
    assert (run.code, run.folder.exists()) == (2, False)


def test_each_limit_has_a_check_of_its_own_and_an_option_replaces_a_profiles(toy, tmp_path):
    (tmp_path / "own.toml").write_text(
        'inputs = "words"\nsamples = 4\nlimit = ["latency.p50=1h", "latency.max=1h"]'
    )
    run = toy("toy", "--profile", "own.toml", "--limit", "latency.max=0.001ms", "--summary", "s.xml")
    assert (run.code, statuses(run)) == (1, {"latency.p50": "met", "latency.max": "missed"})
    assert run.result["performance"]["within_limits"] == 0
    names = [one.get("name") for one in ElementTree.parse("s.xml").iter("testcase")]
    assert len(set(names)) == len(names)
    assert len([one for one in run.result["warnings"] if "only 4 requests" in one]) == 1


def test_server_searches_under_any_limit_and_that_is_a_part_of_its_load(toy):
    run = toy("toy", "--samples", 4, "--scenario", "server", "--limit", "latency.mean=1m", sleep_s=0.001)
    assert (run.code, statuses(run)) == (0, {"latency.mean": "met"})
    traffic = RunFolder(run.folder).run.traffic
    assert speed.load_of(traffic) != speed.load_of(traffic.replace(limits={"latency.mean": 30}))


def test_the_search_goes_on_with_real_trials_for_what_no_queue_explains(toy, monkeypatch):
    """TPOT is over its limit whenever more than 100 queries a second are offered."""
    from genbench.run.driver import Driver
    from tests.toy import Reverse

    offered, test = [], Driver.test

    def noted(*arguments, **options):
        offered.append(options["rate"])
        test(*arguments, **options)

    monkeypatch.setattr(Driver, "test", noted)
    monkeypatch.setattr(Reverse, "measures", ("tpot",))
    monkeypatch.setattr(Reverse, "times", lambda *_: {"tpot": offered[-1] / 1000})
    monkeypatch.setattr(search, "TRIAL_QUERIES", 4)
    monkeypatch.setattr(search, "long_run", lambda *_: search.Found(200, True))
    run = toy("toy", "--samples", 4, "--scenario", "server", "--limit", "tpot.p90=130ms")
    figures = run.result["performance"]
    assert (run.code, figures["target_qps"], figures["rate_is_upper_bound"]) == (0, 125, True)


def test_a_failure_is_a_miss_and_improves_no_figure(toy):
    run = RunFolder(toy("toy", "--samples", 1).folder).run
    bounds = {"latency.p50": 5, "latency.p95": 5, "latency.mean": 5}
    run = run.replace(traffic=run.traffic.replace(limits=bounds))
    good = [Finished(index=0, query=query, latency_s=1 + query % 2) for query in range(9)]
    lines = [*good, Finished(index=0, query=9, latency_s=0.001, problem="failed", failed=True)]
    assert checks.figures(run, lines) == {"latency.p50": 2, "latency.p95": None, "latency.mean": 1.8}
    assert checks.share_within(run, lines) == 0.9
    (rate, latency), (best_rate, best) = (derive.journal_figures(run, one) for one in (lines, good))
    assert (rate < best_rate, latency.mean > best.mean) == (True, True)


@pytest.mark.parametrize("scenario", ["single-stream", "offline"])
def test_failed_samples_are_made_again_and_scored(toy, words, fails, scenario):
    common = ("toy", *words(10), "--scenario", scenario, "--batch-size", 1)
    baseline = toy(*common).folder
    fails(lambda index, attempt: index == 3 and attempt < 3)
    run = toy(*common, "--limit", "error_rate=10%", "--baseline", baseline)
    figures = run.result["performance"]
    assert (run.code, run.result["verdict"], run.result["accuracy"]["samples"]) == (0, "pass", 10)
    assert (figures["error_rate"], figures["failed"], figures["within_limits"]) == (0.1, 1, 0.9)
    assert toy("verify", run.folder).code == 0
    assert "hunter2" not in "".join(one.read_text() for one in run.folder.glob("*.json*"))


def test_a_sample_that_always_fails_is_named_and_left_out(toy, words, fails, page):
    baseline = toy("toy", *words(10)).folder
    tries = fails(lambda index, attempt: index == 3)
    arguments = ("toy", *words(10), "--limit", "error_rate=10%", "--baseline", baseline)
    run = toy(*arguments)
    assert (run.result["verdict"], run.result["unanswered"], run.result["accuracy"]["samples"]) == (
        "pass",
        [3],
        9,
    )
    assert (toy("resume", run.folder).code, toy("verify", run.folder).code) == (0, 0)
    assert (tries.count(3), "sample 3" in page(run)) == (1 + failures.TRIES, True)
    tail = toy(*arguments, "--limit", "latency.p95=1h")
    assert (tail.code, statuses(tail)) == (1, {"error_rate": "met", "latency.p95": "missed"})
    assert json.loads((tail.folder / "result.json").read_text())["performance"]["limited"] == {
        "latency.p95": None
    }


@pytest.mark.parametrize("mode", ["both", "accuracy"])
def test_over_the_rate_a_run_stops_and_resuming_does_not_mend_it(toy, fails, mode):
    tries = fails(lambda index, attempt: True)
    run = toy("toy", "--samples", 40, "--limit", "error_rate=5%", "--mode", mode)
    assert (run.code, statuses(run), len([one for one in tries if one >= 0])) == (
        1,
        {"error_rate": "missed"},
        3,
    )
    fails(lambda index, attempt: False)
    assert (toy("resume", run.folder).code, toy("verify", run.folder, "--json").code) == (1, 0)


def test_a_broken_output_is_no_allowed_error(toy):
    run = toy("toy", "--samples", 8, "--limit", "error_rate=50%", fault="blank", fault_from=7)
    assert (run.code, run.result["performance"]["error_rate"]) == (1, 0)


@pytest.mark.slow
def test_workers_go_on_after_an_exception(genbench, tmp_path):
    (tmp_path / "own.py").write_text(
        "def load(settings):\n"
        "    return lambda requests: [str(1 / (one.index != 39)) + f' {one.index}' for one in requests]\n"
    )
    run = genbench(
        *("speech", "--profile", "mini", "--engine", "own.py:load", "--workers", 2, "--batch-size", 1),
        *("--samples", 4, "--mode", "performance", "--limit", "error_rate=25%"),
    )
    assert (run.code, run.result["performance"]["failed"], run.result["unanswered"]) == (0, 1, [39])


@pytest.mark.parametrize(
    ("rate", "failed", "missed"), [(0.01, 1, []), (0.01, 5, ["error_rate"]), (0, 1, ["error_rate"])]
)
def test_a_trial_lowers_the_rate_only_for_more_errors_than_chance_explains(rate, failed, missed):
    run = Run.model_construct(traffic=Traffic(scenario="server", limits={"error_rate": rate}))
    lines = [Finished(index=index, latency_s=1, failed=index < failed) for index in range(60)]
    assert checks.missed_by(run, search._without_bad_luck(run, lines)) == missed


def test_a_limit_on_the_first_output_allows_for_the_work_that_follows_it():
    trial = [(at, 1, 1) for at in range(0, 600, 10)]
    rates = [
        search.long_run([Queue()], [1], trial, bounds, {"ttft": 0.9}).rate
        for bounds in ({"ttft.p95": 2.1}, {"latency.p95": 3}, {"latency.p95": 3, "ttft.p95": 1})
    ]
    assert rates[0] == pytest.approx(rates[1], rel=0.01) and rates[2] < 0.7 * rates[1]

"""Server's rate is one that a long run holds. The systems here are simulated."""

import numpy as np
import pytest

from genbench.core import queueing
from genbench.core.queueing import Queue
from genbench.run import search

SIDE_BY_SIDE, BATCHES = Queue(servers=4), Queue(batch=4, marginal=0)


def trial(queue, rate, cost_s, count=60):
    arrivals = np.random.RandomState(1).exponential(1 / rate, count).cumsum().tolist()
    took = queueing.latencies(queue, arrivals, [cost_s] * count)
    return [(arrival, 0.05, latency) for arrival, latency in zip(arrivals, took, strict=True)]


def test_the_simulator_agrees_with_the_theory_of_one_server():
    mean_s = np.mean([latency for *_, latency in trial(Queue(), 10, 0.05, 20_000)])
    assert mean_s == pytest.approx(0.05 + 0.025, rel=0.03)  # by Pollaczek and Khinchine's formula
    assert queueing.latencies(Queue(batch=2), [0, 1, 2, 3], [4] * 4).tolist() == [4, 11, 10, 13]


def test_a_50_ms_engine_holds_half_a_second_at_about_15_a_second():
    found = search.long_run([Queue()], [0.05] * 40, trial(Queue(), 16, 0.05), {"latency.p99": 0.5})
    assert (found.rate, found.sustained) == (pytest.approx(15, abs=0.7), True)
    assert np.quantile([latency for *_, latency in trial(Queue(), found.rate, 0.05, 50_000)], 0.99) <= 0.5


@pytest.mark.parametrize(("real", "cost_s"), [(SIDE_BY_SIDE, 0.05), (BATCHES, 0.055)])
def test_the_trial_decides_how_the_system_queues_and_what_load_costs(real, cost_s):
    found = search.long_run([SIDE_BY_SIDE, BATCHES], [0.05], trial(real, 60, cost_s), {"latency.p99": 0.12})
    at, over = ([one for *_, one in trial(real, share * found.rate, cost_s, 20_000)] for share in (1, 1.15))
    assert np.quantile(at, 0.99) <= 0.12 < np.quantile(over, 0.99)


@pytest.mark.parametrize(
    ("seen", "bound_s"),
    [
        (trial(Queue(), 16, 0.05, 4), 0.5),  # too short
        ([(at, 0.05, 0.05 + at % 0.3) for at in range(60)], 0.5),  # unlike any queue
        (trial(Queue(), 16, 0.05), 0.04),  # no rate holds it
    ],
)
def test_a_rate_without_evidence_is_not_called_sustained(seen, bound_s):
    assert not search.long_run([Queue()], [0.05], seen, {"latency.p99": bound_s}).sustained


def test_the_figure_is_the_rate_that_was_found_and_says_when_it_is_a_bound(toy, monkeypatch):
    common = ("toy", "--samples", 4, "--scenario", "server", "--latency-bound", "1m", "--mode", "performance")
    for sustained in (True, False):
        monkeypatch.setattr("genbench.run.timing.search", lambda *_, held=sustained: search.Found(200, held))
        figures = (run := toy(*common)).result["performance"]
        assert (figures["samples_per_s"], figures["rate_is_upper_bound"]) == (200, not sustained)
        assert ("upper bound" in run.said) != sustained

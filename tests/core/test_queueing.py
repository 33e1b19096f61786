"""The simulated queue, against cases that can be worked out by hand and against a plain implementation."""

import heapq

import numpy as np
import pytest

from genbench.core.queueing import Queue, Scaling, simulate


def serve(queues, arrivals, costs, scaling=(1, 1), kinds=None, span_s=0, compiled=False):
    arrivals = np.array(arrivals, float)
    kinds = np.array(kinds or [0] * len(arrivals), np.int32)
    costs = np.broadcast_to(costs, len(arrivals)).astype(float)
    return simulate(queues, arrivals, costs, kinds, Scaling(*scaling), span_s, compiled)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("machines", "servers"), [(1, 1), (3, 1), (1, 4), (5, 2)])
def test_each_job_goes_to_the_server_that_is_free_first(machines, servers, compiled):
    chance = np.random.default_rng(machines)
    arrivals, costs = chance.gamma(0.3, 4, 500).cumsum(), chance.exponential(machines * servers, 500)
    free, ends = [0.0] * machines * servers, []
    for arrival, cost in zip(arrivals, costs, strict=True):
        ends.append(max(arrival, free[0]) + cost)
        heapq.heapreplace(free, ends[-1])
    outcome = serve([Queue(servers)], arrivals, costs, (machines, machines), compiled=compiled)
    assert outcome.ends_s == pytest.approx(ends)
    assert outcome.starts_s == pytest.approx(ends - costs)


def test_jobs_that_wait_are_batched_and_end_together():
    outcome = serve([Queue(batch=3, marginal=0.5)], [0, 1, 2, 3, 4], 10)
    assert outcome.ends_s.tolist() == [10, 30, 30, 30, 40]
    assert outcome.levels.tolist() == [1, 3, 3, 3, 1]


def test_jobs_slow_each_other_only_while_they_overlap():
    assert serve([Queue(2, slowdown=(1, 2))], [0, 5], 10).ends_s.tolist() == [15, 20]


def test_a_server_pays_for_a_swap_only_when_it_holds_another_model():
    queues, arrivals, kinds = [Queue(swap_s=3), Queue(swap_s=7)], [0, 20, 40, 60], [0, 1, 1, 0]
    assert (serve(queues, arrivals, 1, kinds=kinds).ends_s - arrivals).tolist() == [1, 8, 1, 4]
    assert (serve(queues, arrivals, 1, (2, 2), kinds).ends_s - arrivals).tolist() == [1, 1, 1, 1]


def test_a_machine_on_demand_is_billed_while_it_starts_works_and_idles():
    outcome = serve([Queue()], [0, 60, 1000], 10, (0, 1, 30, 100), span_s=2000)
    assert outcome.ends_s.tolist() == [40, 70, 1040]
    assert (outcome.boots, outcome.extra_s) == (2, 170 + 140)


def test_machines_beyond_the_base_start_only_for_a_queue():
    quiet, burst = (serve([Queue()], times, 50, (1, 2, 20, 0), span_s=500) for times in ([0, 100], [0, 0, 0]))
    assert (quiet.boots, quiet.extra_s, quiet.peak) == (0, 0, 1)
    assert (burst.ends_s.tolist(), burst.boots, burst.peak) == ([50, 70, 100], 1, 2)

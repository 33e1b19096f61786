"""Simulates a first-come queue in front of one machine or a fleet, to find what a long run would do."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

LONG_RUN = 20_000  # queries
MAX_LOAD = 0.95  # of the capacity: any closer, and a small error in that makes the queue grow without end
BISECTIONS = 9


@dataclass(frozen=True)
class Queue:
    """One machine's servers. Each takes the jobs that are waiting, up to a batch, and finishes them together."""

    servers: int = 1
    batch: int = 1
    marginal: float = 1.0  # what each further job adds to a batch's time, as a share of its time alone
    occupied: float = 1.0  # the share of that time for which the server can take no other job
    slowdown: tuple[float, ...] = ()  # of every job, while 1, 2, ... all of the servers are busy
    swap_s: float = 0  # to load this model on a server that holds another

    def capacity(self, mean_cost_s: float) -> float:
        """Return the jobs per second when every batch is full."""
        batch_s = mean_cost_s * (1 + self.marginal * (self.batch - 1)) * self.occupied
        return self.servers * self.batch / batch_s / max(self.slowdown, default=1)


class Scaling(NamedTuple):
    """How many machines serve the queue. One starts as soon as the others have no room for a job."""

    base: int = 1  # always on
    most: int = 1
    start_s: float = 0
    idle_s: float = 0  # a machine stops when it has not been needed for this long


class Outcome(NamedTuple):
    starts_s: np.ndarray  # of each job
    ends_s: np.ndarray
    levels: np.ndarray  # how many jobs its machine was working on: the more of those at its start and its end
    extra_s: float  # for which machines beyond the base were starting, working or idle
    boots: int
    peak: int  # the most machines that were needed at once


def simulate(
    queues: Sequence[Queue],
    arrivals_s: np.ndarray,
    costs_s: np.ndarray,
    kinds: np.ndarray,
    scaling: Scaling,
    span_s: float = 0,
    compiled: bool = True,
) -> Outcome:
    """Serve jobs that arrive in order. A cost is a job's time alone, and a kind is its model's place in `queues`.

    The first queue says how many servers a machine has. Machines are billed to the span's end, or the last job's.
    """
    first, count = queues[0], len(arrivals_s)
    models = np.array([(one.batch, one.marginal, one.swap_s) for one in queues], float)
    slowdown = np.array([1, *(first.slowdown or [1] * first.servers)], float)
    found = np.empty(count), np.empty(count), np.empty(count, np.int32)
    totals = (_compiled() if compiled else _events)(
        *(arrivals_s, costs_s, kinds, models, slowdown, float(first.occupied)),
        *(scaling.base, scaling.most, float(scaling.start_s), float(scaling.idle_s), float(span_s), *found),
    )
    return Outcome(*found, *totals)


@cache
def _compiled() -> Callable[..., Any]:
    import numba

    try:
        return numba.njit(_events, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # there is no folder in which it can keep the code
        return numba.njit(_events, nogil=True, error_model="numpy")


def _events(
    arrivals: np.ndarray,
    costs: np.ndarray,
    kinds: np.ndarray,
    models: np.ndarray,
    slowdown: np.ndarray,
    occupied: float,
    base: int,
    most: int,
    start_s: float,
    idle_s: float,
    span_s: float,
    starts: np.ndarray,
    ends: np.ndarray,
    levels: np.ndarray,
) -> tuple[float, int, int]:
    """Step from event to event, in the Python that numba compiles.

    Jobs are spread evenly over the machines, so all are slowed alike. One clock, `work`, counts what each has done.
    """
    total, servers, fresh = len(arrivals), len(slowdown) - 1, len(models)
    running = [(math.inf, 0, 0)]  # each batch's end by that clock, its first job and its size
    free = np.zeros(fresh + 1)  # the idle servers by the model that they hold. A fresh one can take any
    free[fresh] = base * servers
    ready, needed = np.zeros(most + 1), np.zeros(most + 1)  # when each machine is up, and was last needed
    now = work = extra_s = 0.0
    came = taken = busy = level = wanted = boots = peak = 0
    up = on = base  # those that are on include those that are starting
    while taken < total or busy or (on > base and now < span_s):
        finish = now + (running[0][0] - work) * slowdown[level]
        arrival = arrivals[came] if came < total else math.inf if taken < total or busy else span_s
        change = math.inf
        if up < on:
            change = ready[up + 1]
        elif on > max(base, wanted):
            change = max(needed[on], ready[on]) + idle_s
        step = max(min(finish, arrival, change) - now, 0.0)
        now = max(min(finish, arrival, change), now)
        work += step / slowdown[level]
        extra_s += step * (on - base)

        if finish <= now:
            _, first, size = heapq.heappop(running)
            for job in range(first, first + size):
                ends[job] = starts[job] + (now - starts[job]) / occupied
                levels[job] = max(levels[job], level)
            free[kinds[first]] += 1
            busy -= 1
        elif change <= now and up < on:
            up += 1
            free[fresh] += servers
        elif change <= now:
            up = on = on - 1
            for _ in range(servers):
                free[free.argmax()] -= 1
        while came < total and arrivals[came] <= now:
            came += 1

        level = (busy + up - 1) // max(up, 1) if servers > 1 else 1
        while taken < came and busy < up * servers:
            kind, size, cost = kinds[taken], 1, costs[taken]
            while size < models[kind, 0] and taken + size < came and kinds[taken + size] == kind:
                cost += costs[taken + size]
                size += 1
            held = kind if free[kind] else fresh if free[fresh] else free.argmax()
            swap_s = 0.0 if free[kind] or free[fresh] else models[kind, 2]
            free[held] -= 1
            busy += 1
            level = (busy + up - 1) // up if servers > 1 else 1
            took = swap_s + cost / size * (1 + models[kind, 1] * (size - 1)) * occupied
            heapq.heappush(running, (work + took, taken, size))
            for job in range(taken, taken + size):
                starts[job], levels[job] = now + swap_s, max(size, level)
            taken += size

        batches = busy + ((came - taken) / models[kinds[taken], 0] if taken < came else 0.0)
        before, wanted = wanted, min(most, math.ceil(batches / servers))
        for machine in range(wanted + 1, before + 1):
            needed[machine] = now
        while on < wanted:
            on += 1
            boots += 1
            ready[on] = now + start_s
        peak = max(peak, wanted)
    return extra_s, boots, peak


def latencies(queue: Queue, arrivals_s: Sequence[float], costs_s: Sequence[float]) -> np.ndarray:
    """Return each job's latency on one machine. This loads no compiler, which would add to a run's memory."""
    arrivals, kinds = np.array(arrivals_s, float), np.zeros(len(arrivals_s), np.int8)
    outcome = simulate([queue], arrivals, np.array(costs_s, float), kinds, Scaling(), compiled=False)
    return outcome.ends_s - arrivals


def highest_rate(queue: Queue, costs_s: Sequence[float], bound_s: float, share: float = 0.99) -> float:
    """Return the highest Poisson rate at which that share of a long run's jobs is within the bound, or 0."""
    random = np.random.RandomState(0)
    arrivals, costs = random.exponential(size=LONG_RUN).cumsum(), random.choice(costs_s, LONG_RUN).tolist()
    low, high = 0.0, MAX_LOAD * queue.capacity(fmean(costs_s))
    rate = high
    for _ in range(BISECTIONS):
        if np.quantile(latencies(queue, (arrivals / rate).tolist(), costs), share) > bound_s:
            high = rate
        elif (low := rate) == high:
            break
        rate = (low + high) / 2
    return low

"""Simulates a first-come queue in front of one machine or a fleet, to find what a long run would do."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

_compiling = threading.Lock()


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
    first, count, (base, most, start_s, idle_s) = queues[0], len(arrivals_s), scaling
    models = np.array([(one.batch, one.marginal, one.swap_s) for one in queues], float)
    slowdown = np.array([1, *(first.slowdown or [1] * first.servers)], float)
    found = np.empty(count), np.empty(count), np.empty(count, np.int32)
    places = min(count, most * first.servers) + 2
    state = np.full(places, math.inf), np.zeros(places, int), np.zeros(len(queues) + 1, int)
    with _compiling:
        events: Callable[..., Any] = _compiled() if compiled else _events
    extra_s, boots, peak = events(
        *(arrivals_s, costs_s, kinds, models, slowdown, float(first.occupied), float(span_s)),
        *(base, most, float(start_s), float(idle_s), *found, *state, *np.zeros((2, most + 1))),
    )
    return Outcome(*found, extra_s, boots, peak)


@cache
def _compiled() -> Callable[..., Any]:
    import numba.extending

    for helper in (_push, _pop):
        numba.extending.register_jitable(helper)
    compiler = partial(numba.njit, _events, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        return compiler(cache=True)
    except RuntimeError:  # there is no folder in which it can keep the code
        return compiler()


# These three are written for numba. With heapq, min, max and arrays of their own, they compile and run twice as slowly.


def _events(
    arrivals: np.ndarray,
    costs: np.ndarray,
    kinds: np.ndarray,
    models: np.ndarray,  # each kind's batch, marginal and swap_s
    slowdown: np.ndarray,
    occupied: float,
    span_s: float,
    base: int,
    most: int,
    start_s: float,
    idle_s: float,
    starts: np.ndarray,
    ends: np.ndarray,
    levels: np.ndarray,
    due: np.ndarray,  # a heap of the running batches' ends, in `work`
    heads: np.ndarray,  # beside it, each one's first job
    free: np.ndarray,  # the idle servers, by the model that they hold. The last are fresh, and can take any
    ready: np.ndarray,  # when each machine is up
    needed: np.ndarray,  # and when it was last needed
) -> tuple[float, int, int]:
    """Step from event to event, and return the last three fields of an Outcome.

    Jobs are spread evenly over the machines, so all are slowed alike, and one clock, `work`, times them all.
    """
    total, servers, fresh = len(arrivals), len(slowdown) - 1, len(models)
    free[fresh] = base * servers
    now = work = extra_s = 0.0
    came = taken = busy = boots = 0
    up = on = wanted = peak = base  # the machines that are on include those that are starting
    # The busy servers of the fullest machine, and when one next comes up or stops.
    level, change = (1, math.inf)
    while taken < total or busy or (on > base and now < span_s):
        finish = now + (due[1] - work) * slowdown[level]
        moment = arrivals[came] if came < total else math.inf if taken < total or busy else span_s
        moment = finish if finish < moment else moment
        moment = change if change < moment else moment
        work += (moment - now) * (1 / slowdown[level])
        extra_s += (moment - now) * (on - base)
        now = moment

        if finish <= now:
            job, kind = heads[1], kinds[heads[1]]
            last = job + (levels[job] if models[kind, 0] > 1 else 1)
            while job < last:
                ends[job] = starts[job] + (now - starts[job]) / occupied
                levels[job] = level if level > levels[job] else levels[job]
                job += 1
            free[kind] += 1
            busy = _pop(due, heads, busy)
        elif change <= now and up < on:
            up += 1
            free[fresh] += servers
        elif change <= now:
            up = on = on - 1
            held, left = fresh, servers
            while left:
                while not free[held]:
                    held -= 1
                free[held] -= 1
                left -= 1
        while came < total and arrivals[came] <= now:
            came += 1

        while True:  # free servers take the jobs that wait
            level = (busy - 1) // up + 1 if servers > 1 and busy else 1
            if taken == came or busy == up * servers:
                break
            kind, size, cost = kinds[taken], 1, costs[taken]
            while size < models[kind, 0] and taken + size < came and kinds[taken + size] == kind:
                cost += costs[taken + size]
                size += 1
            if size > 1:
                cost *= (1 + models[kind, 1] * (size - 1)) / size
            held, swap_s = kind if free[kind] else fresh, 0.0
            while not free[held]:
                held, swap_s = held - 1, models[kind, 2]
            free[held] -= 1
            busy = _push(due, heads, busy, work + swap_s + cost * occupied, taken)
            last, company = taken + size, size if models[kind, 0] > 1 else level + (busy > level * up)
            while taken < last:
                starts[taken], levels[taken] = now + swap_s, company
                taken += 1

        if most > base:  # want as many machines as the jobs in work and in the queue would fill
            demand = busy + ((came - taken) / models[kinds[taken], 0] if taken < came else 0.0)
            while wanted > base and demand <= (wanted - 1) * servers:
                needed[wanted] = now
                wanted -= 1
            while wanted < most and demand > wanted * servers:
                wanted += 1
                if wanted > on:
                    on, boots, ready[wanted] = wanted, boots + 1, now + start_s
                    peak = on if on > peak else peak
            change = ready[up + 1] if up < on else math.inf
            if up == on > wanted:
                change = (needed[on] if needed[on] > ready[on] else ready[on]) + idle_s
                change = change if change > now else now
    return extra_s, boots, peak


def _push(keys: np.ndarray, values: np.ndarray, count: int, key: float, value: int) -> int:
    """Add to a heap whose root is at place 1, and return its new count."""
    place = count + 1
    while place > 1 and keys[place >> 1] > key:
        keys[place], values[place] = keys[place >> 1], values[place >> 1]
        place >>= 1
    keys[place], values[place] = key, value
    return count + 1


def _pop(keys: np.ndarray, values: np.ndarray, count: int) -> int:
    """Remove the root, and return the new count. An empty place's key is infinite."""
    place = 1
    while 2 * place < count:
        child = 2 * place + (keys[2 * place + 1] < keys[2 * place])
        if keys[child] >= keys[count]:
            break
        keys[place], values[place] = keys[child], values[child]
        place = child
    keys[place], values[place] = keys[count], values[count]
    keys[count] = math.inf
    return count - 1


def latencies(queue: Queue, arrivals_s: Sequence[float], costs_s: Sequence[float]) -> np.ndarray:
    """Return each job's latency on one machine. This loads no compiler, which would add to a run's memory."""
    arrivals, kinds = np.array(arrivals_s, float), np.zeros(len(arrivals_s), np.int8)
    outcome = simulate([queue], arrivals, np.array(costs_s, float), kinds, Scaling(), compiled=False)
    return outcome.ends_s - arrivals

"""The fewest machines of one type that hold every limit, and the hours that they are billed when scaled on demand."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from pydantic import Field

from genbench.core import limits
from genbench.core.queueing import Scaling
from genbench.core.records import Record
from genbench.core.traffic import HOUR_S, MAX_REQUESTS
from genbench.studies.capacity.streams import DAY_H, DAY_S, Stream, Workload

MAX_MACHINES = 1_000_000
LOG_REQUESTS, MAX_REPEATS = 50_000, 200  # a shorter log is served again with other draws of the times
LONG_LOG = 300_000  # requests, beyond which fewer fleets are tried for charts and mixes
SMALL_FLEET = 12  # up to which the curve has every size
IDLE_S = (60, 300, 1800, 7200)  # the waits before a machine stops, of which the shortest that holds is taken
BASES, FEW_BASES = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 7 / 8), (0, 1 / 4, 1 / 2)  # of the fixed fleet, always on
HEADROOM = 2  # scaling may reach this multiple of the fixed fleet, to catch up after a cold start
FULL = 0.95  # a load at which a small error in the service times decides whether the queue grows for ever
ROUNDING = 1 + 1e-6  # of times that are differences of moments in a month

Figures = dict[str, dict[str, float]]  # by workload and limit


class Fleet(Record):
    """A number of machines that are always on, any that start on demand, and what they are predicted to do."""

    base: int
    most: int  # that run at once
    idle_s: float | None = None  # after which one that started on demand stops
    on_demand_hours_per_day: float = 0  # starting, working and idle
    starts_per_day: float = 0
    figures: Figures  # a figure that failed requests put out of reach is left out
    holds: bool


class Pool(Record):
    """Machines that serve one queue."""

    workloads: list[str]
    machines: int | None  # the smallest fixed fleet that holds every limit
    reason: str | None = None  # why there is none
    best: Figures = Field(default_factory=dict)  # with as many machines as are of any use
    curve: list[Fleet] = Field(default_factory=list)  # fixed fleets of several sizes, the smallest first
    # Those with machines on demand that hold every limit, the smallest base first.
    scaled: list[Fleet] = Field(default_factory=list)
    unscaled: str | None = None  # why none of those is without a base
    # Of a fully loaded machine, by workload.
    busy_hours_per_day: dict[str, float] = Field(default_factory=dict)

    @property
    def fixed(self) -> Fleet | None:
        return next((one for one in self.curve if one.base == self.machines), None)


@dataclass(frozen=True)
class Sizing:
    apart: list[Pool]  # one for each workload
    shared: Pool | None = None  # where there are several
    notes: dict[str, list[str]] = field(default_factory=dict)  # by workload: why its runs may mislead

    @property
    def arrangements(self) -> list[list[Pool]]:
        """The ways to place the workloads that hold every limit, with the smallest fixed fleet first."""
        ways = [self.apart, *([[self.shared]] if self.shared else [])]
        return sorted((way for way in ways if all(pool.machines for pool in way)), key=count)

    @property
    def machines(self) -> int | None:
        return next(map(count, self.arrangements), None)


def count(pools: Sequence[Pool]) -> int:
    return sum(pool.machines or 0 for pool in pools)


def size(
    workloads: Sequence[Workload],
    boot_s: float = 0,
    utilisation: float = 1,
    brief: bool = False,
    near: Mapping[tuple[str, ...], float] | None = None,
) -> Sizing:
    """Size the fleet for workloads that each have some traffic. `brief` finds the fixed fleet alone.

    `boot_s` is from asking for a machine until it can start a process. A pool in which a workload has no limit on
    time is kept under `utilisation`. `near` has the likely size of a pool by its workloads, which saves time.
    """
    apart = [_pool([one], boot_s, utilisation, brief, near or {}) for one in workloads]
    shared = _pool(workloads, boot_s, utilisation, brief, near or {}) if len(workloads) > 1 else None
    notes = {one.name: list(_doubts(one, pool)) for one, pool in zip(workloads, apart, strict=True)}
    return Sizing(apart, shared, notes)


def _doubts(workload: Workload, pool: Pool) -> Iterator[str]:
    yield from workload.service.doubts(list(workload.limits), workload.log.sizes if workload.log else {})
    if limits.ERROR_RATE in workload.limits:
        yield "The error rate is the one that the run measured. What a longer queue does to it is not predicted."
    if pool.machines:
        load = pool.busy_hours_per_day[workload.name] * (workload.rush or 1) / DAY_H / pool.machines
        if load > 1:
            yield "The log ends before its queue does. If such traffic went on, this fleet would never catch up."
        elif load > FULL:
            yield f"This fleet holds the limits at {load:.0%} of its capacity, so slightly more traffic would swamp it."


def _unpredictable(workloads: Sequence[Workload]) -> Iterator[str]:
    for one in workloads:
        for name in (name for name in one.limits if not one.service.predicts(name)):
            yield f"{one.name}'s {limits.subject(name)} cannot be predicted, as no run measured it."
        if len(workloads) > 1 and one.service.cold_start_s is None:
            yield f"Sharing is not predicted, as no run measured how long {one.name}'s server takes to load it."
    span_s = max((one.log.span_s for one in workloads if one.log), default=0)
    if len(workloads) > 1 and span_s * sum(one.per_s * (one.rush or 1) for one in workloads) > MAX_REQUESTS:
        yield f"Sharing is not predicted, as the longest log's period would have over {MAX_REQUESTS:,} requests."


def _streams(workloads: Sequence[Workload], steady: bool) -> list[Stream]:
    first = Stream(workloads, steady)
    repeats = min(MAX_REPEATS, math.ceil(LOG_REQUESTS / len(first.kinds)))
    return [first, *(Stream(workloads, steady, seed) for seed in range(1, repeats))]


def _predict(streams: Sequence[Stream], scaling: Scaling | None) -> Fleet:
    """Return the mean of what the fleet does with each stream."""
    found, peak = [], 0
    for stream in streams:
        outcome = stream.serve(scaling)
        found.append([outcome.extra_s / HOUR_S, outcome.boots, *stream.figures(outcome)])
        peak = max(peak, outcome.peak)
    hours, boots, *means = np.mean(found, axis=0).tolist()
    days, workloads, values = streams[0].span_s / DAY_S, streams[0].workloads, iter(means)
    figures = {
        one.name: {name: value for name in one.limits if math.isfinite(value := next(values))}
        for one in workloads
    }
    return Fleet(
        base=scaling.base if scaling else 0,
        most=peak,
        idle_s=scaling.idle_s if scaling and scaling.most > scaling.base else None,
        on_demand_hours_per_day=hours / days,
        starts_per_day=boots / days,
        figures=figures,
        holds=not any(_missed(workloads, figures)),
    )


def _missed(workloads: Sequence[Workload], figures: Figures) -> Iterator[str]:
    for workload in workloads:
        for name, bound in workload.limits.items():
            figure, subject = figures[workload.name].get(name), f"{workload.name}'s {limits.subject(name)}"
            if figure is None:
                yield f"{subject} falls among the {workload.service.error_rate:.1%} of requests that failed"
            elif figure > bound * ROUNDING and name == limits.ERROR_RATE:
                yield f"{subject} is {100 * figure:.3g}%, over its limit of {100 * bound:g}%"
            elif figure > bound * ROUNDING:
                yield f"{subject} is {figure:.4g} s with no queue at all, over its limit of {bound:g} s"


def _pool(
    workloads: Sequence[Workload],
    boot_s: float,
    utilisation: float,
    brief: bool,
    near: Mapping[tuple[str, ...], float],
) -> Pool:
    pool = Pool(workloads=[one.name for one in workloads], machines=None)
    if reason := next(_unpredictable(workloads), None):
        return pool.replace(reason=reason)
    streams = _streams(workloads, steady=True)
    costs_s = np.mean([[draw.costs_s.mean() for draw in one.draws] for one in streams], axis=0).tolist()
    loads = [
        one.per_s / one.service.queue.capacity(cost) for one, cost in zip(workloads, costs_s, strict=True)
    ]
    hours = {one.name: DAY_H * load for one, load in zip(workloads, loads, strict=True)}
    pool = pool.replace(best=_predict(streams, None).figures, busy_hours_per_day=hours)
    if missed := "; ".join(_missed(workloads, pool.best)):
        return pool.replace(reason=f"No number of machines is enough: {missed}.")

    least = math.floor(sum(load * one.rush for one, load in zip(workloads, loads, strict=True))) + 1
    if not all(limits.on_times(one.limits) for one in workloads):
        least = max(least, math.ceil(round(sum(loads) / utilisation, 9)))
    tried: dict[int, Fleet] = {}

    @cache
    def holds(machines: int) -> bool:
        tried[machines] = _predict(streams, Scaling(machines, machines))
        return tried[machines].holds

    bounds = [bound for one in workloads for bound in limits.on_times(one.limits).values()]
    likely = near.get(tuple(pool.workloads))
    guess = round(likely or streams[0].busy_machines(2 * max(*costs_s, min(bounds, default=DAY_S))))
    if not (fewest := _first(holds, least, guess, stride=max(1, guess // (256 if likely else 8)))):
        return pool.replace(reason=f"No fleet of up to {MAX_MACHINES:,} machines holds the limits.")
    is_long = len(streams[0].kinds) > LONG_LOG
    if not brief:
        others = {fewest + 1}
        if not is_long:
            others |= {fewest + 2, *(round(fewest * share) for share in (0.7, 0.85, 1.2, 1.5))}
            others |= set(range(1, fewest) if fewest <= SMALL_FLEET else [fewest - 2])
        # Batches and swaps can make a smaller fleet hold where a larger one does not.
        fewest = min(
            [fewest, *(machines for machines in sorted(others) if machines >= least and holds(machines))]
        )
    pool = pool.replace(machines=fewest, curve=[tried[machines] for machines in sorted(tried)])
    if brief:
        return pool
    if any(one.service.cold_start_s is None for one in workloads):
        return pool.replace(
            unscaled="Scaling on demand is not predicted, as no run measured the server's cold start."
        )
    start_s = boot_s + max(one.service.cold_start_s or 0 for one in workloads)
    streams = streams if all(one.log for one in workloads) else _streams(workloads, steady=False)
    scaled = _scaled(streams, fewest, start_s, is_long)
    reason = f"Starting from no machines misses the limits, as each takes {start_s:.3g} s to start."
    return pool.replace(scaled=scaled, unscaled=None if scaled and not scaled[0].base else reason)


def _first(holds: Callable[[int], bool], least: int, guess: int, stride: int) -> int | None:
    """Return the first number from `least` that holds, by ever longer strides from a guess and then bisection."""
    low, high = least - 1, MAX_MACHINES + 1  # one that does not hold, and one that does
    probe = guess
    while high - low > 1:
        probe = min(max(probe, low + 1), high - 1)
        low, high = (low, probe) if holds(probe) else (probe, high)
        probe = low + stride if high > MAX_MACHINES else max(high - stride, (low + high) // 2)
        stride *= 2
    return high if high <= MAX_MACHINES else None


def _scaled(streams: Sequence[Stream], fixed: int, start_s: float, is_long: bool) -> list[Fleet]:
    """Return, for each of several bases that can hold the limits, the scaling that is billed the fewest hours."""
    bases = {int(share * fixed) for share in (FEW_BASES if is_long else BASES)}
    bases |= set() if is_long else {1, fixed - 1} - {fixed}
    found: dict[int, list[Fleet]] = {}
    for most in {HEADROOM * fixed} if is_long else {fixed, HEADROOM * fixed}:
        idles = list(IDLE_S)
        for base in sorted(bases, reverse=True):  # a smaller base needs at least as long an idle time
            while idles and not (fleet := _predict(streams, Scaling(base, most, start_s, idles[0]))).holds:
                del idles[0]
            if idles:
                found.setdefault(base, []).append(fleet)
    return [
        min(found[base], key=lambda one: (one.on_demand_hours_per_day, one.most)) for base in sorted(found)
    ]

"""The fewest machines of one type that hold every limit, and the hours that they are billed when scaled on demand."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from pydantic import Field

from genbench.core import limits, queueing, stats
from genbench.core.limits import Limits
from genbench.core.queueing import Queue, Scaling
from genbench.core.records import Record
from genbench.core.traffic import RequestLog
from genbench.studies.capacity.service import FOLLOWS, Draw, Service

HOUR_S, DAY_H = 3600, 24
DAY_S = DAY_H * HOUR_S
MAX_MACHINES = 100_000
RANDOM_REQUESTS = 200_000  # that are simulated where there is no log
MAX_RANDOM_REQUESTS = 1_000_000  # a day that has more is shortened
LOG_REQUESTS, MAX_REPEATS = 50_000, 200  # a shorter log is served again with other draws of the times
CURVE = (-2, -1, 1, 2)  # the fleets around the answer that are simulated for charts
SMALL_FLEET = 12  # up to which every size is
IDLE_S = (60, 300, 1800, 7200)  # the waits before a machine stops, of which the shortest that holds is taken
BASES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the fixed fleet, that a mix may keep always on
HEADROOM = 2  # scaling may reach this multiple of the fixed fleet, to catch up after a cold start

Figures = dict[str, dict[str, float]]  # by workload and limit


@dataclass(frozen=True)
class Workload:
    """What one workload asks of a type of machine. It has a log, or else a volume that arrives at random."""

    name: str
    service: Service
    limits: Limits
    log: RequestLog | None = None  # its own requests
    daily_volume: float = 0  # in its task's volume_unit
    peak: float = 1  # the busiest hour's volume over the mean hour's

    @property
    def per_s(self) -> float:
        """The mean rate of its requests."""
        if self.log is not None:
            return len(self.log) / self.log.span_s
        return self.daily_volume / self.service.volume_per_request / DAY_S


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
    scaled: list[Fleet] = Field(
        default_factory=list
    )  # those with machines on demand that hold every limit, the smallest base first
    unscaled: str | None = None  # why none of those is without a base
    busy_hours_per_day: dict[str, float] = Field(
        default_factory=dict
    )  # of a fully loaded machine, by workload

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
    workloads: Sequence[Workload], boot_s: float = 0, utilisation: float = 1, brief: bool = False
) -> Sizing:
    """Size the fleet for workloads that each have some traffic. `brief` finds the fixed fleet alone.

    `boot_s` is from asking for a machine until it can start a process. A pool in which a workload has no limit on
    time is kept under `utilisation`.
    """
    groups = [[one] for one in workloads] + [list(workloads)] * (len(workloads) > 1)
    pools = [_pool(group, boot_s, utilisation, brief) for group in groups]
    notes = {one.name: list(_doubts(one, pool)) for one, pool in zip(workloads, pools, strict=False)}
    return Sizing(pools[: len(workloads)], pools[-1] if len(workloads) > 1 else None, notes)


def _doubts(workload: Workload, pool: Pool) -> Iterator[str]:
    service = workload.service
    yield from service.doubts(list(workload.limits), {} if workload.log is None else workload.log.sizes)
    if pool.machines and pool.busy_hours_per_day[workload.name] > DAY_H * pool.machines:
        yield "The log ends before its queue does. If such traffic went on, this fleet would fall ever further behind."
    if limits.ERROR_RATE in workload.limits:
        yield "The error rate is the one that the run measured. What a longer queue does to it is not predicted."


class _Part(NamedTuple):
    """One workload's share of a stream of requests."""

    rows: np.ndarray | slice
    measures: dict[str, np.ndarray]
    rush: np.ndarray | None  # of its requests, those in the busiest hour, where the limits must hold too


class _Stream:
    """The requests that reach one queue, each with its drawn times."""

    def __init__(self, workloads: Sequence[Workload], steady: bool, seed: int = 0) -> None:
        self.workloads, self.queues = workloads, _queues([one.service for one in workloads])
        random = np.random.default_rng(seed)
        self.span_s, times, rushes = _arrivals(workloads, steady, random)
        draws = [_draw(one, len(own), random) for one, own in zip(workloads, times, strict=True)]
        self.mean_costs_s = [float(draw.costs_s.mean()) for draw in draws]
        self.arrivals_s, self.costs_s = times[0], draws[0].costs_s
        self.kinds = np.repeat(np.arange(len(times), dtype=np.int32), [len(own) for own in times])
        rows: list[np.ndarray | slice] = [slice(None)]
        if len(workloads) > 1:
            order = np.argsort(merged := np.concatenate(times), kind="stable")
            self.arrivals_s, self.kinds = merged[order], self.kinds[order]
            self.costs_s = np.concatenate([draw.costs_s for draw in draws])[order]
            rows = [np.flatnonzero(self.kinds == kind) for kind in range(len(workloads))]
        self.parts = [
            _Part(*each) for each in zip(rows, (one.measures for one in draws), rushes, strict=True)
        ]

    def serve(self, scaling: Scaling) -> tuple[queueing.Outcome, list[dict[str, np.ndarray]]]:
        """Return the outcome, and each workload's times by measure."""
        jobs = self.arrivals_s, self.costs_s, self.kinds
        outcome, found = queueing.simulate(self.queues, *jobs, scaling, self.span_s), []
        for workload, (rows, measures, _) in zip(self.workloads, self.parts, strict=True):
            times = {"latency": outcome.ends_s[rows] - self.arrivals_s[rows]}
            for name, by_level in measures.items():
                level = np.searchsorted(workload.service.measured_levels[:-1], outcome.levels[rows])
                times[name] = np.take_along_axis(by_level, level[None], 0)[0]
                if name in FOLLOWS:
                    times[name] = times[name] + (outcome.starts_s[rows] - self.arrivals_s[rows])
            found.append(times)
        return outcome, found


def _draw(workload: Workload, requests: int, random: np.random.Generator) -> Draw:
    measures = dict.fromkeys(limits.split(name)[0] for name in limits.on_times(workload.limits))
    measures.pop("latency", None)
    sizes = {} if workload.log is None else workload.log.sizes
    sizes = {name: np.resize(values, requests) for name, values in sizes.items()}
    return workload.service.draw(sizes, requests, list(measures), random)


def _queues(services: Sequence[Service]) -> list[Queue]:
    """Return how a machine serves each. Where models share it, a worker changes models only between batches."""
    if len(services) == 1:
        return [services[0].queue]
    workers, queues = math.gcd(*(one.workers for one in services)), []
    for queue in (one.queue for one in services):
        batch = max(1, queue.servers * queue.batch // workers)
        full = workers * batch / queue.capacity(1)  # a full batch's time, over that of one request alone
        marginal = (full - 1) / (batch - 1) if batch > 1 else 0
        queues.append(Queue(workers, batch, marginal, swap_s=queue.swap_s))
    # Workers that slow each other, with no batch to carry that, do so for every model.
    slowest = max(
        workers / one.queue.capacity(1) if queue.batch == 1 else 1
        for one, queue in zip(services, queues, strict=True)
    )
    return [replace(queue, slowdown=tuple(np.linspace(1, slowest, workers).tolist())) for queue in queues]


def _arrivals(
    workloads: Sequence[Workload], steady: bool, random: np.random.Generator
) -> tuple[float, list[np.ndarray], list[np.ndarray | None]]:
    """Return the span, each workload's arrivals, and which of those that are random fall in the busiest hour.

    With `steady`, the busiest hour never ends. Otherwise it comes once a day, at one time for every workload.
    """
    hours = max(DAY_H, math.ceil(max(one.peak for one in workloads)))
    per_s = sum(one.per_s * (one.peak if steady else 1) for one in workloads)
    hour_s = min(HOUR_S, MAX_RANDOM_REQUESTS / per_s / hours)
    span_s = RANDOM_REQUESTS / per_s
    if logs := [one.log.span_s for one in workloads if one.log is not None]:
        span_s, hour_s = max(logs), HOUR_S
    elif not steady:
        span_s = math.ceil(span_s / hours / hour_s) * hours * hour_s
    times, rushes = [], list[np.ndarray | None]()
    for one in workloads:
        if (log := one.log) is not None:  # a log that is shorter than another repeats
            shifts = np.arange(math.ceil(span_s / log.span_s))[:, None] * log.span_s
            own = (log.times_s + shifts).ravel()
            times.append(own[: max(len(log), np.searchsorted(own, span_s))])
            rushes.append(None)
            continue
        endless = steady or span_s < hours * hour_s
        requests = max(1, round(one.per_s * span_s * (one.peak if endless else 1)))
        own = np.sort(random.random(requests)) * span_s
        days, hour = np.divmod(own / hour_s, hours)
        is_even = endless or one.peak <= 1
        if not is_even:  # the first `peak` hours of an even day are pressed into one, and the rest spread out
            own = np.minimum(
                (days * hours + np.interp(hour, [0, one.peak, hours], [0, 1, hours])) * hour_s, span_s
            )
        times.append(own)
        rushes.append(None if is_even else hour < one.peak)
    return span_s, times, rushes


def _predict(streams: Sequence[_Stream], scaling: Scaling) -> Fleet:
    served = [stream.serve(scaling) for stream in streams]
    figures: Figures = {}
    for place, workload in enumerate(workloads := streams[0].workloads):
        own = figures[workload.name] = {}
        failing = workload.service.error_rate
        for name in workload.limits:
            measure, statistic = limits.split(name)
            if name == limits.ERROR_RATE:
                own[name] = failing
                continue
            if statistic.startswith("p"):  # a request that fails is a miss
                if (percent := float(statistic[1:]) / (1 - failing)) >= 100:
                    continue
                statistic = f"p{percent}"
            values = [times[place][measure] for _, times in served]
            rushes = [stream.parts[place].rush for stream in streams]
            rush = [
                one[rows] for one, rows in zip(values, rushes, strict=True) if rows is not None and rows.any()
            ]
            own[name] = max(
                stats.statistic(np.concatenate(each), statistic) for each in (values, rush) if each
            )
    days = sum(max(one.span_s, 0) for one in streams) / DAY_S
    return Fleet(
        base=scaling.base,
        most=max(scaling.base, *(outcome.peak for outcome, _ in served)),
        idle_s=scaling.idle_s or None,
        on_demand_hours_per_day=sum(outcome.extra_s for outcome, _ in served) / HOUR_S / days,
        starts_per_day=sum(outcome.boots for outcome, _ in served) / days,
        figures=figures,
        holds=not any(_missed(workloads, figures)),
    )


def _missed(workloads: Sequence[Workload], figures: Figures) -> Iterator[str]:
    for workload in workloads:
        for name, bound in workload.limits.items():
            figure, subject = figures[workload.name].get(name), f"{workload.name}'s {limits.subject(name)}"
            if figure is None:
                yield f"{subject} cannot be held, as {workload.service.error_rate:.1%} of the requests failed"
            elif figure > bound and name == limits.ERROR_RATE:
                yield f"{subject} is {100 * figure:.3g}%, over its limit of {100 * bound:g}%"
            elif figure > bound:
                yield f"{subject} is {figure:.4g} s with no queue at all, over its limit of {bound:g} s"


def _streams(workloads: Sequence[Workload], steady: bool) -> list[_Stream]:
    first = _Stream(workloads, steady)
    repeats = min(MAX_REPEATS, math.ceil(LOG_REQUESTS / len(first.kinds)))
    return [first, *(_Stream(workloads, steady, seed) for seed in range(1, repeats))]


def _pool(workloads: Sequence[Workload], boot_s: float, utilisation: float, brief: bool) -> Pool:
    pool = Pool(workloads=[one.name for one in workloads], machines=None)
    for one in workloads:
        for name in (name for name in one.limits if not one.service.predicts(name)):
            reason = f"{one.name}'s {limits.subject(name)} cannot be predicted, as no run measured it."
            return pool.replace(reason=reason)
    streams = _streams(workloads, steady=True)
    costs = zip(workloads, np.mean([one.mean_costs_s for one in streams], 0), strict=True)
    loads = {one.name: one.per_s / one.service.queue.capacity(float(cost_s)) for one, cost_s in costs}
    endless = _predict(streams, Scaling(MAX_MACHINES, MAX_MACHINES))
    pool = pool.replace(
        best=endless.figures, busy_hours_per_day={name: DAY_H * load for name, load in loads.items()}
    )
    if not endless.holds:
        return pool.replace(
            reason=f"No number of machines is enough: {'; '.join(_missed(workloads, pool.best))}."
        )

    # Random arrivals go on for ever, so a fleet that cannot keep up with them holds nothing.
    least = math.floor(sum(loads[one.name] * one.peak for one in workloads if one.log is None)) + 1
    if not all(limits.on_times(one.limits) for one in workloads):
        least = max(least, math.ceil(sum(loads.values()) / utilisation))
    tried: dict[int, Fleet] = {}

    def holds(machines: int) -> bool:
        if machines not in tried:
            tried[machines] = _predict(streams, Scaling(machines, machines))
        return tried[machines].holds

    low, high = least - 1, min(max(least, math.ceil(sum(loads.values()))), MAX_MACHINES)
    while not holds(high):
        low, high = high, min(2 * high, MAX_MACHINES)
    while high - low > 1:
        low, high = (low, middle) if holds(middle := (low + high) // 2) else (middle, high)
    if not brief:
        for machines in (*(high + step for step in CURVE), *range(1, high * (high <= SMALL_FLEET))):
            if machines >= least:
                holds(machines)
    fewest = min(machines for machines, one in tried.items() if one.holds)
    pool = pool.replace(machines=fewest, curve=[tried[machines] for machines in sorted(tried)])
    if brief:
        return pool
    if any(one.log is None for one in workloads):
        streams = _streams(workloads, steady=False)
    return _scaled(pool, streams, boot_s)


def _scaled(pool: Pool, streams: Sequence[_Stream], boot_s: float) -> Pool:
    """Add the fleets with machines on demand that hold the limits, each with the shortest idle time that does."""
    colds = [one.service.cold_start_s for one in streams[0].workloads]
    if None in colds:
        return pool.replace(
            unscaled="Scaling on demand is not predicted, as no run measured the server's cold start."
        )
    fixed, start_s = pool.machines or 1, boot_s + max(cold or 0 for cold in colds)
    bases = {fixed - 1, 1, 0, *(round(share * fixed) for share in BASES)} - {fixed}
    found, idles = list[Fleet](), list(IDLE_S)
    for base in sorted(bases, reverse=True):  # a smaller base needs at least as long an idle time
        while (
            idles
            and not (fleet := _predict(streams, Scaling(base, HEADROOM * fixed, start_s, idles[0]))).holds
        ):
            del idles[0]
        if not idles:
            reason = f"Starting from no machines misses the limits, as one takes {start_s:.3g} s to start."
            return pool.replace(scaled=found, unscaled=reason)
        found.insert(0, fleet)
    return pool.replace(scaled=found)

"""The requests that reach one queue, from logs or at random, and the figures that a fleet would give them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from genbench.core import limits, queueing, stats
from genbench.core.limits import Limits
from genbench.core.queueing import Outcome, Queue, Scaling
from genbench.core.traffic import HOUR_S, RequestLog
from genbench.studies.capacity.service import FOLLOWS, Service

DAY_H = 24
DAY_S = DAY_H * HOUR_S
RANDOM_REQUESTS = 200_000  # that are simulated where there is no log
MAX_RANDOM_REQUESTS = 1_000_000  # a day that has more is shortened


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

    @property
    def rush(self) -> float:
        """The multiple of that rate which a fleet must keep up with for ever. A log has an end."""
        return self.peak if self.log is None else 0


class _Arrivals(NamedTuple):
    times_s: np.ndarray
    rush: np.ndarray | None = None  # which are in the busiest hour, where the limits must hold on their own


class Stream:
    """One period's requests, each with times drawn from those that were measured.

    With `steady`, a busiest hour never ends. Otherwise it comes once a day, at one time for every workload.
    """

    def __init__(self, workloads: Sequence[Workload], steady: bool, seed: int = 0) -> None:
        self.workloads, self.queues = workloads, _queues([one.service for one in workloads])
        random = np.random.default_rng(seed)
        self.span_s, self.own = _arrivals(workloads, steady, random)
        self.draws = []
        for one, (times_s, _) in zip(workloads, self.own, strict=True):
            sizes = one.log.sizes if one.log else {}
            if one.log and len(times_s) > len(one.log):
                sizes = {name: np.resize(values, len(times_s)) for name, values in sizes.items()}
            measures = {limits.split(name)[0] for name in limits.on_times(one.limits)} - {"latency"}
            self.draws.append(one.service.draw(sizes, len(times_s), measures, random))
        self.arrivals_s, self.costs_s = self.own[0].times_s, self.draws[0].costs_s
        self.kinds = np.repeat(
            np.arange(len(workloads), dtype=np.int32), [len(one.times_s) for one in self.own]
        )
        self.rows: list[np.ndarray | slice] = [slice(None)]
        if len(workloads) > 1:
            order = np.argsort(merged := np.concatenate([one.times_s for one in self.own]), kind="stable")
            self.arrivals_s, self.kinds = merged[order], self.kinds[order]
            self.costs_s = np.concatenate([draw.costs_s for draw in self.draws])[order]
            self.rows = [np.flatnonzero(self.kinds == kind) for kind in range(len(workloads))]

    def serve(self, scaling: Scaling | None) -> Outcome:
        """Return what the machines do with the requests. With None, each request has one to itself."""
        if scaling is None:
            return Outcome(self.arrivals_s, self.arrivals_s + self.costs_s, np.ones_like(self.kinds), 0, 0, 0)
        return queueing.simulate(self.queues, self.arrivals_s, self.costs_s, self.kinds, scaling, self.span_s)

    def figures(self, outcome: Outcome) -> list[float]:
        """Return the figure of each workload's each limit. It is infinite where it falls on a failed request."""
        found = []
        for workload, rows, draw, (arrivals_s, rush) in zip(
            self.workloads, self.rows, self.draws, self.own, strict=True
        ):
            for name, bound in workload.limits.items():
                measure, statistic = limits.split(name)
                if name == limits.ERROR_RATE:
                    found.append(workload.service.error_rate)
                    continue
                if measure == "latency":
                    times = outcome.ends_s[rows] - arrivals_s
                else:
                    times = draw.measure(measure, outcome.levels[rows])
                    times += outcome.starts_s[rows] - arrivals_s if measure in FOLLOWS else 0
                parts = [times] if rush is None or not rush.any() else [times, times[rush]]
                found.append(
                    max(_figure(one, statistic, bound, workload.service.error_rate) for one in parts)
                )
        return found

    def busy_machines(self, window_s: float) -> float:
        """Return the machines that the work of a busy stretch of that length would fill."""
        shares = np.array([1 / queue.capacity(1) for queue in self.queues])[self.kinds]
        windows = (self.arrivals_s / (window_s := max(window_s, self.span_s / len(shares)))).astype(int)
        return stats.statistic(np.bincount(windows, self.costs_s * shares)[windows], "p90") / window_s


def _figure(times: np.ndarray, statistic: str, bound_s: float, failing: float) -> float:
    """Count the share that fails as misses, as a run's own check does."""
    if not failing:
        return stats.statistic(times, statistic)
    if statistic == "mean":
        return float((1 - failing) * times.mean() + failing * max(bound_s, times.max()))
    percent = (100 if statistic == "max" else float(statistic[1:])) / (1 - failing)
    return stats.statistic(times, f"p{percent}") if percent < 100 else math.inf


def _queues(services: Sequence[Service]) -> list[Queue]:
    """Return how a machine serves each. Where models share it, a worker changes models only between batches."""
    if len(services) == 1:
        return [services[0].queue]
    workers, slowest, queues = math.gcd(*(one.workers for one in services)), 1.0, []
    for queue in (one.queue for one in services):
        batch = queue.servers * queue.batch // workers
        full = workers * batch / queue.capacity(1)  # a full batch's time, over that of one request alone
        queues.append(Queue(workers, batch, (full - 1) / max(batch - 1, 1), swap_s=queue.swap_s))
        # Workers that slow each other do so for every model.
        slowest = max(slowest, full if batch == 1 else 1)
    return [replace(queue, slowdown=tuple(np.linspace(1, slowest, workers).tolist())) for queue in queues]


def _arrivals(
    workloads: Sequence[Workload], steady: bool, random: np.random.Generator
) -> tuple[float, list[_Arrivals]]:
    """Return the period, and each workload's arrivals in it."""
    hours, hour_s = max(DAY_H, math.ceil(max(one.rush for one in workloads))), float(HOUR_S)
    logs = [one.log for one in workloads if one.log]
    first = min((_clock_s(log) for log in logs if log.start), default=0)
    # Logs of different days are laid over each other by the time of day.
    offsets = {log: (_clock_s(log) - first) % DAY_S if log.start else 0 for log in logs}
    if logs:
        span_s = max(offsets[log] + log.span_s for log in logs)
    elif steady:
        span_s = RANDOM_REQUESTS / sum(one.per_s * one.peak for one in workloads)
    else:
        per_s = sum(one.per_s for one in workloads)
        hour_s = min(HOUR_S, MAX_RANDOM_REQUESTS / per_s / hours)
        span_s = math.ceil(RANDOM_REQUESTS / per_s / hours / hour_s) * hours * hour_s
    steady = steady or span_s < hours * hour_s
    found = []
    for one in workloads:
        if one.log and len(workloads) == 1:
            found.append(_Arrivals(one.log.times_s))
        elif log := one.log:  # one that is shorter than another repeats
            times = (log.times_s + np.arange(offsets[log], span_s, log.span_s)[:, None]).ravel()
            found.append(_Arrivals(times[: max(len(log), int(np.searchsorted(times, span_s)))]))
        else:
            count = max(1, round(one.per_s * span_s * (one.peak if steady else 1)))
            times = np.sort(random.random(count)) * span_s
            found.append(
                _Arrivals(times) if steady or one.peak <= 1 else _peaked(times, one.peak, hours, hour_s)
            )
    return span_s, found


def _clock_s(log: RequestLog) -> float:
    assert log.start
    return log.start.toordinal() * DAY_S + (log.start - log.start.replace(hour=0, minute=0, second=0)).seconds


def _peaked(even_s: np.ndarray, peak: float, hours: int, hour_s: float) -> _Arrivals:
    """Press the first `peak` hours of each even day into one, and spread the rest over the others."""
    days, hour = np.divmod(even_s / hour_s, hours)
    return _Arrivals((days * hours + np.interp(hour, [0, peak, hours], [0, 1, hours])) * hour_s, hour < peak)

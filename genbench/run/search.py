"""Finds the highest rate at which a long Server run holds its limits.

A short trial starts with an empty queue, and passes at rates that a long one misses. So the samples are timed alone,
a model of the queue is fitted to one real trial, and the long run is simulated. What no queue explains, such as
errors or a TPOT that grows with the load, is then held by further real trials.
"""

import logging
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from genbench.core import progress, queueing, stats
from genbench.core.history import Finished
from genbench.core.limits import ERROR_RATE, Limits, on_times, split
from genbench.core.queueing import Queue
from genbench.core.records import Run, Sample
from genbench.gate import failures, limits
from genbench.run.driver import Driver
from genbench.run.exchange import Completed, Sink
from genbench.tasks.base import Task

log = logging.getLogger(__name__)

ALONE_S = 30  # for timing samples one by one, once a few have been
MIN_ALONE, MAX_ALONE = 4, 100
TRIAL_LOAD = 0.8  # of the capacity, at which queries often wait for each other
TRIAL_QUERIES, MIN_TRIAL_QUERIES = 60, 24
TRIAL_S = 120  # a slower system's trial has no more queries than its timed pass
TRIALS = 4  # each at half the rate of the last, while the system refuses queries
REAL_BISECTIONS = 4
CHANCE = 0.05
SCALES = np.geomspace(0.7, 1.5, 77)  # of the samples' times under load, against their times alone
MAX_MISFIT = 0.25  # the model's mean error in the trial's latencies, as a share of their mean
MARGIN = 0.97  # for the error in the samples' times
MIN_LOAD = 1 / 32  # at a lower rate, the timed pass would be almost all waiting
MAX_LOAD = 0.95  # of the capacity: any closer, and a small error in that makes the queue grow without end
LONG_RUN, BISECTIONS = 20_000, 9  # of the simulation
OFFICIAL = {"p99": "p99.8"}  # LoadGen wants evidence for the 99th percentile, so fewer than 1% may be late
WAITED = ("latency", "ttft", "first_audio")  # the measures that hold a request's whole wait in the queue


@dataclass(frozen=True)
class Found:
    rate: float
    sustained: bool = False  # whether a long run was shown to hold it


@dataclass
class _Trial(Sink):
    """Keeps the times of a trial's requests, and none of their outputs."""

    task: Task
    advance: progress.Advance
    originals: Mapping[int, Sample]  # by the index of each one's spare
    lines: list[Finished] = field(default_factory=list)

    def put(self, completed: Completed) -> None:
        sample, output = self.originals[completed.sample.index], completed.output
        line = Finished(index=sample.index, issued_s=completed.issued_s, latency_s=completed.latency_s)
        if output.problem:
            line = line.replace(problem=output.problem, failed=True)
        elif self.task.measures:
            chunks = output.in_tokens(completed.chunks)
            line = line.replace(
                times_s=self.task.times(output.data, output.tokens, chunks, completed.latency_s)
            )
        self.lines.append(line)
        self.advance(1)


def search(run: Run, samples: Sequence[Sample], driver: Driver, logs: Path) -> Found:
    """Return the rate to offer a system that has been warmed up. It is sent none of the true inputs."""
    numbers = count(1)

    def trial(rate: float) -> list[Finished]:
        size = TRIAL_QUERIES if TRIAL_QUERIES / rate <= TRIAL_S else min(TRIAL_QUERIES, len(samples))
        spares = {driver.spare(one).index: one for one in islice(cycle(samples), size)}
        shutil.rmtree(place := logs.with_name(f"{logs.name}-{next(numbers)}"), ignore_errors=True)
        with progress.task(f"Trying {rate:.3g} queries/s", size) as advance:
            pool = [one.replace(index=index) for index, one in spares.items()]
            sink = _Trial(driver.family.output_task, advance, spares)
            driver.test(pool, run.traffic.replace(rules="genbench"), place, sink, rate=rate, varied=True)
        return sorted(_without_bad_luck(run, sink.lines), key=lambda line: line.issued_s or 0)

    def held(rate: float) -> bool:
        return not limits.missed_by(run, trial(rate))

    costs = _costs_alone(driver, samples)
    queues = _queues(driver, samples, costs)
    ceiling = capacity = queues[0].capacity(fmean(costs.values()))
    rate = TRIAL_LOAD * capacity
    for _ in range(TRIALS):
        if ERROR_RATE not in limits.missed_by(run, lines := trial(rate)):
            break
        ceiling = rate = rate / 2
    made, bounds = [line for line in lines if not line.failed] or lines, on_times(run.traffic.limits)
    seen = [(line.issued_s or 0, costs[line.index], line.latency_s or 0) for line in made]
    found = long_run(
        queues, list(costs.values()), seen, _waited(run, lines), _after_first_output(made, costs)
    )
    found = Found(ceiling) if ceiling < min(capacity, found.rate) else found
    if any(split(name)[0] != "latency" for name in bounds) and not held(found.rate):
        found = Found(_bisect(held, found.rate, REAL_BISECTIONS) or found.rate)
    log.info("Timing it at %.3g queries/s. Its capacity is about %.3g.", found.rate, capacity)
    return found


def _without_bad_luck(run: Run, lines: Sequence[Finished]) -> Sequence[Finished]:
    """Drop the failures beyond the error rate if chance explains them: in a short trial, even one is over 1%."""
    from scipy.special import bdtrc

    failed = [line for line in lines if line.failed]
    if failed and bdtrc(len(failed) - 1, len(lines), run.traffic.limits.get(ERROR_RATE, 0)) < CHANCE:
        return lines
    made = [line for line in lines if not line.failed]
    return made + failed[: failures.allowed(run, len(made))] if made else lines


def _waited(run: Run, lines: Sequence[Finished]) -> Limits:
    """Return the limits that the simulation holds. Failed requests use up a part of what a percentile lets miss."""
    succeeded, found = fmean(not line.failed for line in lines) or 1, dict[str, float]()
    for name, bound_s in on_times(run.traffic.limits).items():
        measure, statistic = split(name)
        statistic = OFFICIAL.get(statistic, statistic) if run.traffic.rules == "mlperf" else statistic
        if statistic.startswith("p"):
            statistic = f"p{share}" if (share := float(statistic[1:]) / succeeded) < 100 else "max"
        if measure in WAITED:
            found[f"{measure}.{statistic}"] = min(bound_s, found.get(f"{measure}.{statistic}", bound_s))
    return found


def _after_first_output(lines: Sequence[Finished], costs: Mapping[int, float]) -> dict[str, float]:
    """Return the share of a request's time alone that comes after its first output, by measure."""
    after = {
        name: [
            ((one.latency_s or 0) - one.times_s[name]) / costs[one.index]
            for one in lines
            if name in one.times_s
        ]
        for name in WAITED
    }
    return {name: min(1, fmean(shares)) for name, shares in after.items() if shares}


def _bisect(held: Callable[[float], bool], high: float, steps: int) -> float:
    """Return the highest rate under `high` that was seen to hold, or 0."""
    low = 0.0
    for _ in range(steps):
        rate = (low + high) / 2
        low, high = (rate, high) if held(rate) else (low, rate)
    return low


def long_run(
    queues: Sequence[Queue],
    costs_s: Sequence[float],
    trial: Sequence[tuple[float, float, float]],
    bounds: Limits,
    after: Mapping[str, float] | None = None,
) -> Found:
    """Return the rate that the queue holds which best explains a trial: each query's arrival, cost and latency.

    `after` has, for a measure such as TTFT, the share of a request's cost that follows it.
    """
    arrivals, alone, observed = np.transpose(trial)

    def misfit(model: tuple[Queue, float]) -> float:
        expected = queueing.latencies(model[0], arrivals.tolist(), (alone * model[1]).tolist())
        return float(np.abs(expected - observed).mean() / observed.mean())

    queue, scale = best = min(((queue, float(scale)) for queue in queues for scale in SCALES), key=misfit)
    random, capacity = np.random.RandomState(0), queue.capacity(scale * fmean(costs_s))
    due, costs = random.exponential(size=LONG_RUN).cumsum(), scale * random.choice(costs_s, LONG_RUN)

    def within(latencies: np.ndarray) -> bool:
        return all(
            stats.statistic(latencies - costs * (after or {}).get(measure, 0), statistic) <= bound_s
            for name, bound_s in bounds.items()
            for measure, statistic in [split(name)]
        )

    def held(rate: float) -> bool:
        return within(queueing.latencies(queue, (due / rate).tolist(), costs.tolist()))

    if not within(costs):  # no rate holds them, and the timed pass may as well show that soon
        return Found(capacity / 2)
    top = MAX_LOAD * capacity
    if (rate := MARGIN * (top if held(top) else _bisect(held, top, BISECTIONS))) < MIN_LOAD * capacity:
        return Found(MIN_LOAD * capacity)
    return Found(rate, len(trial) >= MIN_TRIAL_QUERIES and misfit(best) <= MAX_MISFIT)


def _costs_alone(driver: Driver, samples: Sequence[Sample]) -> dict[int, float]:
    """Return the seconds that each sample takes on an idle system. Where time is short, most go by their size."""
    work, measured = driver.family.task.work, dict[int, tuple[float, float]]()
    order = {one.index: one for one in (max(samples, key=work), min(samples, key=work), *samples[:MAX_ALONE])}
    with progress.task("Timing samples one by one"):
        began = time.perf_counter()
        for index, sample in order.items():
            if len(measured) < MIN_ALONE or time.perf_counter() - began < ALONE_S:
                measured[index] = work(sample), driver.seconds([sample])
    sizes, seconds = np.transpose(sorted(measured.values()))
    guesses = np.interp([work(one) for one in samples], sizes, seconds)
    if sizes[0] == sizes[-1]:
        guesses = np.resize(seconds, len(samples))
    costs = {one.index: float(guess) for one, guess in zip(samples, guesses, strict=True)}
    return costs | {index: took_s for index, (_, took_s) in measured.items()}


def _queues(driver: Driver, samples: Sequence[Sample], costs: Mapping[int, float]) -> list[Queue]:
    """Return the ways in which the system may reach its rate under load: side by side, or in batches."""
    if (at_once := driver.system.capacity) == 1:
        return [Queue()]
    burst = list(islice(cycle(samples), 2 * at_once))
    with progress.task("Calibrating"):
        speed_up = sum(costs[one.index] for one in burst) / driver.seconds(burst)
    lanes, workers = max(1, math.floor(speed_up + 0.25)), driver.family.settings.workers
    queues = [Queue(lanes, occupied=lanes / speed_up)]
    if (batch := at_once // workers) > 1:
        queues.append(Queue(workers, batch, max(0, (at_once / speed_up - 1) / (batch - 1))))
    return queues

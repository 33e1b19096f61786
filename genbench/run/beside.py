"""Times a finished run again while other processes time theirs, so that each has its neighbours throughout.

They meet in a folder. None begins until all have loaded and warmed up, and one that has been timed keeps its load up,
with no pause, until all have been.
"""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path

from genbench.core import threads
from genbench.core.errors import RunError
from genbench.core.records import Record, Sample, SampleTimes, Traffic
from genbench.core.result import Latency, Performance
from genbench.core.store import RunFolder
from genbench.gate import derive, failures, limits, speed
from genbench.models.base import Family, Output
from genbench.models.variation import vary
from genbench.run import timing
from genbench.run.driver import Driver, started, timed_rate
from genbench.run.exchange import Completed
from genbench.run.writer import TooManyBroken, Writer
from genbench.systems.base import Job

COMMAND = "time-beside"
READY, TIMED = "ready", "timed.json"
POLL_S = 0.005
LOAD_SAMPLES = 32  # that are held in memory, for the load after the timing


class Timed(Record):
    times: SampleTimes
    latency_s: Latency
    error_rate: float
    missed: list[str]  # the names of the run's limits that it did not hold


class _Load:
    """Keeps a system as busy as its scenario does, with requests that are not timed."""

    def __init__(self, driver: Driver, samples: Sequence[Sample], traffic: Traffic, rate: float) -> None:
        self.driver = driver
        self.failure: BaseException | None = None
        self.requests = cycle([driver.family.request(driver.spare(one)) for one in samples[:LOAD_SAMPLES]])
        at_once = {
            "single-stream": 1,
            "multi-stream": traffic.samples_per_query,
            "offline": driver.system.capacity,
        }
        self.in_flight, self.rate = traffic.concurrency or at_once.get(traffic.scenario), rate

    def begin(self) -> None:
        if self.in_flight:
            self._send(self.in_flight)
        else:
            threads.start(self._arrive)

    def _arrive(self) -> None:
        while not self.failure:
            time.sleep(random.expovariate(self.rate))
            self._send(1)

    def _send(self, count: int) -> None:
        task = self.driver.family.task
        self.driver.system.submit([Job(vary(next(self.requests), task), self._done) for _ in range(count)])

    def _done(self, end: Output | BaseException) -> None:
        if not isinstance(end, Output):
            self.failure = end
        elif self.in_flight and not self.failure:
            self._send(1)

    def check(self) -> None:
        if self.failure:
            raise self.failure


class _Writer(Writer):
    """Calls `then` as soon as it has been handed `left` outputs, and before it has saved the last."""

    left: int
    then: Callable[[], None]

    def put(self, completed: Completed) -> None:
        with self._changed:
            self.left -= 1
            if not self.left:
                self.then()
        super().put(completed)


def carry_out(folder: RunFolder, family: Family, timeout_s: float | None, place: Path) -> None:
    """Time the run on varied inputs, in `place`. Each folder beside that one is a neighbour's."""
    run, pool, rate = folder.run, timing.timed_pool(folder), timed_rate(folder)
    part = folder.part(str(place.absolute()))

    def meet(sign: str, watch: Callable[[], None] = lambda: None) -> None:
        while not all((other / sign).exists() for other in place.parent.iterdir()):
            watch()
            time.sleep(POLL_S)

    def begin() -> None:
        (place / READY).touch()
        meet(READY)

    with started(family, timeout_s) as driver:
        driver.warm_up([*folder.samples.values(), *run.resized_samples()])
        load = _Load(driver, pool, run.traffic, rate)
        with (
            closing(_Writer(part, family.task, lambda amount: None, 0, begin=begin)) as writer,
            suppress(TooManyBroken),
        ):
            writer.left, writer.then = driver.expected_samples(len(pool), run.traffic, rate), load.begin
            driver.test(pool, run.traffic, part.logs("performance"), writer, rate=rate, varied=True)
        lines = part.lines()
        for line in (one for one in lines if one.problem and not failures.is_excused(run, one)):
            raise RunError(
                f"Beside its neighbours, sample {line.index} of {folder.path.name} {line.problem}."
            )
        writer.check()
        timed = Timed(
            times=speed.sample_times(run, lines, Performance()),
            latency_s=derive.journal_figures(run, lines)[1],
            error_rate=sum(line.failed for line in lines) / len(lines),
            missed=limits.missed_by(run, lines),
        )
        part.save(TIMED, timed)
        meet(TIMED, load.check)
        load.failure = RunError("The timing is over.")

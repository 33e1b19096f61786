"""The scenarios that LoadGen lacks: a fixed number of requests in flight, and the arrivals of a request log."""

import gc
import itertools
import queue
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from genbench.core import threads
from genbench.core.records import Sample, Traffic
from genbench.models.base import Output, Request
from genbench.models.variation import vary
from genbench.run.exchange import Exchange, Issued
from genbench.systems.base import Job, stuck

MIN_ROUNDS = 2  # of `concurrency` requests that are counted, as the requests of one round wait unequally
AHEAD, AHEAD_BYTES = 2048, 256_000_000  # the most that is prepared before it is due


class _Ready(NamedTuple):
    place: int
    sample: Sample | None  # None: it is not counted
    request: Request
    varied: bool


def expected_samples(traffic: Traffic, count: int) -> int:
    """Return how many requests a timed test counts, from a pool of `count` samples."""
    return len(traffic.arrivals) or max(count, MIN_ROUNDS * (traffic.concurrency or 0))


class _Paced(Exchange):
    """Issues requests by genbench's own clock. A thread prepares them ahead, and no input is sent twice."""

    @abstractmethod
    def requests(self) -> Iterator[_Ready]:
        """Yield what to issue, in order."""

    @abstractmethod
    def pace(self) -> None:
        """Issue the requests, and return when the last is issued."""

    def run(self) -> None:
        self.library.load(range(len(self.library.samples)))
        largest = max(
            sum(array.nbytes for array in (*one.audio, one.image) if array is not None)
            for one in self.library.requests.values()
        )
        self.ready: queue.Queue[_Ready] = queue.Queue(max(2, min(AHEAD, AHEAD_BYTES // (largest or 1))))
        self.sent: set[int] = set()  # the places whose true input has been used
        self.keys, self.ended = itertools.count(), False
        gc.freeze()  # a collection of all that torch has imported would hold up the arrivals for 0.1 s
        try:
            preparing = threads.start(self._prepare)
            while not (self.ready.full() or preparing.done()):
                time.sleep(0.001)
            self.sink.begin()
            self.pace()
            self.settle()
        finally:
            self.ended = True
            gc.unfreeze()

    def _prepare(self) -> None:
        try:
            for ready in self.requests():
                while not self.ended:
                    with suppress(queue.Full):
                        self.ready.put(ready, timeout=threads.POLL_S)
                        break
                if self.ended:
                    return
        except BaseException as error:
            self.abort(error)

    def prepared(self, place: int, counted: bool = True, **inputs: object) -> _Ready:
        """Return the sample's true request the first time that it is counted, and otherwise a varied one."""
        sample, request = self.library.samples[place], self.library.requests[place]
        if inputs:
            request = self.library.family.request(sample := sample.with_inputs(**inputs))
        if counted and not inputs and place not in self.sent:
            self.sent.add(place)
            return _Ready(place, sample, request, False)
        return _Ready(place, sample if counted else None, vary(request, self.library.family.task), True)

    def take(self) -> _Ready:
        while not self.failure:
            with suppress(queue.Empty):
                return self.ready.get(timeout=threads.POLL_S)
        raise self.failure

    def begin(self, ready: _Ready, due: float) -> Job:
        """Open a request. Its clock has run since it was due, unless the scenario's `job` starts it again."""
        with self.changed:
            self.expect([key := next(self.keys)], now := time.perf_counter())
            issued = Issued(key, ready.place, ready.sample, self.queries, due, [], ready.varied, now - due)
            if ready.sample:
                self.first_issue, self.queries = self.first_issue or due, self.queries + 1
        return self.job(issued, replace(ready.request))


class Replay(_Paced):
    """Issues each request at its logged time, whatever the system and the sink are doing."""

    def requests(self) -> Iterator[_Ready]:
        places = {sample.index: place for place, sample in enumerate(self.library.samples)}
        return (self.prepared(places[one.sample], **one.inputs) for one in self.test.traffic.arrivals)

    def pace(self) -> None:
        began = time.perf_counter()
        for arrival in self.test.traffic.arrivals:
            ready, due = self.take(), began + arrival.due_s
            while not self.failure and (left_s := due - time.perf_counter()) > 0:
                time.sleep(min(left_s, threads.POLL_S))
            if self.failure:
                return
            self.system.submit([self.begin(ready, due)])


class Concurrency(_Paced):
    """Issues a request whenever one finishes.

    A first round that is not counted fills the system, and more follow until the last counted one is done. So every
    counted request spends all its time under the full load.
    """

    def requests(self) -> Iterator[_Ready]:
        places = range(len(self.library.samples))
        spares = (self.prepared(place, counted=False) for place in itertools.cycle(places))
        yield from itertools.islice(spares, self.in_flight if self.in_flight > 1 else 0)
        yield from map(self.prepared, itertools.islice(itertools.cycle(places), self.count))
        yield from spares

    @property
    def in_flight(self) -> int:
        return self.test.traffic.concurrency or 1

    @property
    def count(self) -> int:
        pool = len(self.library.samples)
        return pool if self.test.accuracy else expected_samples(self.test.traffic, pool)

    def pace(self) -> None:
        first = [self.take() for _ in range(self.in_flight)]
        self.left = self.count
        self.last_counted = began = time.perf_counter()
        self.system.submit([self.begin(ready, began) for ready in first])

    def job(self, issued: Issued, request: Request) -> Job:
        """Nobody waits for a request before it is sent, so its clock starts then, and the gap is its lateness."""
        due = issued.at

        def sent() -> None:
            issued.at = time.perf_counter()
            issued.late_s = issued.at - due

        sent()
        return replace(super().job(issued, request), sent=sent)

    def respond(self, job: Issued, end: Output, now: float) -> bool:
        """Issue the next request before the engine goes on, so that it can join the engine's next batch."""
        with self.changed:
            if job.sample:
                self.left, self.last_counted = self.left - 1, now
            if now - self.last_counted > self.timeout_s:  # the system keeps passing over a counted request
                raise stuck(self.system, self.timeout_s)
            if not self.left:
                return False
        self.system.submit([self.begin(self.take(), now)])
        return False


SCENARIOS: dict[str, type[Exchange]] = {"replay": Replay, "concurrency": Concurrency}

"""What every scenario shares: a test's samples, its requests in flight, and where their outputs go."""

import math
import mmap
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from genbench.core import threads
from genbench.core.records import Sample, Traffic
from genbench.models.base import Chunk, Family, Output, Request
from genbench.models.variation import vary
from genbench.systems.base import Job, System, stuck

WIND_DOWN_S = 2
AUDIO_BUDGET_BYTES = 256_000_000  # of decoded audio in memory; the rest waits on disk
CLIP_GAP_BYTES = 1 << 16  # a page fault maps this much around it, which must not be a finished clip's


@dataclass(frozen=True)
class Test:
    traffic: Traffic
    name: str  # the model's, in LoadGen's mlperf.conf
    logs: Path
    accuracy: bool = False
    count_tokens: bool = False
    rate: float = 1.0  # samples per second: the arrival rate in Server, elsewhere the one expected
    audit: Mapping[str, int] | None = None  # a compliance test's settings
    first_tokens: bool = False  # whether LoadGen is told of each, and holds TTFT and TPOT in place of latency

    @property
    def per_query(self) -> int:
        return self.traffic.samples_per_query if self.traffic.scenario == "multi-stream" else 1


@dataclass(frozen=True)
class Completed:
    sample: Sample
    output: Output
    query: int
    issued_s: float
    latency_s: float
    chunks: Sequence[tuple[float, float]] = ()  # the seconds since the issue, and the size, of each
    logged: bool = False  # whether LoadGen put the response in its accuracy log
    varied: bool = False  # its sample was sent before, so this is the output of a varied copy
    late_s: float | None = None  # how long after it was due it was issued, if not by LoadGen
    turn: int = 0  # its place in its query


class Library:
    """The samples that a test draws from. Loading them is not timed.

    Audio beyond the budget is decoded into unlinked files and mapped, so that memory does not grow with the set and
    no decoding is timed. MLPerf's rules want it all in memory.
    """

    def __init__(self, family: Family, samples: Sequence[Sample], test: Test, varied: bool = False) -> None:
        self.family, self.samples, self.test, self.varied = family, samples, test, varied
        self.requests: dict[int, Request] = {}  # by place in the set
        self._pages: dict[int, tuple[mmap.mmap, int, int]] = {}  # of each mapped clip: its start and length

    def load(self, places: Sequence[int]) -> None:
        held, size = [], 0
        for place in places:
            request = self.family.request(self.samples[place])
            self.requests[place] = vary(request, self.family.task) if self.varied else request
            held.append(place)
            size += sum(window.nbytes for window in request.audio)
            if size > AUDIO_BUDGET_BYTES and self.test.traffic.rules != "mlperf":
                self._move_to_disk(held)
                held, size = [], 0

    def _move_to_disk(self, places: Sequence[int]) -> None:
        with tempfile.TemporaryFile(dir=self.test.logs) as file:
            starts = [0]
            for place in places:
                file.seek(starts[-1] + CLIP_GAP_BYTES)
                file.writelines(window.tobytes() for window in self.requests[place].audio)
                starts.append(math.ceil(file.tell() / mmap.PAGESIZE) * mmap.PAGESIZE)
            file.truncate(starts[-1] + CLIP_GAP_BYTES)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # an engine may change its input
        for place, (start, end) in zip(places, pairwise(starts), strict=True):
            windows, offset = [], start + CLIP_GAP_BYTES
            for window in self.requests[place].audio:
                windows.append(np.ndarray(window.shape, window.dtype, mapped, offset))
                offset += window.nbytes
            self.requests[place] = replace(self.requests[place], audio=tuple(windows))
            self._pages[place] = mapped, start, end + CLIP_GAP_BYTES - start

    def release(self, place: int) -> None:
        """Give back the memory that reading a mapped clip took. It can still be read again."""
        if place in self._pages and hasattr(mmap, "MADV_DONTNEED"):
            mapped, start, length = self._pages[place]
            mapped.madvise(mmap.MADV_DONTNEED, start, length)

    def unload(self, places: Sequence[int]) -> None:
        self.requests, self._pages = {}, {}


class Sink:
    """Where a test's outputs go. This one drops them."""

    def begin(self) -> None:
        """The first query is about to be issued."""

    def put(self, completed: Completed) -> None:
        """May block."""

    def flush(self) -> None:
        """Wait until all that was put is dealt with."""

    def check(self) -> None:
        """Raise if the test should stop."""


@dataclass
class Issued:
    key: int
    place: int  # in the library
    sample: Sample | None  # None: it only adds to the load, and its output is dropped
    query: int
    at: float  # when its clock started
    chunks: list[tuple[float, float]]
    varied: bool = False
    late_s: float | None = None
    turn: int = 0


class Exchange(ABC):
    """One test of a system. A subclass decides when to issue what."""

    def __init__(self, system: System, library: Library, sink: Sink, timeout_s: float) -> None:
        self.system, self.library, self.sink, self.timeout_s = system, library, sink, timeout_s
        self.test = library.test
        self.changed = threading.Condition()
        self.open: set[int] = set()  # the keys of the requests in flight
        self.unsettled = 0  # requests that have not been delivered yet
        self.queries = 0
        self.first_issue = 0.0
        self.last_sign = 0.0
        self.failure: BaseException | None = None

    @abstractmethod
    def run(self) -> None:
        """Issue every request, and `settle`. It has a thread of its own."""

    def respond(self, job: Issued, end: Output, now: float) -> bool:
        """Act on a request's end, before anything that may block. Return whether LoadGen logged the output."""
        return False

    def deliver(self, completed: Completed) -> None:
        self.sink.put(completed)

    def abandon(self, keys: Collection[int]) -> None:  # noqa: B027
        """Give up the requests that were in flight when the test failed."""

    def drive(self) -> None:
        """Return when every request is done; else raise."""
        if not self.library.samples:
            raise ValueError("A test needs samples")  # LoadGen would crash
        self.test.logs.mkdir(parents=True, exist_ok=True)
        thread = threads.start(self.run)
        try:
            threads.finish([thread], self.watch)
            self.watch()
        except BaseException as error:
            self.abort(error)
            wait([thread], WIND_DOWN_S)
            raise

    def watch(self) -> None:
        if self.failure:
            raise self.failure
        self.sink.check()
        if self.open and time.perf_counter() - self.last_sign > self.timeout_s:
            raise stuck(self.system, self.timeout_s)

    def abort(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            abandoned, self.open = self.open, set()
            self.changed.notify_all()
        self.abandon(abandoned)

    def settle(self) -> None:
        """Wait until all that was issued has been delivered, or the test has failed."""
        with self.changed:
            self.changed.wait_for(lambda: not self.unsettled or self.failure)

    def expect(self, keys: Sequence[int], now: float) -> None:
        """Count these requests as in flight. The caller holds the lock."""
        if not self.open:
            self.last_sign = now
        self.open.update(keys)
        self.unsettled += len(keys)

    def job(self, issued: Issued, request: Request) -> Job:
        return Job(request, partial(self.done, issued), partial(self.chunk, issued))

    def chunk(self, job: Issued, chunk: Chunk) -> None:
        job.chunks.append(((chunk.at or time.perf_counter()) - job.at, chunk.size))

    def done(self, job: Issued, end: Output | BaseException) -> None:
        if not isinstance(end, Output):
            self.abort(end)
            return
        try:
            with self.changed:
                if job.key not in self.open:
                    return
                self.open.remove(job.key)
            self.last_sign = now = time.perf_counter()
            logged = self.respond(job, end, now)
            if job.sample:
                times = job.at - self.first_issue, now - job.at, job.chunks
                how = job.varied, job.late_s, job.turn
                self.deliver(Completed(job.sample, end.resolved(), job.query, *times, logged, *how))
            self.library.release(job.place)
            with self.changed:
                self.unsettled -= 1
                if not self.unsettled:
                    self.changed.notify_all()
        except BaseException as error:
            self.abort(error)

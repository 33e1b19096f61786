"""Runs one LoadGen test against a system.

LoadGen crashes on an exception in a callback, hangs on a query that is never completed, and cannot be
aborted. So it runs in a thread of its own, no callback raises, and a failed test is wound down with empty
responses while the caller gets the error. Its logs may then say VALID; the run folder never calls them complete.
"""

import hashlib
import math
import mmap
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import mlperf_loadgen as lg
import numpy as np

from genbench.core import loadgen_log, threads
from genbench.core.errors import RunError
from genbench.core.loadgen_log import USER_CONF
from genbench.core.names import LOADGEN_SCENARIOS
from genbench.core.records import Sample, Traffic
from genbench.models.base import Chunk, Family, Output, Request
from genbench.models.variation import vary
from genbench.systems.base import Job, System, stuck

WIND_DOWN_S = 2
ACCURACY_POOL = 256  # samples in memory at once while nothing is timed
AUDIO_BUDGET_BYTES = 256_000_000  # of decoded audio in memory; the rest waits on disk
CLIP_GAP_BYTES = 1 << 16  # a page fault maps this much around it, which must not be a finished clip's
# LoadGen calls a run with fewer queries invalid: they cannot bound the 90th or the 99th percentile.
MIN_QUERIES = {"single-stream": 64, "server": 662}
NO_LIMIT_S = 1e6
OFFLINE_SLACK = 1.1  # LoadGen's own
HEADROOM = 1.2  # so that an official Offline run outlasts its 600 s even if the system beats its calibration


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


def built_in(test: Test) -> Any:
    """The round's mlperf.conf, which is compiled into LoadGen. A plain FromConfig reads it only once."""
    settings = lg.TestSettings()
    settings.FromConfig("", test.name, LOADGEN_SCENARIOS[test.traffic.scenario], 0)
    return settings


def test_settings(test: Test, count: int) -> Any:
    """For a pool of `count` samples. Under MLPerf's rules the overrides are also written beside the logs."""
    traffic, scenario, settings = test.traffic, LOADGEN_SCENARIOS[test.traffic.scenario], built_in(test)
    settings.scenario = getattr(lg.TestScenario, scenario)
    settings.mode = lg.TestMode.AccuracyOnly if test.accuracy else lg.TestMode.PerformanceOnly
    if traffic.rules == "mlperf":
        overrides = _official_overrides(test, settings, count)
        lines = [f"{test.name}.{scenario}.{key} = {value}\n" for key, value in overrides.items()]
        (test.logs / USER_CONF).write_text("".join(lines))
        settings.FromConfig(str(test.logs / USER_CONF), test.name, scenario, 2)
    else:
        settings.min_duration_ms = 0
        settings.min_query_count = count // test.per_query
        settings.performance_issue_unique = not test.accuracy
        settings.performance_sample_count_override = min(count, ACCURACY_POOL) if test.accuracy else count
        settings.sample_concatenate_permutation = False
        settings.server_target_qps = test.rate
    settings.use_token_latencies = test.first_tokens or (test.count_tokens and traffic.scenario == "offline")
    if test.first_tokens:
        settings.ttft_latency = round(traffic.limits.get("ttft.p99", NO_LIMIT_S) * 1e9)
        settings.tpot_latency = round(traffic.limits.get("tpot.p99", NO_LIMIT_S) * 1e9)
    settings.multi_stream_samples_per_query = traffic.samples_per_query
    if traffic.latency_bound_s:
        settings.server_target_latency_ns = round(traffic.latency_bound_s * 1e9)
    return settings


def _official_overrides(test: Test, settings: Any, count: int) -> dict[str, object]:
    overrides: dict[str, object] = {}
    if count != settings.performance_sample_count_override:
        overrides["performance_sample_count_override"] = count
    if test.traffic.closed_loop:
        overrides["target_latency"] = f"{1000 * test.per_query / test.rate:.3f}"
    else:
        overrides["target_qps"] = f"{test.rate * (HEADROOM if test.traffic.scenario == 'offline' else 1):.6f}"
    if test.traffic.scenario in MIN_QUERIES:
        overrides["min_query_count"] = MIN_QUERIES[test.traffic.scenario]
    return overrides


def expected_samples(test: Test, count: int) -> int:
    """How many samples a timed test will issue from a pool of `count`, if the system keeps to its rate."""
    if test.traffic.rules != "mlperf":
        return count
    settings, scenario = built_in(test), test.traffic.scenario
    whole_sets = settings.sample_concatenate_permutation
    slack = {"offline": OFFLINE_SLACK * HEADROOM, "single-stream": 2 if whole_sets else 1}.get(scenario, 1)
    samples = max(
        MIN_QUERIES.get(scenario, settings.min_query_count) * test.per_query,
        int(slack * test.rate * settings.min_duration_ms / 1000),
    )
    return count * math.ceil(samples / count) if whole_sets and scenario != "multi-stream" else samples


def audit_config(test: Test) -> str:
    """Its path; or an empty one, without which LoadGen would obey an audit.config in the working directory."""
    if test.audit is None:
        return ""
    path = test.logs / "audit.config"
    path.write_text("".join(f"*.*.{key} = {value}\n" for key, value in test.audit.items()))
    return str(path)


def log_settings(test: Test) -> Any:
    settings = lg.LogSettings()
    settings.log_output.outdir = str(test.logs)
    settings.log_output.copy_summary_to_stdout = False
    settings.enable_trace = False
    return settings


@dataclass(frozen=True)
class Completed:
    sample: Sample
    output: Output
    query: int
    issued_s: float
    latency_s: float
    chunks: Sequence[tuple[float, float]] = ()  # the seconds since the issue, and the size, of each
    logged: bool = False  # whether LoadGen put the response in its accuracy log


class Library:
    """The samples that LoadGen draws from. Loading them is not timed.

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


def drive(system: System, library: Library, sink: Sink, timeout_s: float) -> None:
    """Return when every query is done and LoadGen's logs are whole; else raise."""
    if not library.samples:
        raise ValueError("LoadGen crashes on an empty set")
    test = library.test
    test.logs.mkdir(parents=True, exist_ok=True)
    exchange = _Exchange(system, library, sink, timeout_s)
    thread = threads.start(exchange.run)
    try:
        threads.finish([thread], exchange.watch)
        exchange.watch()
    except BaseException as error:
        exchange.abort(error)
        wait([thread], WIND_DOWN_S)
        raise
    if not _whole(test):
        raise RunError(f"LoadGen could not write its logs in {test.logs}. Free some disk space.")


def _whole(test: Test) -> bool:
    """LoadGen says nothing when a write fails."""
    try:
        summary = (test.logs / loadgen_log.SUMMARY).read_text(errors="replace")
        figures = loadgen_log.read(test.logs)
        loadgen_log.responses(test.logs)
    except (OSError, ValueError):
        return False
    return "encountered" in summary[-200:] and (
        test.accuracy or "result_99.90_percentile_latency_ns" in figures
    )


class _Issued(NamedTuple):
    key: int  # LoadGen's id of the sample
    place: int  # in the library
    query: int
    at: float
    chunks: list[tuple[float, float]]


class _Exchange:
    """The callbacks of one test, and what they share."""

    def __init__(self, system: System, library: Library, sink: Sink, timeout_s: float) -> None:
        self.system, self.library, self.sink, self.timeout_s = system, library, sink, timeout_s
        self.test = library.test
        self.changed = threading.Condition()
        self.open: set[int] = set()  # LoadGen's ids of the samples that it is waiting for
        self.unbegun: set[int] = set()  # those of them whose first token it is still to be told of
        self.unsettled = 0  # samples that the sink has not been handed yet
        self.held: list[Completed] = []
        self.queries = 0
        self.first_issue = 0.0
        self.last_sign = 0.0
        self.failure: BaseException | None = None

    def run(self) -> None:
        count = len(self.library.samples)
        settings, audit = test_settings(self.test, count), audit_config(self.test)
        sut = lg.ConstructSUT(self.issue, lambda: None)
        qsl = lg.ConstructQSL(count, count, self.load, self.library.unload)
        lg.StartTestWithLogSettings(sut, qsl, settings, log_settings(self.test), audit)
        lg.DestroyQSL(qsl)
        lg.DestroySUT(sut)
        with self.changed:
            self.changed.wait_for(lambda: not self.unsettled or self.failure)

    def watch(self) -> None:
        if self.failure:
            raise self.failure
        self.sink.check()
        if self.open and time.perf_counter() - self.last_sign > self.timeout_s:
            raise stuck(self.timeout_s)

    def abort(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            abandoned, self.open = self.open, set()
            held, self.held = self.held, []
            self.changed.notify_all()
        self._complete_empty(list(abandoned))
        for completed in held:
            self.sink.put(completed)

    def load(self, places: list[int]) -> None:
        try:
            if not self.failure:
                self.library.load(places)
                self.sink.begin()
        except BaseException as error:
            self.abort(error)

    def issue(self, query: list[Any]) -> None:
        issued = time.perf_counter()
        with self.changed:
            if self.failure:
                self._complete_empty([item.id for item in query])
                return
            if not self.open:
                self.last_sign = issued
            self.open.update(item.id for item in query)
            self.unbegun.update(item.id for item in query if self.test.first_tokens)
            self.unsettled += len(query)
        try:
            self.first_issue = self.first_issue or issued
            jobs = [self._job(item.id, item.index, issued) for item in query]
            self.queries += 1
            self.system.submit(jobs)
            if self.test.traffic.closed_loop:
                self._save_between_queries()
        except BaseException as error:
            self.abort(error)

    def _job(self, key: int, place: int, issued: float) -> Job:
        job = _Issued(key, place, self.queries, issued, [])
        return Job(self.library.requests[place], partial(self.done, job), partial(self.chunk, job))

    def chunk(self, job: _Issued, chunk: Chunk) -> None:
        job.chunks.append((time.perf_counter() - job.at, chunk.size))
        if chunk.size and job.key in self.unbegun:
            with self.changed:
                self._begin(job.key, chunk.token_ids)

    def _begin(self, key: int, token_ids: Sequence[int]) -> None:
        """Tell LoadGen of an open sample's first tokens, once. The caller holds the lock."""
        if key in self.unbegun and key in self.open:
            self.unbegun.remove(key)
            ids = as_response(token_ids)
            lg.FirstTokenComplete([lg.QuerySampleResponse(key, ids.ctypes.data, ids.nbytes)])

    def _complete_empty(self, keys: list[int]) -> None:
        responses = [lg.QuerySampleResponse(key, 0, 0) for key in keys]
        if responses and self.test.first_tokens:  # without one, LoadGen reads past the end of its records
            lg.FirstTokenComplete(responses)
        if responses:
            lg.QuerySamplesComplete(responses)

    def _save_between_queries(self) -> None:
        """LoadGen starts the next query's clock only when the issue callback has returned."""
        with self.changed:
            self.changed.wait_for(lambda: not self.unsettled or self.failure)
            held, self.held = self.held, []
        for completed in held:
            self.sink.put(completed)
        self.sink.flush()
        self.sink.check()

    def done(self, job: _Issued, end: Output | BaseException) -> None:
        if not isinstance(end, Output):
            self.abort(end)
            return
        try:
            with self.changed:
                if job.key not in self.open:
                    return
                self._begin(job.key, end.token_ids[:1])  # of a reply that was not streamed
                self.open.remove(job.key)
            self.last_sign = now = time.perf_counter()
            logged = _complete(job.key, end)
            sample, issued_s = self.library.samples[job.place], job.at - self.first_issue
            completed = Completed(
                sample, end.resolved(), job.query, issued_s, now - job.at, job.chunks, logged
            )
            self.library.release(job.place)
            if not self.test.traffic.closed_loop:
                self.sink.put(completed)
            with self.changed:
                if self.test.traffic.closed_loop:
                    self.held.append(completed)
                self.unsettled -= 1
                if not self.unsettled:
                    self.changed.notify_all()
        except BaseException as error:
            self.abort(error)


def as_response(token_ids: Sequence[int]) -> np.ndarray:
    """Return token ids as MLPerf's scripts read them from the accuracy log."""
    return np.array(token_ids, "<i4")


def _complete(key: int, output: Output) -> bool:
    """The response is the whole output. Where LoadGen would log it, it logs its token ids or its sha256 instead.

    It calls `shorten` after it has stopped the sample's clock. One raw video would take 448 MB of hex.
    Returns whether the response was logged.
    """
    raw = output.raw()
    logged: list[np.ndarray] = []  # which keeps the data alive

    def shorten(response: Any) -> None:
        whole = output.resolved()
        digest = np.frombuffer(hashlib.sha256(whole.raw().data).digest(), np.uint8)
        logged.append(data := as_response(whole.token_ids) if whole.token_ids else digest)
        response.data, response.size = data.ctypes.data, data.nbytes

    lg.QuerySamplesComplete(
        [lg.QuerySampleResponse(key, raw.ctypes.data, raw.size, output.tokens or 0)], shorten
    )
    return bool(logged)

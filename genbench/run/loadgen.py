"""Runs one LoadGen test against a system.

LoadGen crashes on an exception in a callback, hangs on a query that is never completed, and cannot be
aborted. So it runs in a thread of its own, no callback raises, and a failed test is wound down with empty
responses while the caller gets the error. Its logs may then say VALID; the run folder never calls them complete.
"""

import hashlib
import math
import time
from collections.abc import Collection, Sequence
from typing import Any

import mlperf_loadgen as lg
import numpy as np

from genbench.core import loadgen_log
from genbench.core.errors import RunError
from genbench.core.loadgen_log import USER_CONF
from genbench.core.names import LOADGEN_SCENARIOS
from genbench.models.base import Chunk, Output
from genbench.run.exchange import Completed, Exchange, Issued, Library, Sink, Test
from genbench.systems.base import System

ACCURACY_POOL = 256  # samples in memory at once while nothing is timed
# LoadGen calls a run with fewer queries invalid: they cannot bound the 90th or the 99th percentile.
MIN_QUERIES = {"single-stream": 64, "server": 662}
NO_LIMIT_S = 1e6
OFFLINE_SLACK = 1.1  # LoadGen's own
HEADROOM = 1.2  # so that an official Offline run outlasts its 600 s even if the system beats its calibration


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


class LoadGen(Exchange):
    """LoadGen's callbacks for one test. A sample's key is its id in LoadGen."""

    def __init__(self, system: System, library: Library, sink: Sink, timeout_s: float) -> None:
        super().__init__(system, library, sink, timeout_s)
        self.unbegun: set[int] = set()  # the samples whose first token LoadGen is still to be told of
        self.held: list[Completed] = []

    def drive(self) -> None:
        super().drive()
        if not _whole(self.test):
            raise RunError(f"LoadGen could not write its logs in {self.test.logs}. Free some disk space.")

    def run(self) -> None:
        count = len(self.library.samples)
        settings, audit = test_settings(self.test, count), audit_config(self.test)
        sut = lg.ConstructSUT(self.issue, lambda: None)
        qsl = lg.ConstructQSL(count, count, self.load, self.library.unload)
        lg.StartTestWithLogSettings(sut, qsl, settings, log_settings(self.test), audit)
        lg.DestroyQSL(qsl)
        lg.DestroySUT(sut)
        self.settle()

    def load(self, places: list[int]) -> None:
        try:
            if not self.failure:
                self.library.load(places)
                self.sink.begin()
        except BaseException as error:
            self.abort(error)

    def issue(self, query: list[Any]) -> None:
        at, keys = time.perf_counter(), [item.id for item in query]
        with self.changed:
            if self.failure:
                self._complete_empty(keys)
                return
            self.expect(keys, at)
            self.unbegun.update(keys if self.test.first_tokens else ())
        try:
            self.first_issue, samples = self.first_issue or at, self.library.samples
            issued = [
                Issued(one.id, one.index, samples[one.index], self.queries, at, [], turn=turn)
                for turn, one in enumerate(query)
            ]
            self.queries += 1
            self.system.submit([self.job(one, self.library.requests[one.place]) for one in issued])
            if self.test.traffic.closed_loop:
                self._save_between_queries()
        except BaseException as error:
            self.abort(error)

    def chunk(self, job: Issued, chunk: Chunk) -> None:
        super().chunk(job, chunk)
        if chunk.size and job.key in self.unbegun:
            with self.changed:
                if job.key in self.open:
                    self._begin(job.key, chunk.token_ids)

    def respond(self, job: Issued, end: Output, now: float) -> bool:
        with self.changed:
            self._begin(job.key, end.token_ids[:1])  # of a reply that was not streamed
        return _complete(job.key, end)

    def deliver(self, completed: Completed) -> None:
        if not self.test.traffic.closed_loop:
            self.sink.put(completed)
            return
        with self.changed:
            self.held.append(completed)

    def abandon(self, keys: Collection[int]) -> None:
        self._complete_empty(keys)
        self._deliver_held()

    def _begin(self, key: int, token_ids: Sequence[int]) -> None:
        """Tell LoadGen of a sample's first tokens, once. The caller holds the lock."""
        if key in self.unbegun:
            self.unbegun.remove(key)
            ids = as_response(token_ids)
            lg.FirstTokenComplete([lg.QuerySampleResponse(key, ids.ctypes.data, ids.nbytes)])

    def _complete_empty(self, keys: Collection[int]) -> None:
        responses = [lg.QuerySampleResponse(key, 0, 0) for key in keys]
        if responses and self.test.first_tokens:  # without one, LoadGen reads past the end of its records
            lg.FirstTokenComplete(responses)
        if responses:
            lg.QuerySamplesComplete(responses)

    def _deliver_held(self) -> None:
        with self.changed:
            held, self.held = self.held, []
        for completed in held:
            self.sink.put(completed)

    def _save_between_queries(self) -> None:
        """LoadGen starts the next query's clock only when the issue callback has returned."""
        self.settle()
        self._deliver_held()
        self.sink.flush()
        self.sink.check()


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

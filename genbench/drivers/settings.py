"""What to ask of LoadGen, and how to say it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlperf_loadgen as lg

from genbench.names import LOADGEN_SCENARIOS
from genbench.records import Traffic

ACCURACY_POOL = 256  # samples in memory at once while nothing is timed
FEWEST_QUERIES = 64  # for LoadGen's estimate of the 90th percentile
HEADROOM = 1.2  # so that an official Offline run outlasts its 600 s even if the system beats its calibration
USER_CONF = "user.conf"


@dataclass(frozen=True)
class Test:
    traffic: Traffic
    name: str  # the model's, in LoadGen's mlperf.conf
    logs: Path
    accuracy: bool = False
    count_tokens: bool = False
    rate: float = 1.0  # samples per second: the arrival rate in Server, elsewhere the one expected
    audit: Path | None = None  # a compliance test's audit.config

    @property
    def closed_loop(self) -> bool:
        """Whether a query is issued only when the last is done."""
        return self.traffic.scenario in ("single-stream", "multi-stream")


def test_settings(test: Test, count: int) -> Any:
    """For a pool of `count` samples. Under MLPerf's rules the overrides are also written beside the logs."""
    traffic, scenario = test.traffic, LOADGEN_SCENARIOS[test.traffic.scenario]
    settings = lg.TestSettings()
    settings.FromConfig(
        "", test.name, scenario, 0
    )  # a plain call would skip the built-in file the second time
    settings.scenario = getattr(lg.TestScenario, scenario)
    settings.mode = lg.TestMode.AccuracyOnly if test.accuracy else lg.TestMode.PerformanceOnly
    # With token latencies, every scenario but Offline would report the time to the first token.
    settings.use_token_latencies = test.count_tokens and traffic.scenario == "offline"
    per_query = traffic.samples_per_query if traffic.scenario == "multi-stream" else 1
    if traffic.rules == "mlperf":
        overrides = _official_overrides(test, settings, count, per_query)
        lines = [f"{test.name}.{scenario}.{key} = {value}\n" for key, value in overrides.items()]
        (test.logs / USER_CONF).write_text("".join(lines))
        settings.FromConfig(str(test.logs / USER_CONF), test.name, scenario, 2)
    else:
        settings.min_duration_ms = 0
        settings.min_query_count = count // per_query
        settings.performance_issue_unique = not test.accuracy
        settings.performance_sample_count_override = min(count, ACCURACY_POOL) if test.accuracy else count
        settings.sample_concatenate_permutation = False
        settings.server_target_qps = test.rate
    settings.multi_stream_samples_per_query = traffic.samples_per_query
    if traffic.latency_bound_s:
        settings.server_target_latency_ns = round(traffic.latency_bound_s * 1e9)
    return settings


def _official_overrides(test: Test, settings: Any, count: int, per_query: int) -> dict[str, object]:
    overrides: dict[str, object] = {}
    if count != settings.performance_sample_count_override:
        overrides["performance_sample_count_override"] = count
    if test.closed_loop:
        overrides["target_latency"] = f"{1000 * per_query / test.rate:.3f}"
    else:
        overrides["target_qps"] = f"{test.rate * (HEADROOM if test.traffic.scenario == 'offline' else 1):.6f}"
    if test.traffic.scenario == "single-stream":
        overrides["min_query_count"] = FEWEST_QUERIES
    return overrides


def log_settings(test: Test) -> Any:
    settings = lg.LogSettings()
    settings.log_output.outdir = str(test.logs)
    settings.log_output.copy_summary_to_stdout = False
    settings.enable_trace = False
    return settings

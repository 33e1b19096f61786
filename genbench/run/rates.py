"""The rate that LoadGen is told: what to expect under MLPerf's rules, and what Server should try."""

import logging
import math
import shutil

from genbench import loadgen_log, progress
from genbench.drivers.settings import FEWEST_QUERIES, HEADROOM
from genbench.run.bench import Bench, Discard
from genbench.store import RunFolder

log = logging.getLogger(__name__)

SEARCH_TRIALS = 5  # each halves the range, so the answer is within about 3% of the system's capacity
OFFICIAL_S = 600
OFFICIAL_OFFLINE_SAMPLES = {"video": 248, "image": 5000, "speech": 1633}
OFFICIAL_MULTI_STREAM_QUERIES = 662


def choose(folder: RunFolder, bench: Bench) -> float:
    traffic, samples = folder.run.traffic, list(folder.samples.values())
    if traffic.target_qps:
        return traffic.target_qps
    if traffic.scenario != "server" and traffic.rules != "mlperf":
        return 1.0  # unused: every sample is issued once
    at_once = {"single-stream": 1, "multi-stream": traffic.samples_per_query}
    rate = bench.calibrate(samples, at_once.get(traffic.scenario, 2 * bench.system.capacity))
    return _search(folder, bench, rate) if traffic.scenario == "server" else rate


def official_samples(folder: RunFolder, rate: float) -> int:
    """About how many samples LoadGen will issue under MLPerf's rules."""
    traffic = folder.run.traffic
    fewest = {
        "single-stream": FEWEST_QUERIES,
        "multi-stream": OFFICIAL_MULTI_STREAM_QUERIES * traffic.samples_per_query,
        "offline": OFFICIAL_OFFLINE_SAMPLES[folder.run.settings.workload],
        "server": 1,
    }[traffic.scenario]
    return max(
        fewest, math.ceil(OFFICIAL_S * rate * (1.1 * HEADROOM if traffic.scenario == "offline" else 1))
    )


def _search(folder: RunFolder, bench: Bench, capacity: float) -> float:
    """Bisect under the system's capacity: above it the queue grows, whatever a short trial shows."""
    run = folder.run
    traffic = run.traffic.model_copy(update={"rules": "genbench"})
    samples = [folder.samples[index] for index in run.timed[: max(run.profile.samples, 1000)]]
    low, high, rate = 0.0, capacity, capacity
    for trial in range(SEARCH_TRIALS + 1):
        shutil.rmtree(logs := folder.logs(f"search-{trial + 1}"), ignore_errors=True)
        with progress.task(f"Trying {rate:.3g} queries/s", len(samples)) as advance:
            bench.test(samples, traffic, logs, sink := Discard(advance), rate=rate)
        figures = loadgen_log.read(logs)
        p99_s, least_s = (
            figures["result_99.00_percentile_latency_ns"] / 1e9,
            figures["result_min_latency_ns"] / 1e9,
        )
        bound_s = traffic.latency_bound_s or 0
        log.info(
            "At %.3g queries/s the p99 latency is %.3g s, against a bound of %g s.", rate, p99_s, bound_s
        )
        if least_s > bound_s and rate < capacity:
            return rate  # no query meets the bound, so no lower rate will
        low, high = (rate, high) if p99_s <= bound_s and not sink.failed else (low, rate)
        if low == high:
            break
        rate = (low + high) / 2
    return low or high

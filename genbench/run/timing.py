"""The timed phase of a run: chooses the rate, times the system, and times it again if the rate was wrong."""

import logging
import math
import time
from contextlib import closing, suppress
from pathlib import Path

from genbench.core import assets, loadgen_log, progress
from genbench.core.assets import digest
from genbench.core.history import Finished, Timing
from genbench.core.records import Sample
from genbench.core.store import SIGNATURES, RunFolder, sign, write_whole
from genbench.gate import derive, failures, limits, speed
from genbench.run import prefixes
from genbench.run.driver import Driver, duration_in_words, windows_of
from genbench.run.search import Found, search
from genbench.run.writer import TooManyBroken, Writer

log = logging.getLogger(__name__)

RETRIES = 3  # of a timing that went wrong only for the rate that LoadGen was given
SERVER_BACK_OFF = 0.9  # when the timed pass misses at the rate that the search found
NEAR_SHARE = 1 / 3  # of the requests; half meet even a limit on the median that is only just missed
CACHE_PROBES = 3  # varied batches that must all be slow, as a busy machine may stall one
REMEMBERED_GAIN_S = 0.05  # a smaller one may be the scheduler's
# A large batch's time varies less, and a cache saves less of it, since every request must still be sent.
LARGE_BATCH, LARGE_BATCH_SPEED_UP = 16, 1.5


def is_due(folder: RunFolder) -> bool:
    """Say whether the run still lacks its timing."""
    return bool(folder.run.timed) and not derive.timing_is_complete(folder, folder.history())


def timed_pool(folder: RunFolder) -> list[Sample]:
    """Return the samples that LoadGen draws from. MLPerf's seeds draw from the set in its own order."""
    run = folder.run
    return [
        folder.samples[index] for index in (sorted(run.timed) if run.traffic.rules == "mlperf" else run.timed)
    ]


def carry_out(folder: RunFolder, driver: Driver) -> None:
    """Time a system that has been warmed up. An input that it has seen is timed only in a varied form."""
    found = first_rate(folder, driver)
    if folder.run.traffic.replay and (done := derive.timed_lines(folder, folder.history())):
        log.info("The replay stopped after %d requests. Its queue is lost, so it begins again.", len(done))
    # A resumed engine is in a fresh process, but a server may remember the timing that was interrupted.
    _time_once(folder, driver, found, bool(folder.run.has_server and folder.history().timings))
    if _was_remembered(folder, driver):
        log.info("The system remembered these inputs from before the run. Timing it again on varied ones.")
        _time_once(folder, driver, found, varied=True)
    for _ in range(RETRIES):
        if (better := _better_rate(folder, found.rate)) is None:
            return
        _time_once(folder, driver, found := Found(better, found.sustained), varied=True)


def _was_remembered(folder: RunFolder, driver: Driver) -> bool:
    """Say whether a timed batch came far sooner than a varied copy of it does, as from an earlier run's cache."""
    run = folder.run
    if (
        not (run.has_server or any(one.settings.user_engine for one in run.stages))
        or run.traffic.rules == "mlperf"
    ):
        return False
    if derive.is_lost(folder) or not (times := derive.sample_times(folder)):
        return False
    if prefixes.replies(folder):
        # The reply to a varied prompt is of another length.
        return prefixes.were_cached(folder, driver)
    seconds, indices = min(speed.turns(times))
    batch = [folder.samples[index] for index in indices]
    speed_up = LARGE_BATCH_SPEED_UP if len(batch) >= LARGE_BATCH else speed.CACHE_SPEED_UP
    limit_s = speed_up * seconds / max(1, min(map(windows_of, batch)) - 1) + REMEMBERED_GAIN_S
    # The warm-up was new to the system too, so it can rule a cache out at no cost.
    probes = (driver.seconds(batch, brief=True) for _ in range(CACHE_PROBES))
    return driver.warm_up_s > limit_s and all(probe_s > limit_s for probe_s in probes)


def _is_searched(folder: RunFolder) -> bool:
    return folder.run.traffic.scenario == "server" and not folder.run.traffic.target_qps


def first_rate(folder: RunFolder, driver: Driver) -> Found:
    """Return the rate that LoadGen is told: what to expect under MLPerf's rules, or what Server offers."""
    run, traffic = folder.run, folder.run.traffic
    if traffic.target_qps:
        if (took := len(run.timed) / traffic.target_qps) > 60:
            log.info("At that rate, issuing the queries will take %s.", duration_in_words(took))
        return Found(traffic.target_qps)
    samples = [folder.samples[index] for index in run.timed]
    if traffic.scenario == "server":
        return search(run, samples, driver, folder.logs("search"))
    if traffic.rules != "mlperf":
        return Found(1.0)  # unused: every sample is issued once
    at_once = {"single-stream": 1, "multi-stream": traffic.samples_per_query}
    return Found(driver.calibrate(samples, at_once.get(traffic.scenario, 2 * driver.system.capacity)))


def _better_rate(folder: RunFolder, rate: float) -> float | None:
    """Return the rate to time again at, if the last timing went wrong only for the rate that was chosen for it."""
    traffic = folder.run.traffic
    official, searched = traffic.rules == "mlperf", _is_searched(folder)
    if not (official or searched) or derive.problems(folder):
        return None
    figures = derive.performance(folder)
    if searched:
        timed = derive.timed_lines(folder, folder.history())
        missed = limits.missed_by(folder.run, timed) or (official and not figures.loadgen_valid)
        # If most requests miss, a slightly lower rate will not help.
        return SERVER_BACK_OFF * rate if missed and (figures.within_limits or 0) >= NEAR_SHARE else None
    if (
        traffic.scenario == "server"
        or loadgen_log.read(folder.logs("performance"))["result_min_duration_met"]
    ):
        return None
    log.info("The system outran its calibration, so the timed run was too short to count. Timing it again.")
    return figures.samples_per_s


def _time_once(folder: RunFolder, driver: Driver, found: Found, varied: bool) -> None:
    run, history, rate = folder.run, folder.history(), found.rate
    official, number = run.traffic.rules == "mlperf", len(history.timings)
    count = driver.expected_samples(len(run.timed), run.traffic, rate)
    if official:
        _announce(count, len(run.scored), rate)
        varied = False  # MLPerf's rules name the inputs, and the gate looks at their repeats
    timing = Timing(
        attempt=len(history.attempts) - 1,
        target_qps=rate if run.traffic.scenario == "server" else None,
        sustained=found.sustained if _is_searched(folder) else None,
        again=[],
        expected=count,
    )
    folder.amend_history(timings=[*history.timings, timing])
    logs = fresh_logs(folder, "performance")
    began: list[float] = []
    # A rate that was searched for may only be too high, so its pass goes on, and the next is slower.
    may_fail = math.inf if _is_searched(folder) else failures.allowed(run, count)

    def begin() -> None:
        check_inputs(folder)  # they have just been read
        began.append(time.time())
        driver.system.begin_timing()

    with (
        progress.task("Timing", count) as advance,
        closing(
            Writer(folder, driver.family.task, advance, number, not official, begin, varied, may_fail)
        ) as writer,
    ):
        driver.test(timed_pool(folder), run.traffic, logs, writer, rate=rate, varied=varied)
        ended, usage = time.time(), driver.system.end_timing()
    with suppress(TooManyBroken):
        writer.check()
    signatures = "".join(f"{sign(line)}\n" for line in derive.timed_lines(folder, folder.history()))
    write_whole(logs / SIGNATURES, lambda scratch: scratch.write_text(signatures))
    folder.amend_last(
        "timings",
        started_unix_s=began[0],
        ended_unix_s=ended,
        stall_s=0.0 if run.traffic.closed_loop else writer.stall_s,
        usage=usage,
        samples=writer.written,
        loadgen_sha256=digest(derive.timing_log(folder)),
        summary_sha256=digest(logs / loadgen_log.SUMMARY) if run.traffic.by_loadgen else None,
    )


def _announce(timed: int, scored: int, rate: float) -> None:
    parts = [f"{duration_in_words(timed / rate)} to time about {timed:,} samples"]
    if scored:
        parts.append(
            f"{duration_in_words(scored / rate)} for the accuracy run of {scored:,}. Scoring comes on top"
        )
    total = duration_in_words((timed + scored) / rate)
    log.info("Under MLPerf's rules this will take about %s: %s.", total, ", and ".join(parts))


def changed_inputs(folder: RunFolder) -> list[tuple[int, str]]:
    """Return each file that is not as it was when the run was planned, after its sample's index."""
    return [
        (sample.index, path)
        for sample in folder.samples.values()
        for path, sha256 in sample.digests.items()
        if not Path(path).is_file() or assets.remembered_sha256(Path(path)) != sha256
    ]


def check_inputs(folder: RunFolder) -> None:
    """Fail the run if a file has changed: its figures would be those of another input."""
    for index, path in (changed := changed_inputs(folder)):
        folder.finished.append(
            Finished(index=index, problem=f"is of {path}, which was changed during the run")
        )
    if changed:
        raise TooManyBroken


def fresh_logs(folder: RunFolder, name: str) -> Path:
    if (logs := folder.logs(name)).exists():
        earlier = len(list(logs.parent.glob(f"{name}-superseded-*")))
        logs.rename(folder.logs(f"{name}-superseded-{earlier + 1}"))
    return logs

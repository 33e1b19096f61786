"""The phases of a run. Each does only what the folder still lacks, so resuming is running again."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from genbench.core import progress
from genbench.core.errors import InputError
from genbench.core.records import Run
from genbench.core.store import RunFolder
from genbench.gate import derive, failures
from genbench.gate.checks import PLANNED_COUNTS
from genbench.hardware import machine
from genbench.models.base import Family
from genbench.run import gate_plan, scoring, timing
from genbench.run.driver import Driver, duration_in_words, timed_rate, warmed_up
from genbench.run.pipeline import stages
from genbench.run.writer import TooManyBroken, Writer

log = logging.getLogger(__name__)

LONG_RUN_S = 600
QUICK_LOAD_S = 30  # a model that loads and warms up within this is always unloaded for an early check
WORTH = 3  # a check that can only fail a run must be able to save this many times what it costs


def execute(folder: RunFolder, family: Family, timeout_s: float | None, fail_fast: bool = False) -> None:
    run, scores = gate_plan.as_last_scored(folder), folder.scores()
    if scores and derive.is_decided(folder) and not _lacking(folder, scores.samples):
        return
    # Resuming a run that has failed early finishes it.
    finishing = scores and scores.early and not fail_fast and _has_failed(folder, fail_fast)
    _forget_stale_scores(folder)
    stages.copy_recorded(folder)
    if not (finishing or folder.scores()) and _stops_early(folder, run, family, timeout_s, fail_fast):
        return
    if not run.imported:
        apart = run.traffic.rules == "mlperf" or run.links  # their timed outputs may not be the ones to keep
        _generate(folder, family, timeout_s, run.scored or ([] if apart else run.timed))
    if run.scored and not run.score_later and not derive.is_lost(folder) and not folder.scores():
        stages.score(folder, run, scoring.devices_for(run.settings.device))


def _forget_stale_scores(folder: RunFolder) -> None:
    """Delete early scores, and those that only say which outputs were damaged. The measurements stay."""
    if (scores := folder.scores()) and (scores.early or (scores.problems and not folder.run.imported)):
        (folder.path / "scores.json").unlink()


def early_checks(run: Run, fail_fast: bool) -> Iterator[tuple[list[int], bool]]:
    """Yield the samples of each check before the last, and whether the timing comes before it."""
    if not run.scored or run.score_later or run.imported or run.links or run.traffic.rules == "mlperf":
        return
    if not (run.timed or fail_fast):
        return
    first, timed, may_pass = PLANNED_COUNTS[0], set(run.timed), derive.stops_when_decided(run)
    # No cache may hold a timed input. Only a model that genbench itself loads is sure to start afresh.
    before = [] if run.settings.endpoint else run.fidelity
    before = [*before, *(index for index in run.scored if index not in timed)][:first]
    pays = len(timed) >= WORTH * first and not run.gate.max_memory_bytes
    if run.traffic.in_turns:  # a later turn holds the earlier ones
        before = []
    if (pays or (fail_fast and len(timed) > first)) and (len(before) == first or timed & set(before)):
        yield before, False
    else:
        before = []
    share = 1 if may_pass else 1 / 2 if fail_fast else 1 / (WORTH + 1)
    fewest = max(first, len({*timed, *before}))
    for count in (fewest, *(one for one in PLANNED_COUNTS if one > fewest)):
        if count < share * len(run.scored):
            yield run.scored[:count], True


def _stops_early(
    folder: RunFolder, run: Run, family: Family, timeout_s: float | None, fail_fast: bool
) -> bool:
    """Score ever more outputs, each time with the model unloaded, until the verdict is known."""
    for wanted, timed in early_checks(run, fail_fast):
        if len(folder.kept()) <= len(wanted):
            _generate(folder, family, timeout_s, wanted, timed, early=not fail_fast)
        if derive.is_lost(folder):
            return True
        if len(folder.kept()) > len(wanted):
            continue
        scoring.score(folder, run, scoring.devices_for(run.settings.device), early=wanted)
        if derive.is_decided(folder) or _has_failed(folder, fail_fast):
            return True
        _forget_stale_scores(folder)
        machine.release(run.settings.device)
        machine.reset_peak("cpu")  # so that the scoring models do not count in the peak of host memory
    return False


def _has_failed(folder: RunFolder, fail_fast: bool) -> bool:
    """Say whether the run may stop as failed. One that only misses a limit on speed or memory still wants scores."""
    limits = () if fail_fast else ("latency", "speed", "memory")
    return any(
        check.status == "missed" and check.name not in limits for check in derive.result(folder).checks
    )


def _generate(
    folder: RunFolder,
    family: Family,
    timeout_s: float | None,
    wanted: Sequence[int],
    timed: bool = True,
    early: bool = False,
) -> None:
    """Load the model if need be, finish the timing, and make those of the wanted outputs that are still lacking.

    `early` says that they are for an early check. If loading the model again would cost too much, all are made.
    """
    of_stages = stages.lacking(folder, wanted)
    if derive.is_lost(folder) or not (
        (timed and timing.is_due(folder)) or of_stages or _lacking(folder, wanted)
    ):
        return
    if of_stages:
        (folder.path / "scores.json").unlink(missing_ok=True)
    attempt = folder.history().attempts[-1]
    with suppress(TooManyBroken):
        try:
            with warmed_up(folder, family, timeout_s) as driver:
                if attempt.startup:  # the first load is the one that a user waits for
                    indexed = driver.startup if timing.is_due(folder) else attempt.startup
                    startup = attempt.startup.with_indexes_of(indexed)  # that the timing searches
                    folder.amend_last("attempts", startup=startup, warm_up_s=attempt.warm_up_s)
                else:
                    _project(folder, driver)
                if early and not _reloading_pays(folder, driver, len(wanted)):
                    wanted, timed = folder.run.scored, True
                if timed and timing.is_due(folder):
                    timing.carry_out(folder, driver)
                for _ in range(failures.TRIES):  # what is lacking after the first are requests that failed
                    _make(folder, driver, stages.lacking(folder, wanted))
                    with family.live():
                        _make(folder, driver, _lacking(folder, wanted))
        except InputError:
            timing.check_inputs(folder)  # one that was replaced may not even decode
            raise
        timing.check_inputs(folder)


def _reloading_pays(folder: RunFolder, driver: Driver, made: int) -> bool:
    run, reload_s = folder.run, (driver.startup.load_s or 0) + driver.warm_up_s
    rest_s = (len(run.scored) - made) * driver.sample_s(run.traffic)
    return reload_s <= max(QUICK_LOAD_S, rest_s / (1 if derive.stops_when_decided(run) else WORTH))


def _project(folder: RunFolder, driver: Driver) -> None:
    """Say how long a long run will take, and how to get an answer sooner."""
    run, each_s = folder.run, driver.sample_s(folder.run.traffic)
    count = len({*run.scored} - folder.kept().keys() | {*(run.timed if timing.is_due(folder) else ())})
    if (traffic := run.traffic).concurrency:
        count += 2 * traffic.concurrency  # those that fill the system, before and after
    work_s = (count + max(0, len(traffic.arrivals) - len(run.timed))) * each_s
    progress.confirm(seconds=max(work_s, traffic.replay.span_s if traffic.replay else 0))
    if traffic.replay and work_s > max(2 * traffic.replay.span_s, LONG_RUN_S):
        log.warning(
            "Going by the warm-up, these requests may take %s, so they will queue. To stop and replay fewer, "
            "press Ctrl-C and use --busiest.",
            duration_in_words(work_s),
        )
    elif traffic.rules != "mlperf" and not traffic.replay and count * each_s > LONG_RUN_S:
        log.info(
            "Going by the warm-up, these %d outputs will take %s %s. For the speed alone, --mode performance "
            "--samples 2 would take %s. Ctrl-C stops the run, and `genbench resume` goes on with it.",
            count,
            "up to" if derive.stops_when_decided(run) else "about",
            duration_in_words(count * each_s),
            duration_in_words(2 * each_s),
        )


def _lacking(folder: RunFolder, wanted: Sequence[int]) -> list[int]:
    """Return those whose output was never made, or is no longer as it was made, and that may still be tried."""
    run, kept, spent = folder.run, folder.kept(), failures.given_up(folder)
    return [
        index
        for index in wanted
        if index not in spent
        if index not in kept
        or folder.damage(kept[index])
        or (index in run.fidelity and scoring.raw_pixels(folder, kept[index]) is None)
    ]


def _make(folder: RunFolder, driver: Driver, indices: Sequence[int]) -> None:
    if not (lacking := sorted(indices)) or derive.is_lost(folder):
        return
    traffic = folder.run.traffic
    if traffic.rules != "mlperf" and traffic.scenario not in ("single-stream", "concurrency"):
        traffic = traffic.replace(scenario="offline")  # the same batches, without the waiting
    rate, may_fail = timed_rate(folder), failures.allowed(folder.run, len(folder.samples))
    samples = [folder.samples[index] for index in lacking]
    logs = timing.fresh_logs(folder, "accuracy") if traffic.by_loadgen else folder.path  # else there are none
    with (
        progress.task("Making the outputs to score", len(lacking)) as advance,
        closing(Writer(folder, driver.family.task, advance, may_fail=may_fail)) as writer,
    ):
        driver.test(samples, traffic, logs, writer, accuracy=True, rate=rate)
    writer.check()

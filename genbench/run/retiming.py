"""Times a run again while its speed check is in doubt, since a whole process may be faster or slower than the next."""

import logging
import shutil
from contextlib import closing

from genbench.core import children, progress
from genbench.core.errors import RunError
from genbench.core.records import SampleTimes
from genbench.core.result import Performance
from genbench.core.store import SCRATCH, RunFolder, read_record
from genbench.gate import derive, failures, speed
from genbench.models.base import Family
from genbench.run import timing
from genbench.run.driver import started, timed_rate
from genbench.run.writer import TooManyBroken, Writer

log = logging.getLogger(__name__)

COMMAND = "time-again"
MAX_PROCESSES = 8
MAX_PASSES = 3  # where no fresh process can be had, so that more would show little
BUDGET_S = 600  # for all the timings of an undecided check. A miss is timed again whatever that takes.
PART, TIMES = f".again{SCRATCH}", "times.json"


def is_due(folder: RunFolder) -> bool:
    """Say whether one more timing could change the verdict, and is worth its time."""
    history, limit = folder.history(), folder.run.gate.max_slowdown
    if limit is None or not history.timings or (again := history.timings[-1].again) is None:
        return False
    result = derive.result(folder)
    if not (result.baseline and (ends := result.baseline.slowdown_interval)):
        return False
    of_stages = {check.status for check in result.checks if check.name == "speed" and check.stage}
    if ends[1] <= limit and not of_stages:
        return False
    if any(check.status == "missed" and check.name != "speed" for check in result.checks):
        return False
    if not again and (of_stages or (result.baseline.slowdown or 0) > limit):
        return True
    setup, most = result.setup, MAX_PASSES if any(one.same_process for one in again) else MAX_PROCESSES
    each_s = sum(filter(None, (setup.load_s, setup.warm_up_s, result.performance.duration_s)))
    in_doubt = "undecided" in of_stages if of_stages else ends[0] <= limit
    return in_doubt and len(again) + 1 < most and (len(again) + 1) * each_s <= BUDGET_S


def carry_out(
    folder: RunFolder,
    family: Family,
    timeout_s: float | None,
    portable: bool = True,
    source: str | None = None,
) -> bool:
    """Add timings until none is due, and say whether any was.

    `portable`: another process can load the engine. `source`: the pipeline's file, as the user has just named it.
    """
    settings, added = folder.run.settings, False
    ranks = settings.workers * settings.ranks > 1  # which are new processes each time that they are loaded
    portable = portable and not settings.endpoint and not ranks
    while is_due(folder):
        count = len(derive.all_sample_times(folder))
        log.info(
            "The speed check is in doubt after %d timing%s, so the run is timed again.",
            count,
            "s" * (count > 1),
        )
        try:
            times = _in_fresh_process(folder, timeout_s, source) if portable else None
            if not times:
                portable = False
                times = time_here(folder, family, timeout_s).replace(same_process=not ranks)
        finally:
            shutil.rmtree(folder.path / PART, ignore_errors=True)
        folder.amend_last("timings", again=[*(folder.history().timings[-1].again or ()), times])
        added = True
    return added


def _in_fresh_process(folder: RunFolder, timeout_s: float | None, source: str | None) -> SampleTimes | None:
    flags = [f"--engine={folder.run.settings.engine}", *[f"--sample-timeout={timeout_s}"] * bool(timeout_s)]
    flags += [f"--pipeline={source}"] if source else []
    with progress.task("Timing it in a fresh process"):
        code = children.launch([COMMAND, *flags, "--quiet", "--", str(folder.path)])
    if code:  # the engine may have kept the device's memory in this one
        log.warning("A fresh process could not time the run, so this one times it again.")
        return None
    return read_record(folder.path / PART / TIMES, SampleTimes)


def time_here(folder: RunFolder, family: Family, timeout_s: float | None) -> SampleTimes:
    """Load the system and time it on varied inputs, in a scratch folder where the times are also saved."""
    run, part = folder.run, folder.part(PART)
    shutil.rmtree(part.path, ignore_errors=True)
    part.path.mkdir()
    with started(family, timeout_s) as driver:
        driver.warm_up([*folder.samples.values(), *run.resized_samples()])
        searched = run.traffic.scenario == "server" and not run.traffic.target_qps
        rate = timing.first_rate(part, driver).rate if searched else timed_rate(folder)
        pool, keep = timing.timed_pool(folder), run.traffic.rules != "mlperf"
        try:
            with (
                progress.task(
                    "Timing again", driver.expected_samples(len(pool), run.traffic, rate)
                ) as advance,
                closing(Writer(part, family.task, advance, 0, keep)) as writer,  # for the same load as before
            ):
                driver.test(pool, run.traffic, part.logs("performance"), writer, rate=rate, varied=True)
            writer.check()
        except TooManyBroken:
            pass
    if broken := [line for line in part.lines() if line.problem and not failures.is_excused(run, line)]:
        raise RunError(f"When the run was timed again, sample {broken[0].index} {broken[0].problem}.")
    times = speed.sample_times(run, part.lines(), Performance(target_qps=rate if searched else None))
    part.save(TIMES, times)
    return times

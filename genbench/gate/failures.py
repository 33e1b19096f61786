"""Requests that got no output: how they count in a run's figures, and whether its error rate allows them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from genbench.core.history import Finished
from genbench.core.limits import ERROR_RATE, amount
from genbench.core.records import Run
from genbench.core.result import Check
from genbench.core.store import RunFolder

TRIES = 3  # untimed, to make an output to score


def is_excused(run: Run, line: Finished) -> bool:
    """Say whether the line counts toward the error rate, and not as a broken output."""
    return line.failed and ERROR_RATE in run.traffic.limits


def allowed(run: Run, count: int) -> int:
    """Return how many of so many requests may fail."""
    return math.floor(round(run.traffic.limits.get(ERROR_RATE, 0) * count, 9))


def as_slowest(timed: Sequence[Finished]) -> list[Finished]:
    """Give each failed request the worst times of the run, so that failing quickly improves no figure."""
    if not any(line.failed for line in timed):
        return list(timed)
    names = {name for line in timed for name in line.times_s}
    times_s = {name: max(line.times_s.get(name, 0) for line in timed) for name in names}
    latency_s = max(line.latency_s or 0 for line in timed)
    return [line.replace(latency_s=latency_s, times_s=times_s) if line.failed else line for line in timed]


def _untimed(folder: RunFolder) -> Counter[int]:
    """Return how often each sample failed outside a timing."""
    lines = folder.lines() if ERROR_RATE in folder.run.traffic.limits else []
    return Counter(line.index for line in lines if line.failed and line.timing is None)


def given_up(folder: RunFolder) -> set[int]:
    """Return the samples that failed on every try, and so have no output to score."""
    spent = {index for index, count in _untimed(folder).items() if count >= TRIES}
    return spent and spent - folder.kept().keys()


def scorable(folder: RunFolder) -> Run:
    """Return the run as its checks on quality see it: as if the samples that were given up were not in its set."""
    run, lost = folder.run, given_up(folder)
    return run.replace(
        timed=[index for index in run.timed if index not in lost],
        scored=[index for index in run.scored if index not in lost],
        inputs=run.inputs.replace(size=run.inputs.size - len(lost)),
    )


def checks(folder: RunFolder) -> Iterator[Check]:
    """Check the timed requests, and then the untimed ones. Each is missed as soon as it cannot be met."""
    run, timings = folder.run, folder.history().timings
    if ERROR_RATE not in run.traffic.limits:
        return
    if timings:
        timed = [line for line in folder.lines() if line.timing == len(timings) - 1]
        count = timings[-1].samples or timings[-1].expected or len(timed)
        check = _check(run, sum(line.failed for line in timed), count, "timed requests")
        yield from [check] * (check.status == "missed" or timings[-1].samples is not None)
    check = _check(run, len(_untimed(folder)), len(folder.samples), "samples to score")
    yield from [check] * (check.status == "missed" or not run.timed)


def _check(run: Run, failed: int, count: int, kind: str) -> Check:
    met, limit = failed <= allowed(run, count), run.traffic.limits[ERROR_RATE]
    return Check(
        name="errors",
        status="met" if met else "missed",
        limit=ERROR_RATE,
        detail=f"{failed:,} of the {count:,} {kind} failed, which is {'within' if met else 'over'} the error rate "
        f"of {amount(ERROR_RATE, limit)}.",
        target=f"at most {amount(ERROR_RATE, limit)}",
        margin=limit - failed / max(count, 1),
        asked=True,
    )

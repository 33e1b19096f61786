"""The checks of a run's limits on times and memory, and which of its checks the user asked for."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from genbench.core import limits, stats
from genbench.core.history import Finished
from genbench.core.records import Run, Scores
from genbench.core.result import Check, Performance, Setup
from genbench.gate import checks, failures


def times(run: Run, timed: Sequence[Finished], measure: str, failed_s: float | None = None) -> list[float]:
    """Return a measure's value for each request that has one. A query of several samples counts by its worst."""
    worst: dict[int | None, float] = {}
    for place, line in enumerate(timed):
        if (seconds := failed_s if line.failed and failed_s else line.seconds(measure)) is not None:
            key = line.query if run.traffic.scenario == "multi-stream" else place
            worst[key] = max(seconds, worst.get(key, 0))
    return list(worst.values())


def figures(
    run: Run, timed: Sequence[Finished], stated: Performance | None = None
) -> dict[str, float | None]:
    """Return the figure that each limit on a time is set on, or None where that falls on a failed request.

    A failed request misses every limit. In a mean it counts as the bound or as the slowest request, whichever is
    more. Where none failed, a figure that the result has `stated` is the same one.
    """
    found, whole = dict[str, float | None](), not any(line.failed for line in timed)
    for name, bound_s in limits.on_times(run.traffic.limits).items():
        measure, statistic = limits.split(name)
        failed_s = max([bound_s, *times(run, timed, measure)]) if statistic == "mean" else math.inf
        if values := times(run, timed, measure, failed_s):
            same = getattr(getattr(stated, f"{measure}_s", None), statistic, None) if whole else None
            seconds = same or stats.statistic(values, statistic)
            found[name] = seconds if math.isfinite(seconds) else None
    return found


def missed(run: Run, found: dict[str, float | None] | None) -> list[str]:
    """Return the names of the limits that these `figures` are over."""
    return [name for name, one in (found or {}).items() if one is None or one > run.traffic.limits[name]]


def missed_by(run: Run, lines: Sequence[Finished]) -> list[str]:
    """Return the names of the limits that these requests miss. With no error rate, any failure misses that."""
    refused = sum(line.failed for line in lines) > failures.allowed(run, len(lines))
    return missed(run, figures(run, lines)) + [limits.ERROR_RATE] * refused


def share_within(run: Run, timed: Sequence[Finished]) -> float | None:
    """Return the share of the requests that succeeded within the time of every limit, whatever its statistic."""
    bounds = [(limits.split(name)[0], one) for name, one in limits.on_times(run.traffic.limits).items()]
    if not run.traffic.limits:
        return None
    return fmean(
        not line.problem and all((line.seconds(measure) or 0) <= bound_s for measure, bound_s in bounds)
        for line in timed
    )


def too_few(run: Run, timed: Sequence[Finished], found: Sequence[Check]) -> Iterator[str]:
    """Warn of each limit on a percentile that was met on fewer requests than could show that it holds."""
    for name in (check.limit for check in found if check.name == "latency" and check.status == "met"):
        measure, statistic = limits.split(name or "")
        if statistic.startswith("p"):
            share, count = float(statistic[1:]) / 100, len(times(run, timed, measure))
            if count < (needed := math.ceil(math.log(stats.EARLY_STOPPING_RISK) / math.log(share))):
                worst = ": it is simply the worst of them" * (int(count * share) == count - 1)
                yield (
                    f"The {limits.subject(name or '')} rests on only {count:,} request{'s' * (count > 1)}{worst}. "
                    f"To show with 99% confidence that its limit holds takes at least {needed:,}."
                )


def measured(run: Run, figures: Performance, setup: Setup) -> Iterator[Check]:
    for name, bound_s in limits.on_times(run.traffic.limits).items():
        subject, found = limits.subject(name), figures.limited or {}
        if name not in found:
            detail = f"No output had a {subject} to measure. Leave out that limit."
            yield Check(name="latency", status="undecided", detail=detail, limit=name)
        elif (seconds := found[name]) is None:
            detail = f"The {subject} is over the bound of {bound_s:g} s, since each failed request counts as a miss."
            yield Check(
                name="latency", status="missed", detail=detail, limit=name, target=f"at most {bound_s:g}"
            )
        else:
            yield checks.at_most("latency", subject, seconds, bound_s, "s").replace(limit=name)
    if limit := run.gate.max_memory_bytes:
        on_device = setup.peak_device_bytes is not None
        if peak := setup.peak_device_bytes if on_device else setup.peak_host_bytes:
            yield checks.at_most(
                "memory", f"peak {'device' if on_device else 'host'} memory", peak / 1e9, limit / 1e9, "GB"
            )
        else:
            detail = "The engine's memory on the device is not torch's, so it was not measured. Leave out --max-memory."
            yield Check(name="memory", status="undecided", detail=detail)


def with_asked(found: Sequence[Check], run: Run, scores: Scores | None, complete: bool) -> list[Check]:
    """Mark the checks that the user asked for. One that a finished run could not make is added as undecided."""
    named = scores and (scores.origin or run.origin) and (scores.baseline or run.baseline)
    # A baseline with no scores gates only speed, and the scores then hold the shipped baseline.
    against = "named" if named != run.shipped_baseline else "shipped" if run.baseline else None
    wanted: dict[Any, tuple[object, str]] = {
        "baseline": (named and against, "No score could be compared with the baseline's."),
        "speed": (run.gate.max_slowdown is not None, "No timing could be compared with the baseline's."),
        "memory": (run.gate.max_memory_bytes, "The memory was not measured."),
        # Server needs a bound even where nothing is timed.
        "latency": (
            limits.on_times(run.traffic.limits) and (run.timed or run.traffic.scenario != "server"),
            "Nothing was timed, so the latency was not checked. Leave out --mode accuracy or the bound.",
        ),
    }
    asked = {name: detail for name, (given, detail) in wanted.items() if given}
    # Doubt about the outputs is doubt about their scores.
    names = {*asked, "errors", *(["outputs"] if "baseline" in asked else [])}
    marked = [one.replace(asked=one.name in names and one.against in (None, against)) for one in found]
    if not complete or any(one.status == "missed" for one in found):
        return marked
    return marked + [
        Check(name=name, status="undecided", detail=detail, asked=True)
        for name, detail in asked.items()
        if not any(one.asked and one.name == name for one in marked)
    ]

"""The checks of a run's bounds on latency and memory, and which of its checks the user asked for."""

from collections.abc import Iterator, Sequence
from typing import Any

from genbench.core import limits, stats
from genbench.core.history import Finished
from genbench.core.records import Run, Scores
from genbench.core.result import Check, Performance, Setup
from genbench.gate import checks


def times(run: Run, timed: Sequence[Finished], measure: str) -> list[float]:
    """Return a measure's value for each request that has one. A query of several samples counts by its worst."""
    worst: dict[int | None, float] = {}
    for place, line in enumerate(timed):
        if (seconds := line.seconds(measure)) is not None:
            key = line.query if run.traffic.scenario == "multi-stream" else place
            worst[key] = max(seconds, worst.get(key, 0))
    return list(worst.values())


def figures(run: Run, timed: Sequence[Finished], performance: Performance) -> dict[str, float]:
    """Return the figure that each limit is set on. Where the result states that statistic, it is the same one."""
    found = {}
    for name in limits.on_times(run.traffic.limits):
        measure, statistic = limits.split(name)
        if values := times(run, timed, measure):
            stated = getattr(getattr(performance, f"{measure}_s"), statistic, None)
            found[name] = stated or stats.statistic(values, statistic)
    return found


def measured(run: Run, figures: Performance, setup: Setup) -> Iterator[Check]:
    for name, bound_s in limits.on_times(run.traffic.limits).items():
        if (seconds := (figures.limited or {}).get(name)) is None:
            detail = f"No output had a {limits.subject(name)} to measure. Leave out that limit."
            yield Check(name="latency", status="undecided", detail=detail)
        else:
            yield checks.at_most("latency", limits.subject(name), seconds, bound_s, "s")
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
            run.traffic.limits and (run.timed or run.traffic.scenario != "server"),
            "Nothing was timed, so the latency was not checked. Leave out --mode accuracy or the bound.",
        ),
    }
    asked = {name: detail for name, (given, detail) in wanted.items() if given}
    # Doubt about the outputs is doubt about their scores.
    names = {*asked, *(["outputs"] if "baseline" in asked else [])}
    marked = [one.replace(asked=one.name in names and one.against in (None, against)) for one in found]
    if not complete or any(one.status == "missed" for one in found):
        return marked
    return marked + [
        Check(name=name, status="undecided", detail=detail, asked=True)
        for name, detail in asked.items()
        if not any(one.asked and one.name == name for one in marked)
    ]

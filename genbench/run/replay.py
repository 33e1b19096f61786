"""Plans a replay: the stretch of a request log, and the sample that stands for each of its requests."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np

from genbench.core import traffic
from genbench.core.errors import InputError
from genbench.core.options import Options
from genbench.core.records import Arrival, Replay, Sample, SizeMatch
from genbench.run import selection
from genbench.run.driver import duration_in_words
from genbench.tasks.base import Task, json_digest

MAX_REQUESTS = 100_000
LONG_S = 3600
ALIKE = 1.1  # samples whose sizes are within this ratio take turns
UNCHANGED_SHARE = 0.1  # of the requests, at least, get a sample as it is, so that its output can be scored

Sizes = Mapping[str, float]


def plan(
    task: Task, name: str, samples: Sequence[Sample], options: Options
) -> tuple[Replay, list[Arrival], list[str]]:
    """Return what a run of the task `name` replays, its requests, and the warnings about them."""
    log = _stretch(name, options)
    due_s = np.round(log.times_s - log.times_s[0], 6).tolist()
    took, warnings = duration_in_words(due_s[-1]), list(log.warnings)
    if options.time_limit and options.time_limit < due_s[-1]:
        raise InputError(
            f"The replay takes {took}, which is over --time-limit, and `resume` would begin it again. "
            "Raise the limit, or replay less with --busiest."
        )
    if due_s[-1] > LONG_S and not options.busiest:
        warnings.append(
            f"This replay takes {took}. For its hardest part alone, add --busiest 10m. "
            "`genbench compare --traffic` simulates a whole log in seconds."
        )
    columns = {size: values.tolist() for size, values in log.sizes.items() if size != "service_s"}
    wanted = [
        {size: values[row] for size, values in columns.items() if values[row] > 0} for row in range(len(log))
    ]
    pool = [samples[index] for index in selection.first(selection.order(samples), options.samples)]
    sent = _samples_for(task, pool, wanted)
    arrivals = [
        Arrival(due_s=at, sample=sample.index, inputs=inputs)
        for at, (sample, inputs) in zip(due_s, sent, strict=True)
    ]
    given = [task.sizes(sample.with_inputs(**inputs) if inputs else sample) for sample, inputs in sent]
    replay = Replay(
        name=log.name,
        start=log.start.isoformat(timespec="seconds") if log.start else None,
        span_s=log.span_s,
        rate_scale=options.rate_scale or 1,
        requests=len(log),
        sha256=json_digest([one.model_dump() for one in arrivals]),
        sizes={size: match for size in columns if (match := _match(size, wanted, given))},
    )
    return replay, arrivals, warnings


def _stretch(name: str, options: Options) -> traffic.RequestLog:
    whole = traffic.read(str(options.traffic))
    try:
        log = whole.of(options.workload or name)
    except InputError as error:
        raise InputError(f"{error} The option for that is --workload.") from None
    if len(log) < len(whole):
        others = (
            f"{log.name}: {len(whole) - len(log):,} requests are of other workloads, and are not replayed."
        )
        log = replace(log, warnings=(*log.warnings, others))
    log = log.busiest(options.busiest) if options.busiest else log
    if len(log) > MAX_REQUESTS:
        raise InputError(
            f"That is {len(log):,} requests of {log.name}, and a replay takes up to {MAX_REQUESTS:,}. "
            "Choose a shorter stretch with --busiest, or simulate all of it with `genbench compare --traffic`."
        )
    return log.scaled(options.rate_scale or 1)


def _samples_for(
    task: Task, pool: Sequence[Sample], wanted: Sequence[Sizes]
) -> list[tuple[Sample, dict[str, Any]]]:
    """Return each request's sample, and the inputs that are changed to give it the logged size."""
    nearest = _nearest(task, pool, wanted)
    changed = {row for row, sample in enumerate(nearest) if task.resized(sample, wanted[row])}

    def distance(row: int) -> float:
        own = task.sizes(nearest[row])
        return sum(abs(math.log(value / own[size])) for size, value in wanted[row].items() if own.get(size))

    lacking = math.ceil(UNCHANGED_SHARE * len(wanted)) - (len(wanted) - len(changed))
    changed -= set(sorted(sorted(changed), key=distance)[: max(lacking, 0)])
    # A changed sample is never scored, so it is drawn from those that are also sent as they are.
    rows = [row for row in range(len(wanted)) if row not in changed]
    chosen = dict(zip(rows, _nearest(task, pool, [wanted[row] for row in rows]), strict=True))
    used, rows = list({sample.index: sample for sample in chosen.values()}.values()), sorted(changed)
    chosen |= zip(rows, _nearest(task, used, [wanted[row] for row in rows]), strict=True)
    return [
        (sample, task.resized(sample, wanted[row]) if row in changed else {})
        for row, sample in sorted(chosen.items())
    ]


def _nearest(task: Task, pool: Sequence[Sample], wanted: Sequence[Sizes]) -> list[Sample]:
    """Match by the first logged size in which the samples differ. Without one, the samples take turns."""
    own, logged = [task.sizes(sample) for sample in pool], {size for sizes in wanted for size in sizes}
    by = next((size for size in own[0] if size in logged and len({one[size] for one in own}) > 1), "")
    classes = defaultdict(list)
    for sample, sizes in zip(pool, own, strict=True):
        classes[round(math.log(sizes.get(by) or 1, ALIKE))].append(sample)
    turns, anyone = {step: cycle(members) for step, members in classes.items()}, cycle(pool)

    def near(value: float) -> Sample:
        exact = math.log(value, ALIKE)
        return next(turns[min(turns, key=lambda step: abs(step - exact))])

    return [near(sizes[by]) if by in sizes else next(anyone) for sizes in wanted]


def _match(size: str, wanted: Sequence[Sizes], given: Sequence[Sizes]) -> SizeMatch | None:
    pairs = [(one[size], other.get(size)) for one, other in zip(wanted, given, strict=True) if size in one]
    if not pairs:
        return None
    logged, known = fmean(value for value, _ in pairs), [(a, b) for a, b in pairs if b is not None]
    if not known:
        return SizeMatch(logged=logged)
    gap = fmean(abs(value - sent) for value, sent in known) / logged
    return SizeMatch(logged=logged, replayed=fmean(sent for _, sent in known), gap=gap)

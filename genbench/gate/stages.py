"""A pipeline's stages: each one's figures and checks, and what they say of the whole."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from genbench.core import stats
from genbench.core.history import Finished, Startup
from genbench.core.records import Run, SampleTimes, Scores, Stage
from genbench.core.result import Check, PipelineResult, StageResult
from genbench.gate import checks, quality, speed

MIN_SLOWDOWN_S = 0.002  # for one request; a smaller one may be the scheduler's
FULL_LOAD = 0.9  # the quantile of the requests in a stage at once that counts as its full load

Timings = tuple[Sequence[SampleTimes], Sequence[SampleTimes]]  # the run's, and its baseline's


def quality_checks(run: Run, scores: Scores) -> Iterator[Check]:
    """Yield one check for each stage, which stands for all of that stage's own."""
    for stage in run.links:
        own, part = scores.stages[stage.name], run.of_stage(stage)
        found = _own_checks(part, own)
        missed, undecided = (
            [one for one in found if one.status == status] for status in ("missed", "undecided")
        )
        if missed or checks.quality_is_vouched_for(found):
            status, shown = (
                ("missed", missed) if missed else ("met", [one for one in found if one.status == "met"])
            )
        elif not run.baseline:  # the verdict's own reason says what is lacking
            yield Check(
                name="stage", status="undecided", detail=quality.why_unchecked(part, own), stage=stage.name
            )
            continue
        else:
            status, shown = "undecided", undecided
        detail = next((one.detail for one in shown), quality.why_unchecked(part, own))
        lead = "got worse." if missed and missed[0].against == "named" else "failed." if missed else ""
        yield Check.model_validate(
            {
                "name": "stage",
                "status": status,
                "detail": f"Stage {stage.name}{f' {lead}' if lead else ':'} {detail}",
                "stage": stage.name,
                "asked": bool(run.baseline),
            }
        )


def _own_checks(part: Run, scores: Scores) -> list[Check]:
    if scores.problems:
        return [checks.outputs(scores.problems)]
    return list(quality.all_checks(part, scores, quality.accuracy(part, scores)))


def _of_stage(timings: Timings, name: str) -> Timings:
    ours, theirs = (
        [one.stages[name].replace(same_process=one.same_process) for one in side] for side in timings
    )
    return ours, theirs


def speed_checks(timings: Timings, limit: float) -> Iterator[Check]:
    """Yield a check for each stage that seems slower than the limit allows. The whole's check covers the others."""
    each = {name: _of_stage(timings, name) for name in timings[0][0].stages}
    slowdowns = {name: speed.slowdown(*both)[0] for name, both in each.items()}
    for name, both in each.items():
        after, before = (fmean(fmean(one.seconds) for one in side) for side in both)
        busy, was_busy = (fmean(one.stages_s["busy"] for one in side) for side in both)
        # When another stage gains, more requests share this one at once, and each takes longer for no fault of its own.
        excused = min(slowdowns.values()) < -limit and busy <= was_busy * (1 + limit)
        if slowdowns[name] > limit and after - before > MIN_SLOWDOWN_S and not excused:
            check = speed.check(*both, limit)
            lead = "got slower" if check.status == "missed" else "may have got slower"
            yield check.replace(stage=name, detail=f"Stage {name} {lead}. {check.detail}")


def _seconds_at_full_load(stage: Stage, spans: np.ndarray) -> float:
    """Return what each request adds to the stage's time when it has as many at once as it was seen to take."""
    middles, took = spans.mean(1), spans[:, 1] - spans[:, 0]
    begun, ended = (np.searchsorted(np.sort(ends), middles) for ends in spans.T)
    at_once = np.maximum(begun - ended, 1)
    full = int(np.quantile(at_once, FULL_LOAD, method="lower"))
    return float((took / np.maximum(at_once, stage.settings.workers))[at_once >= full].mean())


def _slowest(run: Run, seconds: Mapping[str, float]) -> tuple[float, list[str]]:
    """Return the seconds for each request of the stages that take longest, counting together those that take turns."""
    turns = {one.name: set(one.link.turns_on) if one.link else set() for one in run.links}
    groups = [[name] for name in turns]
    groups += [[name for name in turns if device in turns[name]] for device in set().union(*turns.values())]
    return max((sum(seconds[name] for name in group), group) for group in groups)


def results(
    run: Run, timed: Sequence[Finished], startup: Startup, scores: Scores | None, timings: Timings | None
) -> list[StageResult]:
    found, timed = [], [line for line in timed if line.stages]
    for stage in run.links:
        settings, loaded = stage.settings, startup.stages.get(stage.name, Startup())
        own = scores.stages.get(stage.name) if scores else None
        result = StageResult(
            name=stage.name,
            task=settings.workload,
            device=settings.endpoint or settings.device,
            load_s=loaded.load_s,
            ingestion=loaded.ingestion,
            memory_bytes=loaded.held_bytes,
            slowdown=speed.slowdown(*_of_stage(timings, stage.name))[0] if timings else None,
        )
        if own:
            part = run.of_stage(stage)
            result = result.replace(scores=quality.accuracy(part, own).scores, checks=_own_checks(part, own))
        if lines := [line.stages[stage.name] for line in timed]:
            spans = speed.stage_spans(timed, stage.name)
            result = result.replace(
                latency_s=stats.distribution([one.latency_s or 0 for one in lines]),
                wait_s=stats.distribution([one.wait_s for one in lines]),
                swaps=sum(one.swap_s > 0 for one in lines),
                swap_s=sum(one.swap_s for one in lines),
                busy_s=stats.covered(spans.tolist()),
                seconds_per_request=_seconds_at_full_load(stage, spans),
            )
        found.append(result)
    # A machine is paid for by the hour, so a stage's share of the cost is its share of the devices' time.
    costs = [
        0 if stage.settings.endpoint else (one.busy_s or 0) + one.swap_s
        for stage, one in zip(run.links, found, strict=True)
    ]
    costs = [
        cost * one.settings.workers * one.settings.ranks for cost, one in zip(costs, run.links, strict=True)
    ]
    return [
        one.replace(cost_share=cost / sum(costs) if cost else None)
        for one, cost in zip(found, costs, strict=True)
    ]


def whole(
    run: Run, timed: Sequence[Finished], stages: Sequence[StageResult], all_checks: Sequence[Check]
) -> PipelineResult:
    def inputs(indices: Sequence[int]) -> str | None:
        fed = {run.has_recorded(index) for index in indices}
        return (
            {frozenset([True]): "recorded", frozenset([False]): "live"}.get(frozenset(fed), "both")
            if fed
            else None
        )

    missed = {check.stage for check in all_checks if check.status == "missed"}
    fields: dict[str, object] = {
        "timed_inputs": inputs(run.timed),
        "stage_scores_inputs": inputs(run.scored),
        "final_scores_inputs": "live" if run.scored else None,
        "first_worse": next((one.name for one in stages if one.name in missed), None),
    }
    if timed := [line for line in timed if line.stages]:
        seconds = {one.name: (one.seconds_per_request or 0) + one.swap_s / len(timed) for one in stages}
        before, group = _slowest(run, seconds)
        name = max(group, key=seconds.__getitem__)
        alone_s = seconds[name] * next(one.settings.workers for one in run.links if one.name == name)
        # The new worker takes the share of the requests with which it finishes when the present ones do.
        taken = min(1, before / ((alone_s + seconds[name]) or 1))
        after, _ = _slowest(run, seconds | {name: seconds[name] * (1 - taken)})
        fields |= {
            "bottleneck": name,
            "worker_gain": before / after - 1 if after else 0,
            "remainder_s": fmean(map(_remainder_s, timed)),
        }
    return PipelineResult.model_validate(fields)


def _remainder_s(line: Finished) -> float:
    """Return the part of a request's latency in which it was in no stage, and waited for none."""
    starts = [(one.issued_s or 0, one) for one in line.stages.values()]
    inside = stats.covered([(start - one.wait_s, start + (one.latency_s or 0)) for start, one in starts])
    return max(0, (line.latency_s or 0) - inside)

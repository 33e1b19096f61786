"""Scores and targets to a verdict. Pure functions; docs/workloads.md gives the rules."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from genbench import metrics, stats
from genbench.records import Limits, Scores
from genbench.result import Check, Interval, Verdict

SMALLEST_SUBSET = 30
PROBLEMS_SHOWN = 3


def outputs(problems: Sequence[str], count: int = 0) -> Check:
    if not problems:
        return Check(name="outputs", status="met", detail=f"All {count:,} outputs are valid.")
    more = f"; and {len(problems) - PROBLEMS_SHOWN} more" if len(problems) > PROBLEMS_SHOWN else ""
    detail = f"Broken or missing outputs: {'; '.join(problems[:PROBLEMS_SHOWN])}{more}."
    return Check(name="outputs", status="missed", detail=detail)


def threshold(name: str, score: float | None, interval: Interval | None, limits: Limits) -> Check:
    low = -math.inf if limits.min is None else limits.min
    high = math.inf if limits.max is None else limits.max
    if limits.min is None or limits.max is None:
        target = f"at least {low:.6g}" if limits.max is None else f"at most {high:.6g}"
    else:
        target = f"{low:.6g} to {high:.6g}"
    if score is None:
        return Check(
            name="threshold", status="missed", score=name, target=target, detail=f"There is no {name}."
        )
    margin = min(score - low, high - score)
    return Check(
        name="threshold",
        status="met" if margin >= 0 else "missed",
        detail=f"{name} {score:.6g} {'meets' if margin >= 0 else 'misses'} the threshold, {target}.",
        score=name,
        target=target,
        margin=margin,
        within_noise=interval is not None and any(interval[0] < end < interval[1] for end in (low, high)),
    )


def baseline(scores: Scores, earlier: Scores, groups: Mapping[int, str], set_size: int) -> list[Check]:
    """Compare on the samples that both runs scored, resampled together so that their difficulty cancels."""
    shared = sorted(set(scores.samples) & set(earlier.samples))
    ours, theirs = stats.Table(scores.tallies, shared), stats.Table(earlier.tallies, shared)
    names = [name for name in ours.columns if name in theirs.columns and metrics.find(name).tolerance]
    if not names or len(shared) < min(SMALLEST_SUBSET, set_size):
        detail = (
            f"{len(shared)} samples are too few to compare with the baseline: use {SMALLEST_SUBSET} or more."
        )
        return [Check(name="baseline", status="undecided", detail=detail)]
    strata = [groups[index] for index in shared]
    return [
        Check(name="baseline", status="undecided", score=name, detail="FID compares only on equal sets.")
        if metrics.find(name).needs_reference and set(scores.samples) != set(earlier.samples)
        else _paired(name, ours, theirs, strata)
        for name in names
    ]


def _paired(name: str, ours: stats.Table, theirs: stats.Table, strata: Sequence[str]) -> Check:
    metric = metrics.find(name)
    sign = 1 if metric.higher_is_better else -1
    factor = 1 - sign * (metric.tolerance or 0)

    def bar(score: np.ndarray | float) -> np.ndarray:
        return score + (factor - 1) * np.abs(score)  # word accuracy can be negative

    def slack(counts: np.ndarray) -> np.ndarray:
        return sign * (ours.resampled(name, counts) - bar(theirs.resampled(name, counts)))

    score, limit = ours.score(name), float(bar(theirs.score(name)))
    margin = sign * (score - limit)
    low, high = stats.bootstrap(strata, slack) or (-math.inf, math.inf)
    target = f"at {'least' if sign > 0 else 'most'} {limit:.5g}"
    words = {
        "met": "is within the baseline's limit",
        "missed": "is beyond the baseline's limit",
        "undecided": "is beyond the baseline's limit, but there are too few samples to be sure",
    }
    status = "met" if margin >= 0 else "missed" if high < 0 else "undecided"
    return Check.model_validate(
        {
            "name": "baseline",
            "status": status,
            "detail": f"{metric.label} {score:.5g} {words[status]} ({target}, on {ours.size} samples).",
            "score": name,
            "target": target,
            "margin": margin,
            "within_noise": low < 0 < high,
        }
    )


def fidelity(lowest_db: float, bar_db: float) -> Check:
    met = lowest_db >= bar_db
    return Check(
        name="fidelity",
        status="met" if met else "missed",
        detail=f"The pixels {'match' if met else 'differ from'} the stock pipeline's: {lowest_db:.1f} dB PSNR, "
        f"where at least {bar_db:g} is needed.",
        target=f"at least {bar_db:g}",
        margin=lowest_db - bar_db,
    )


def latency(p99_s: float, bound_s: float) -> Check:
    met = p99_s <= bound_s
    return Check(
        name="latency",
        status="met" if met else "missed",
        detail=f"The p99 latency, {p99_s:.3g} s, is {'within' if met else 'over'} the bound of {bound_s:g} s.",
        target=f"at most {bound_s:g}",
        margin=bound_s - p99_s,
    )


def verdict(checks: Sequence[Check], complete: bool) -> Verdict:
    def met(name: str) -> bool:
        return {check.status for check in checks if check.name == name} == {"met"}

    if any(check.status == "missed" for check in checks):
        return "fail"
    if not complete:
        return "incomplete"
    return "pass" if met("threshold") or met("baseline") or met("fidelity") else "ungated"

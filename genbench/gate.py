"""Scores and targets to a verdict. Pure functions; docs/workloads.md gives the rules."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from genbench import stats
from genbench.records import Limits, Scores
from genbench.result import Check, Interval, Verdict

# The bar, as a multiple of the baseline's score. CLIP's and FID's are the half-widths of MLPerf's windows.
BASELINE_FACTORS = {"vbench": 0.99, "word_accuracy": 0.99, "clip": 0.998, "fid": 1.02}
SMALLEST_SUBSET = 30
PROBLEMS_SHOWN = 3


def outputs(problems: Sequence[str]) -> Check:
    if not problems:
        return Check(name="outputs", status="met", detail="Every output is sound.")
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
    names = [name for name in BASELINE_FACTORS if name in ours.columns and name in theirs.columns]
    if not names and ours.dimensions and "vbench" not in earlier.tallies:
        names = ["vbench"]  # prompts with no annotations: the mean of the dimensions that they have
    if not names or len(shared) < min(SMALLEST_SUBSET, set_size):
        detail = (
            f"{len(shared)} samples are too few to compare with the baseline: use {SMALLEST_SUBSET} or more."
        )
        return [Check(name="baseline", status="undecided", detail=detail)]
    strata = [groups[index] for index in shared]
    return [
        Check(name="baseline", status="undecided", score=name, detail="FID compares only on equal sets.")
        if name == "fid" and set(scores.samples) != set(earlier.samples)
        else _paired(name, ours, theirs, strata)
        for name in names
    ]


def _paired(name: str, ours: stats.Table, theirs: stats.Table, strata: Sequence[str]) -> Check:
    factor, sign = BASELINE_FACTORS[name], -1 if name in stats.LOWER_IS_BETTER else 1

    def bar(score: np.ndarray | float) -> np.ndarray:
        return score + (factor - 1) * np.abs(score)  # word accuracy can be negative

    def slack(counts: np.ndarray) -> np.ndarray:
        return sign * (ours.resampled(name, counts) - bar(theirs.resampled(name, counts)))

    score, limit = ours.score(name), float(bar(theirs.score(name)))
    margin = sign * (score - limit)
    low, high = stats.bootstrap(strata, slack) or (-math.inf, math.inf)
    target = f"at {'least' if sign > 0 else 'most'} {limit:.5g}"
    label = name if name in ours.columns else "The mean of the dimensions"
    words = {
        "met": "meets the baseline's bar",
        "missed": "misses the baseline's bar",
        "undecided": "is short of the baseline's bar by less than the noise",
    }
    status = "met" if margin >= 0 else "missed" if high < 0 else "undecided"
    return Check.model_validate(
        {
            "name": "baseline",
            "status": status,
            "detail": f"{label} {score:.5g} {words[status]} ({target}, on {ours.size} samples).",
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

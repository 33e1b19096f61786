"""Scores and limits to checks, and checks to a verdict. Pure functions; docs/gate.md gives the rules."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from genbench import metrics
from genbench.core import stats
from genbench.core.quantities import ALL_METRICS
from genbench.core.records import Bounds, Scores
from genbench.core.result import Check, Interval, Verdict
from genbench.gate import statistics
from genbench.gate.scores import ScoreTable
from genbench.metrics.alignment import chance_limit
from genbench.metrics.statistics import STATISTICS

Status = Literal["met", "missed", "undecided"]

MIN_SUBSET = 30  # of a larger set, for a pass
MIN_FOR_CEILINGS = 8
PROBLEMS_SHOWN = 3
# The counts of samples at which a run may be judged before its last. The first can only fail it.
PLANNED_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048)
# The chances of a wrong answer, for one metric: at the last count, and at each planned one before it.
FALSE_FAIL_RISK, SEEDED_FALSE_FAIL_RISK, EARLY_FALSE_FAIL_RISK = 0.004, 0.0005, 0.0001
FALSE_PASS_RISK, EARLY_FALSE_PASS_RISK = 0.0125, 0.002
CLOSE = 0.2  # a `stats.movement` under this is that of another dtype or kernel, and not of another seed
UNMOVED = 0.02  # the same for a `seeds_show_in`. A random voice moves its pace by 0.1 to 0.2
ALLOWED_ERRORS = 2.9  # standard errors of the difference between seeds, by which a tolerance is widened
WIDEST = 0.15  # of the baseline's score
CONTENT = "alignment"  # is scored only by a real model, so with the picture statistics it can give a pass
NO_REAL_SCORES = (
    "The scoring models have random weights, so nothing has looked at what the outputs show. For a pass, score both "
    "runs with --alignment-model, or with a profile that has real scoring models."
)
CLEARLY_WORSE = 3  # tolerances: a pass needs evidence that the loss is less than this
# A loss of over GROSS_TOLERANCES, and over the metric's gross_loss, is not put down to a small sample.
# That holds unless it is within GROSS_NOISE standard errors, as the samples that gained show them.
GROSS_TOLERANCES = 5
GROSS_NOISE, SEEDED_GROSS_NOISE = 3, 6
PLAINLY_ALIGNED = 0.8  # an early check fails only what is surely under this share, and no better than chance


@dataclass(frozen=True)
class Context:
    """What the gate must know of a run, besides its scores."""

    set_size: int
    timed: Sequence[int] = ()
    clusters: Mapping[int, int] = field(default_factory=dict)  # the prompt of each sample that is a repeat
    tolerances: Mapping[str, float] = field(default_factory=dict)
    # Only a named baseline can vouch for it, so a pass needs the picture statistics.
    users_model: bool = False
    random_scoring: bool = False  # and its scoring models have random weights, so a pass needs alignment too

    def tolerance(self, name: str) -> float | None:
        """The share of a baseline's score that may be lost, or None if the metric is not compared."""
        if name not in self.tolerances and any(
            metrics.find(one).replaces == name for one in self.tolerances.keys() - {ALL_METRICS}
        ):
            return None
        own = metrics.find(name).tolerance
        default = own and self.tolerances.get(ALL_METRICS, own)
        return self.tolerances.get(
            name, self.tolerances.get(metrics.find(name).stands_in_for or name, default)
        )

    def is_given(self, name: str) -> bool:
        """Whether the user set the metric's tolerance, which is then exact."""
        return bool(self.tolerances.keys() & {name, metrics.find(name).stands_in_for, ALL_METRICS})

    def clusters_of(self, indices: Sequence[int]) -> list[int]:
        return [self.clusters.get(index, index) for index in indices]


def outputs(problems: Sequence[str], count: int = 0) -> Check:
    if not problems:
        detail = "The one output is valid." if count == 1 else f"All {count:,} outputs are valid."
        return Check(name="outputs", status="met", detail=detail)
    more = f"; and {len(problems) - PROBLEMS_SHOWN} more" if len(problems) > PROBLEMS_SHOWN else ""
    detail = f"Broken or missing outputs: {'; '.join(problems[:PROBLEMS_SHOWN])}{more}."
    return Check(name="outputs", status="missed", detail=detail)


def threshold(name: str, score: float | None, interval: Interval | None, limits: Bounds) -> Check:
    """MLPerf's rule: the score itself decides, whatever its noise."""
    metric = metrics.find(name)
    low = -math.inf if limits.min is None else limits.min
    high = math.inf if limits.max is None else limits.max
    if limits.min is None or limits.max is None:
        target = f"at least {low:.6g}" if limits.max is None else f"at most {high:.6g}"
    else:
        target = f"{low:.6g} to {high:.6g}"
    if score is None:
        return Check(
            name="threshold", status="missed", score=name, target=target, detail=f"There is no {name} score."
        )
    margin = min(score - low, high - score)
    return Check(
        name="threshold",
        status="met" if margin >= 0 else "missed",
        detail=f"{metric.label} is {score:.6g}{metric.unit}, which {'meets' if margin >= 0 else 'misses'} the "
        f"threshold of {target}.",
        score=name,
        target=target,
        margin=margin,
        within_noise=interval is not None and any(interval[0] < end < interval[1] for end in (low, high)),
    )


def honest(
    name: str, score: float | None, interval: Interval | None, limits: Bounds, cause: str
) -> list[Check]:
    """Fail a score that is surely outside the range of honest models. Being inside it vouches for nothing."""
    if (
        score is None
        or (check := threshold(name, score, interval, limits)).status == "met"
        or check.within_noise
    ):
        return []
    return [check.replace(detail=f"{check.detail} {cause}.")]


def early_thresholds(scores: Scores, target: Mapping[str, Bounds], context: Context) -> list[Check]:
    """The thresholds that a subset already shows the whole set will miss."""
    table, missed = ScoreTable(scores.per_sample, scores.samples), []
    for name, limits in target.items():
        if name in table.columns and not metrics.find(name).needs_reference:
            check = threshold(name, table.score(name), None, limits)
            reach = stats.reach(
                table.influence(name), EARLY_FALSE_FAIL_RISK, context.clusters_of(scores.samples)
            )
            missed += [check] if (check.margin or 0) < -reach - _unseen(table, name) else []
    return missed


def _unseen(table: ScoreTable, name: str) -> float:
    """Return what a score could still gain in the parts that are 0 in every sample so far.

    A part such as VBench's scene is often 0, so a few samples can show no spread where the whole set has much.
    """
    parts = table.parts.get(name, [])
    counts = [(table.columns[part][:, 1] > 0).sum() for part in parts if not table.columns[part][:, 0].any()]
    # The highest share of ones that could give so many zeros in a row.
    return float(sum(100 * (1 - EARLY_FALSE_FAIL_RISK ** (1 / count)) / len(parts) for count in counts))


def baseline(scores: Scores, earlier: Scores, context: Context) -> list[Check]:
    """Compare on the samples that both runs scored, sample by sample, so that their difficulty cancels.

    Scores of one of the PLANNED_COUNTS may be `early`. A check is then met or missed only on stronger evidence, so
    that a run may stop at the first count that gives a verdict. A pass needs every timed sample among them.
    The picture statistics give one check, for ALL_STATISTICS, or else one for each of the worst that are missed.
    """
    scores, earlier = metrics.paired(scores, earlier)
    shared = sorted(set(scores.samples) & set(earlier.samples))
    ours, theirs = ScoreTable(scores.per_sample, shared), ScoreTable(earlier.per_sample, shared)
    names = [name for name in ours.columns if name in theirs.columns and context.tolerance(name) is not None]
    if context.random_scoring and CONTENT in names:
        names = [name for name in names if not metrics.find(name).sufficient]
    changes = statistics.changes(scores, earlier, context.clusters, context.tolerances)
    if not names and not changes:
        return [_undecided("The baseline has no score for these samples.")]
    checks = statistics.checks(changes, len(shared), context.set_size) if changes else []
    for name in names:
        if not metrics.find(name).needs_reference or set(scores.samples) == set(earlier.samples):
            checks.append(_paired(name, ours, theirs, context.clusters_of(shared), context, scores.early))
        elif not changes or name in context.tolerances:
            detail = (
                f"{metrics.find(name).label} compares only equal sets, and the baseline scored {len(earlier.samples)} "
                f"samples where this run scored {len(scores.samples)}. Score the same samples in both."
            )
            checks.append(_undecided(detail, name))
    if gap := coverage_gap(scores.samples, earlier.samples, context):
        checks = [
            one if one.status == "missed" else one.replace(status="undecided", detail=gap) for one in checks
        ]
    if context.random_scoring and CONTENT not in names:
        checks.append(_undecided(NO_REAL_SCORES))
    elif context.users_model and not changes and scores.per_sample.keys() & STATISTICS.keys():
        detail = "The baseline has no picture statistics. Add them with `genbench score BASELINE`."
        checks.append(_undecided(detail, metrics.ALL_STATISTICS))
    return checks


def _undecided(detail: str, score: str | None = None) -> Check:
    return Check(name="baseline", status="undecided", detail=detail, score=score)


def coverage_gap(scored: Sequence[int], covered: Sequence[int], context: Context) -> str | None:
    """Say why a baseline that covers these samples cannot give the run a pass, if it cannot."""
    needed, kind = (context.timed, "timed") if context.timed else (scored, "scored")
    if outside := len(set(needed) - set(covered)):
        return (
            f"{outside} of the {len(needed)} {kind} samples lie outside the baseline, which covers {len(covered)}. "
            f"To extend it, make it again with --mode accuracy --samples {len(needed)}, or with no --samples."
        )
    if unscored := len(set(context.timed) - set(scored)):
        return f"{unscored} of the {len(context.timed)} timed samples have not been scored. Score them all."
    if (shared := len(set(scored) & set(covered))) < (fewest := min(MIN_SUBSET, context.set_size)):
        return (
            f"{shared} samples are too few to compare with the baseline. Score {fewest} or more in both runs."
        )
    return None


def _paired(
    name: str, ours: ScoreTable, theirs: ScoreTable, clusters: Sequence[int], context: Context, early: bool
) -> Check:
    metric, score, before = metrics.find(name), ours.score(name), theirs.score(name)
    sign = 1 if (score <= before if metric.two_sided else metric.higher_is_better) else -1
    least = (context.tolerance(name) or 0) * abs(before)  # word accuracy can be negative
    loss = sign * (before - score)
    widened = metric.seeded and not context.is_given(name) and not _are_close(name, ours, theirs)
    allowed, unexplained = _allowance(name, ours, theirs, clusters, least) if widened else (least, None)
    clearly_worse, limit = CLEARLY_WORSE * allowed, before - sign * allowed
    influence = ours.influence(name) - theirs.influence(name) * (1 - sign * least / before if before else 1)
    gains = np.maximum(sign * (ours.shares(name) - theirs.shares(name)), 0)
    fail_risk = EARLY_FALSE_FAIL_RISK if early else SEEDED_FALSE_FAIL_RISK if widened else FALSE_FAIL_RISK
    pass_risk = EARLY_FALSE_PASS_RISK if early else FALSE_PASS_RISK

    def reach(risk: float) -> float:
        return stats.reach(influence, risk, clusters) if loss or influence.any() else 0

    # Noise goes both ways, so the samples that gained measure it without being swayed by a few ruined ones.
    noise = (SEEDED_GROSS_NOISE if widened else GROSS_NOISE) * math.sqrt(2 * np.square(gains).sum())
    gross = not early and loss > max(GROSS_TOLERANCES * least, metric.gross_loss * abs(before), noise)

    def shown(value: float) -> str:
        also = f" ({100 - value:.3g}% {metric.complement})" if metric.complement else ""
        return f"{value:.5g}{metric.unit}{also}"

    side = "below" if score < limit else "above" if score > limit else "at"
    fact = f"{metric.label} is {shown(score)}, {side} the limit of {shown(limit)}"
    decided = f"{fact}. The baseline has {shown(before)} on the same {ours.size} samples"
    status: Status
    if gross or (loss - reach(fail_risk) > least and loss > allowed):
        status, detail = "missed", f"{decided}."
    elif unexplained and loss <= allowed:
        status = "undecided"
        detail = f"{fact}, but {unexplained} fell by more than seeds explain. Score about {2 * ours.size:,}."
    elif loss <= allowed and loss + reach(pass_risk) <= clearly_worse:
        ruled_out = max(0, round(loss + reach(pass_risk), 9))
        bound = (
            f"a loss of over {ruled_out:.2g}{' points' * (metric.unit == '%')}" if ruled_out else "any loss"
        )
        status, detail = "met", f"{decided}, which rules out {bound}."
    else:
        # A loss beyond the limit must be shown to be real, and one within it to be short of clearly worse.
        ratio = (
            reach(fail_risk) / max(loss - least, allowed / 2, math.ulp(1))
            if loss > allowed
            else reach(pass_risk) / ((clearly_worse - loss) or math.nan)
        )
        enough = 100 * max(loss, (loss + reach(pass_risk)) / CLEARLY_WORSE) / (abs(before) or math.nan)
        other = (
            f", or accept a larger loss with --tolerance {name}={math.ceil(11 * enough) / 10:g}%"
            if enough < 50
            else ""
        )
        status, detail = "undecided", f"{fact}, but {_too_few(ours.size, ratio, context.set_size)}{other}."
    return Check(
        name="baseline",
        status=status,
        detail=detail,
        score=name,
        target=f"at {'least' if sign > 0 else 'most'} {limit:.5g}",
        margin=allowed - loss,
        within_noise=status != "missed" and not widened and abs(allowed - loss) < reach(FALSE_PASS_RISK),
    )


def _are_close(name: str, ours: ScoreTable, theirs: ScoreTable) -> bool:
    """Whether the typical sample moved by far less than the samples differ, as with another dtype but not seed."""

    def movement(part: str) -> float:
        both = (ours.columns[part][:, 1] > 0) & (theirs.columns[part][:, 1] > 0)
        after, before = (np.divide(*table.columns[part][both].T) for table in (ours, theirs))
        return stats.movement(after, before)

    if (other := metrics.find(name).seeds_show_in) and other in ours.columns.keys() & theirs.columns.keys():
        return movement(other) < UNMOVED
    return bool(np.mean([movement(part) for part in ours.parts.get(name, [name])]) < CLOSE)


def _allowance(
    name: str, ours: ScoreTable, theirs: ScoreTable, clusters: Sequence[int], least: float
) -> tuple[float, str | None]:
    """Return the loss that other seeds explain, and the part of the score, if any, whose own loss they do not.

    The noise of one part is no excuse for the loss of another.
    """
    prompts = len(set(clusters))
    errors = ALLOWED_ERRORS * min(1, prompts / MIN_SUBSET) ** 0.5

    def explained(part: str) -> float:
        error = stats.standard_error(ours.influence(part) - theirs.influence(part), clusters)
        return errors * error if prompts > 1 else 0

    parts = ours.parts.get(name, [])
    excess = {part: max(0, theirs.score(part) - ours.score(part) - explained(part)) for part in parts}
    too_much = parts and 100 * np.mean(list(excess.values())) > least
    allowed = max(least, min(math.hypot(least, explained(name)), WIDEST * abs(theirs.score(name))))
    return allowed, metrics.find(max(parts, key=excess.__getitem__)).label.lower() if too_much else None


def _too_few(count: int, ratio: float, set_size: int) -> str:
    """`ratio` is the noise over what it must shrink to. It shrinks with the root of the count."""
    needed = max(count * ratio**2, 1.2 * count) if math.isfinite(ratio) else max(MIN_SUBSET, 2 * count)
    step = 10 ** max(1, int(math.log10(needed)) - 1)
    rounded = math.ceil(needed / step) * step
    more = f" (the set has {set_size:,}, so add inputs)" if rounded > set_size else ""
    return f"{count} samples are too few to be sure. Score about {rounded:,}{more}"


def ceilings(values: Mapping[str, float], count: int) -> list[Check]:
    """The faults that are too common for any honest model. A few samples cannot show that."""
    found = (
        threshold(name, values[name], None, Bounds(max=metric.ceiling))
        for name, metric in metrics.METRICS.items()
        if name in values and metric.ceiling and count >= MIN_FOR_CEILINGS
    )
    return [check for check in found if check.status == "missed"]


def alignment(scores: Scores, context: Context) -> list[Check]:
    """Whether outputs match their own prompts better than chance. There is no check with too few prompts."""
    table = ScoreTable(scores.per_sample, scores.samples)
    if "prompt_match" not in table.columns:
        return []
    share, count = table.score("prompt_match"), round(table.columns["prompt_match"][:, 1].sum())
    limit = chance_limit(count)
    reach = stats.reach(
        table.influence("prompt_match"), EARLY_FALSE_FAIL_RISK, context.clusters_of(scores.samples)
    )
    if scores.early and share + reach > PLAINLY_ALIGNED:
        return []
    finding = "follow their prompts" if share > limit else "match their own prompts no better than chance"
    detail = f"The outputs {finding}: an output's own prompt beats {share:.0%} of the other {count - 1}."
    return [
        Check(
            name="alignment",
            status="met" if share > limit else "missed",
            detail=detail
            + ("" if share > limit else " Check that each is made from, and saved under, its prompt."),
            score="prompt_match",
            target=f"over {limit:.3g}",
            margin=share - limit,
        )
    ]


def fidelity(lowest_db: float, limit_db: float) -> Check:
    met = lowest_db >= limit_db
    return Check(
        name="fidelity",
        status="met" if met else "missed",
        detail=f"The pixels {'match' if met else 'differ from'} the stock pipeline's: {lowest_db:.1f} dB PSNR, "
        f"where at least {limit_db:g} is needed.",
        target=f"at least {limit_db:g}",
        margin=lowest_db - limit_db,
    )


def at_most(name: Literal["latency", "memory"], subject: str, value: float, limit: float, unit: str) -> Check:
    met = value <= limit
    return Check(
        name=name,
        status="met" if met else "missed",
        detail=f"The {subject}, {value:.3g} {unit}, is {'within' if met else 'over'} the bound of {limit:g} {unit}.",
        target=f"at most {limit:g}",
        margin=limit - value,
    )


def quality_is_vouched_for(checks: Sequence[Check]) -> bool:
    """Whether the threshold, one baseline or fidelity is met whole, by metrics that can give a pass."""
    if any(check.name == "stage" and check.status != "met" for check in checks):
        return False
    sources = defaultdict(list)
    for check in checks:
        if check.name in ("threshold", "baseline", "fidelity"):
            sources[check.name, check.against].append(check)
    return any(
        all(check.status == "met" for check in source)
        and (
            any(check.score is None or metrics.find(check.score).sufficient for check in source)
            or {CONTENT, metrics.ALL_STATISTICS} <= {check.score for check in source}
        )
        for source in sources.values()
    )


def verdict(checks: Sequence[Check], complete: bool) -> Verdict:
    if any(check.status == "missed" for check in checks):
        return "fail"
    if not complete:
        return "incomplete"
    in_doubt = any(
        check.status == "undecided" and check.name in ("outputs", "speed", "memory") for check in checks
    )
    return "pass" if quality_is_vouched_for(checks) and not in_doubt else "ungated"

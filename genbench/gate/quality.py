"""A run's scores to its accuracy figures and its checks on quality."""

from collections.abc import Iterator, Mapping
from functools import partial

from genbench import metrics, tasks
from genbench.core import stats
from genbench.core.records import Run, Scores
from genbench.core.result import RANDOM_SCORING_NOTE, Accuracy, Check
from genbench.gate import checks
from genbench.gate.scores import ScoreTable, worst

WORST_SHOWN = 5


def context(run: Run, tolerances: Mapping[str, float]) -> checks.Context:
    clusters = {sample.index: sample.repeat_of for sample in run.samples if sample.repeat_of is not None}
    run = run.final
    stage, settings = run.stages[0], run.settings
    # A pipeline gives genbench's own random-weight model other inputs than its shipped baseline's.
    is_mini = stage.link and not (settings.model or settings.user_engine or settings.endpoint)
    users_model = not (run.target or run.fidelity or run.shipped_baseline or is_mini)
    random_scoring = users_model and run.scoring.judges != "mlperf"
    return checks.Context(run.inputs.size, run.timed, clusters, tolerances, users_model, random_scoring)


def accuracy(run: Run, scores: Scores) -> Accuracy:
    table, groups = (
        ScoreTable(scores.per_sample, scores.samples),
        {one.index: one.group for one in run.samples},
    )
    strata, clusters = (
        [groups[index] for index in scores.samples],
        context(run, {}).clusters_of(scores.samples),
    )
    resampled = stats.bootstrap_each(
        strata, [partial(table.resampled, name) for name in table.columns], clusters
    )
    values: dict[str, int | float] = {name: table.score(name) for name in table.columns}
    intervals = {}
    for (name, column), interval in zip(table.columns.items(), resampled, strict=True):
        if counts := metrics.find(name).counts:
            amount, weight = column.sum(axis=0)
            values |= dict(zip(counts, (round(amount / 100), round(weight)), strict=True))
        # An interval of no width is honest only where several samples agree.
        agreed = not table.influence(name).any() and (column[:, 1] > 0).sum() > 1
        if interval and (interval[0] < interval[1] or agreed):
            intervals[name] = interval
    return Accuracy(
        samples=len(scores.samples),
        scores=values or None,
        intervals=intervals or None,
        worst={
            name: worst(name, scores.per_sample[name])[:WORST_SHOWN]
            for name in table.columns
            if name not in table.parts
        },
        fidelity_db=min(scores.fidelity_db.values(), default=None),
        judges=scores.judges,
        note=None if run.scoring.judges == "mlperf" else RANDOM_SCORING_NOTE,
    )


def scoring_difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    """Return the key in which two runs were scored too differently to compare, if there is one."""
    # The two VBench scorers agree. A metric that only one run has is simply not compared.
    keys = sorted((theirs.keys() & ours.keys()) - {"scorer"})
    return next((key for key in keys if theirs[key] != ours[key]), None)


def baselines(run: Run, scores: Scores) -> dict[str, Scores]:
    """Return the baselines that apply: a named one adds to the shipped one."""
    named, shipped = scores.baseline or run.baseline, run.shipped_baseline
    both = {"named": None if named == shipped else named, "shipped": shipped}
    return {
        kind: one for kind, one in both.items() if one and not scoring_difference(one.judges, scores.judges)
    }


def all_checks(run: Run, scores: Scores, figures: Accuracy) -> Iterator[Check]:
    rules, earlier = context(run, scores.tolerances), baselines(run, scores)
    values, intervals = figures.scores or {}, figures.intervals or {}
    whole = len(scores.samples) == run.inputs.size
    if scores.early:
        yield from checks.early_thresholds(scores, run.target, rules)
    else:
        limits = (run.target if whole else {}) | (run.gate.similarity if "named" in earlier else {})
        yield from (
            checks.threshold(name, values.get(name), intervals.get(name), one) for name, one in limits.items()
        )
        for name, (bounds, cause) in tasks.create(run.settings).honest_scores().items():
            yield from checks.honest(name, values.get(name), intervals.get(name), bounds, cause)
    for kind, baseline in earlier.items():
        yield from (check.replace(against=kind) for check in checks.baseline(scores, baseline, rules))
    if not run.target:  # which alone decides: MLPerf's own model often loops
        yield from checks.ceilings(values, len(scores.samples))
    yield from checks.alignment(scores, rules)
    if figures.fidelity_db is not None and run.profile.fidelity_db is not None:
        check = checks.fidelity(figures.fidelity_db, run.profile.fidelity_db)
        unchecked = (run.target and not whole) or any(
            set(one.samples) != set(scores.samples) for one in earlier.values()
        )
        if check.status == "met" and run.timed and unchecked:
            detail = (
                f"Fidelity looks at {len(scores.fidelity_db)} outputs, so it cannot stand in for a check that lacks "
                "samples. A run with --mode both makes all that its gate needs."
            )
            check = check.replace(status="undecided", detail=detail)
        yield check


def why_unchecked(run: Run, scores: Scores | None) -> str:
    if run.random_weights:
        return "The weights are random, so there is no quality to check."
    if scores is None:
        return "The outputs were not scored. `genbench score RUN` scores those that were kept."
    if run.target and len(scores.samples) < run.inputs.size:
        return (
            f"The threshold holds for all {run.inputs.size} samples, and {len(scores.samples)} were scored. "
            "Score them all, or pass an earlier run as --baseline."
        )
    if not scores.per_sample:
        return "There is no score to gate: the inputs have no transcripts, or are too few."
    return (
        "There is no threshold or baseline that can vouch for this model on these inputs. To make a baseline, run "
        "this on a setup that you trust, then pass that run as --baseline."
    )

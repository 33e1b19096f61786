"""Plans a run's gate: how it is scored, its limits and baselines, and whether anything could give it a pass."""

import logging
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from genbench import metrics, tasks
from genbench.core import assets, progress, quantities
from genbench.core.errors import BrokenOutput, InputError
from genbench.core.options import Options, ScoringOptions
from genbench.core.records import (
    AssetRecord,
    BaselineRun,
    Gate,
    Inputs,
    Profile,
    Run,
    Sample,
    Scores,
    Scoring,
    Traffic,
)
from genbench.core.store import BaselineOutputs, RunFolder, read_record
from genbench.gate import changes, checks, derive, quality, speed
from genbench.metrics import vbench
from genbench.metrics.base import Checker
from genbench.run.resolve import from_profile
from genbench.tasks import TASKS
from genbench.tasks.base import Task

log = logging.getLogger(__name__)

NO_REAL_MODEL = (
    "No real scoring model will see what the outputs show, so the run can fail but not pass. Name one with "
    "--alignment-model."
)


def scoring(profile: Profile, options: Options, inputs: Inputs, samples: Sequence[Sample]) -> Scoring:
    """Return how a run is scored. A metric that the profile sets a limit on is scored besides the task's own."""
    names = [*profile.metrics, *profile.target]
    for name in names:
        metrics.find(name)
    chosen = Scoring(
        **options.values(ScoringOptions),
        judges=profile.judges,
        metrics=tuple(dict.fromkeys(names)),
        own_transcripts=inputs.official is None,
    )
    return for_samples(chosen, profile, samples)


def for_samples(chosen: Scoring, profile: Profile, samples: Sequence[Sample]) -> Scoring:
    """Add the metrics that the task finds for these samples, such as alignment with their prompts."""
    if chosen.alignment_model and (folder := Path(chosen.alignment_model).expanduser()).is_dir():
        chosen = chosen.replace(alignment_model=str(folder.resolve()))
    reads_prompts = bool(chosen.alignment_model) or chosen.judges == "mlperf"
    further = TASKS[profile.workload](profile.generation).further_metrics(samples, reads_prompts)
    return chosen.replace(metrics=tuple(dict.fromkeys([*chosen.metrics, *further])))


def checkers_of(task: Task, chosen: Scoring) -> list[Checker]:
    return [one for one in metrics.of_task(task, chosen) if one.name not in chosen.left_out]


def fetch_scoring(run: Run, device: str | None = None) -> tuple[Run, list[str]]:
    """Fetch the scoring models, and give the baseline any score that it lacks. Return the run, and warnings.

    Where the picture statistics remain, a scoring model that cannot be used is left out, unless a threshold or
    the user asks for it.
    """
    if not (scored := set(run.scored)) or run.score_later:
        return run, []
    task, samples = tasks.create(run.settings), [one for one in run.samples if one.index in scored]
    optional = metrics.ALL_STATISTICS in task.default_metrics and not run.target
    optional &= run.traffic.rules != "mlperf" and run.scoring.scorer == "native"
    records: dict[str, AssetRecord] = {}
    reasons: dict[str, str] = {}
    for checker in metrics.of_task(task, run.scoring):
        try:
            _check_size(checker, run, samples)
            records |= checker.prepare(samples)
        except InputError as error:
            if not optional or (checker.name == checks.CONTENT and run.scoring.alignment_model):
                raise
            # Without an HTTP library's words.
            reasons[checker.name] = re.sub(r" \(.*\)(?=\. )", "", str(error))
    run = run.with_stage(scoring=run.scoring.replace(left_out=tuple(reasons)))
    if run.baseline and run.origin and run.baseline != run.shipped_baseline:
        wanted, device = checkers_of(task, run.scoring), device or run.settings.device
        run = run.replace(baseline=_completed(Path(run.origin.folder), run.baseline, wanted, device))
    warnings = []
    if reasons:
        rest = "The gate uses the picture statistics and alignment." if _sees_content(run) else NO_REAL_MODEL
        warnings.append(
            f"Not scored: {', '.join(reasons)}. {next(iter(reasons.values())).rstrip('.')}. {rest}"
        )
    return run.replace(assets=run.assets | records), warnings


def _check_size(checker: Checker, run: Run, samples: Sequence[Sample]) -> None:
    if isinstance(checker, vbench.VBenchChecker) and not run.target:
        least = import_module(vbench.SCORING_MODELS[checker.models]).MIN_SIDE
        if min(side for one in samples for side in run.settings.generation.size(one)) < least:
            raise InputError(f"VBench needs {least} pixels on each side. Give a larger --width and --height.")


def _sees_content(run: Run) -> bool:
    """Say whether anything with real weights, or a true answer, will score what the outputs hold."""
    if quality.context(run, {}).random_scoring:
        return bool(run.scoring.alignment_model)
    modules = {type(one).__module__ for one in checkers_of(tasks.create(run.settings), run.scoring)}
    return any(
        metric.module in modules and (metric.sufficient or name == checks.CONTENT)
        for name, metric in metrics.METRICS.items()
    )


def as_last_scored(folder: RunFolder) -> Run:
    """Return the run with the baseline and the tolerances of its scores, which `genbench score` may have replaced."""
    run = folder.run
    if not (scores := folder.scores()) or folder.scores_were_edited():
        return run
    return run.replace(
        baseline=scores.baseline or run.baseline,
        origin=scores.origin or run.origin,
        gate=run.gate.replace(tolerances=scores.tolerances),
    )


def limits(profile: Profile, options: Options) -> Gate:
    """Return a run's limits. A profile's hold only where they can be checked, so that it can also make a baseline."""
    timed = options.mode != "accuracy"
    slowdown = from_profile(profile, "max_slowdown", quantities.share) if options.baseline and timed else None
    memory = from_profile(profile, "max_memory", quantities.size) if timed and not options.endpoint else None
    return Gate(
        tolerances=options.tolerance or {},
        max_slowdown=slowdown if options.max_slowdown is None else options.max_slowdown,
        max_memory_bytes=options.max_memory or memory,
        similarity={name: one for name, one in profile.target.items() if not metrics.find(name).module},
    )


def check_tolerances(run: Run) -> None:
    if (tolerances := run.gate.tolerances) and not run.baselines:
        raise InputError(
            "--tolerance is the loss allowed against a baseline, and this run has none. Add --baseline."
        )
    scored_by = [
        name
        for one in run.stages
        for name in (*TASKS[one.settings.workload].default_metrics, *one.scoring.metrics)
    ]
    modules = {metrics.find(name).module for name in scored_by} - {None}
    known = [name for name, metric in metrics.METRICS.items() if metric.module in modules]
    for name in tolerances.keys() - {*known, quantities.ALL_METRICS}:
        raise InputError(
            f"--tolerance names {name!r}, which this run does not score. Use one of {', '.join(known)}."
        )


def nothing_to_score(run: Run) -> str | None:
    if (
        run.scored
        and "sameness" not in run.scoring.metrics
        and not any(sample.prompt or sample.reference for sample in run.samples)
    ):
        return (
            f"{run.inputs.name} has no transcripts, so nothing will be scored. To check quality, put each clip's true "
            "transcript beside it."
        )
    return None


def why_no_pass(run: Run) -> str | None:
    """Say why the run could not pass however good its outputs, if the plan already shows that."""
    if run.random_weights:
        return quality.why_unchecked(run, None)
    if not run.scored or run.score_later:
        return "The outputs will not be scored. Leave out --mode performance and --score-later."
    if reason := nothing_to_score(run):
        return reason
    if not _sees_content(run):
        return NO_REAL_MODEL
    gaps = [checks.coverage_gap(run.scored, one.samples, quality.context(run, {})) for one in run.baselines]
    threshold = any(metrics.find(name).sufficient for name in run.target)
    whole = len(run.scored) == run.inputs.size
    if (threshold and whole) or None in gaps or (run.fidelity and not (run.timed and gaps)):
        return None
    if threshold:
        return f"The threshold holds for all {run.inputs.size} samples. Leave out --samples."
    unit = TASKS[run.settings.workload].unit
    return next(
        iter(gaps),
        f"There is no threshold for this model and these {unit}s. Name a run that you trust with --baseline.",
    )


def identity(checkers: Sequence[Checker]) -> dict[str, str]:
    return {key: value for checker in checkers for key, value in checker.identity.items()}


def scoring_difference(baseline: Scores, checkers: Sequence[Checker]) -> str | None:
    """Say why scores by these checkers could not be compared with the baseline's."""
    key = quality.scoring_difference(baseline.judges, ours := identity(checkers))
    return key and f"was scored with {key} {baseline.judges[key]}, and this run with {ours[key]}"


def shipped_baseline(profile: Profile, inputs: Inputs, checkers: Sequence[Checker]) -> Scores | None:
    """Return the profile's baseline, if it has one for these inputs and scoring models."""
    if not profile.baseline:
        return None
    if not (path := assets.bundled(f"results/baselines/{profile.baseline}.json")).is_file():
        raise InputError(f"genbench ships no baseline {profile.baseline!r}. Take it out of the profile.")
    scores = read_record(path, Scores)
    return None if scores.inputs != inputs.digest or scoring_difference(scores, checkers) else scores


def named_baseline(
    path: Path, task: Task, inputs: Inputs, chosen: Scoring, speed_gated: Traffic | None
) -> tuple[Scores | None, BaselineRun]:
    """Read a baseline, or raise InputError. `speed_gated` is the run's traffic if its speed is to be gated."""
    folder = RunFolder(path)
    history, scores = folder.history(), folder.scores()
    if history.run_sha256 != folder.identity() or folder.scores_were_edited():
        raise InputError(
            f"The baseline {path} was edited after its run. `genbench verify` says how; use a whole copy."
        )
    if (TASKS[folder.run.settings.workload], folder.run.inputs.digest) != (type(task), inputs.digest):
        stages = ", or with other stages" if folder.run.links else ""
        raise InputError(
            f"The baseline {path} was made from other inputs than {inputs.name}{stages}. Make one with the same."
        )
    if derive.result(folder).verdict == "fail":
        raise InputError(f"The baseline {path} failed its own gate. Use a run that did not.")
    origin = BaselineRun(
        folder=str(path.resolve()),
        facts=changes.facts(folder.run, history),
        sample_times=derive.sample_times(folder),
    )
    if speed_gated:
        _check_timings(origin, speed_gated)
    if scores is None or not scores.per_sample or (scores.early and not derive.is_decided(folder)):
        if speed_gated:
            log.info("The baseline has no scores, so only its speed is compared.")
            return None, origin
        verb = "score" if derive.outputs_are_made(folder, history) else "resume"
        raise InputError(f"The baseline {path} has no final scores. Run `genbench {verb} {path}` first.")
    checkers = metrics.of_task(task, chosen)
    was_random = folder.run.scoring.judges != "mlperf" and chosen.judges == "mlperf"
    if was_random or quality.scoring_difference(scores.judges, identity(checkers)) == "normaliser":
        # `fetch_scoring` then scores its saved outputs as this run's will be.
        scores = _without(scores, [one for one in checkers if scoring_difference(scores, [one])])
    if reason := scoring_difference(scores, checkers):
        raise InputError(f"The baseline {path} {reason}. Score it as this run is scored.")
    return scores.replace(baseline=None, origin=None), origin


def _without(scores: Scores, checkers: Sequence[Checker]) -> Scores:
    modules, keys = {type(one).__module__ for one in checkers}, identity(checkers)
    return scores.replace(
        per_sample={
            name: one for name, one in scores.per_sample.items() if metrics.find(name).module not in modules
        },
        judges={key: value for key, value in scores.judges.items() if key not in keys},
    )


def _check_timings(origin: BaselineRun, traffic: Traffic) -> None:
    if origin.sample_times is None:
        raise InputError(
            f"The baseline {origin.folder} has no timings for --max-slowdown. Make one with --mode both."
        )
    ours = {"--scenario": traffic.scenario, **speed.load_of(traffic)}
    theirs = {"--scenario": origin.sample_times.scenario, **origin.sample_times.load}
    for flag in ours | theirs:
        if theirs.get(flag) != (value := ours.get(flag)):
            raise InputError(
                f"The baseline {origin.folder} was timed with {flag} {theirs.get(flag)}, and this run has {value}. "
                "--max-slowdown needs the same in both."
            )


def with_statistics(folder: RunFolder) -> Scores | None:
    """Return a run's scores, with the picture statistics of its saved outputs if it was scored without them.

    This imports no torch, and does not change the folder.
    """
    if not (scores := folder.scores()) or not scores.per_sample:
        return scores
    run = folder.run
    names = {metrics.ALL_STATISTICS} & set(TASKS[run.settings.workload].default_metrics)
    return _completed(
        folder.path, scores, metrics.checkers(names, run.settings.generation, run.scoring), "cpu"
    )


def _completed(path: Path, scores: Scores, wanted: Sequence[Checker], device: str) -> Scores:
    """Add the scores that an earlier run lacks, from its saved outputs. If those are gone, say so and add none."""
    modules = {metrics.find(name).module for name in scores.per_sample}
    if not (lacking := [one for one in wanted if type(one).__module__ not in modules]):
        return scores
    source = BaselineOutputs(BaselineRun(folder=str(path), facts={}, sample_times=None), scores)
    try:
        paths = [source.path(index) for index in scores.samples]
        samples = [source.folder.samples[index] for index in scores.samples]
        for checker in lacking:
            found = {}
            with progress.task(f"Scoring {checker.name} of {path.name}", len(paths)) as advance:
                for index, measurement in checker.measure(list(zip(samples, paths, strict=True)), device):
                    if isinstance(measurement, BrokenOutput):
                        raise measurement
                    found[index] = measurement
                    advance(1)
            scores = scores.replace(
                per_sample=scores.per_sample | checker.summarise(samples, found),
                judges=scores.judges | checker.identity,
            )
    except BrokenOutput as error:
        gap = f"{path} lacks scores ({', '.join(one.name for one in lacking)}) that its outputs cannot give: {error}."
        if not scores.per_sample:
            raise InputError(f"{gap} Make a new baseline.") from None
        log.warning("%s Only the scores that it has are compared.", gap)
    return scores

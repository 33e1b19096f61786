"""The steps from a stage's options to its record, which a run of one task, a pipeline and `score` all take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from genbench import metrics, tasks
from genbench.core import store
from genbench.core.errors import InputError
from genbench.core.limits import ERROR_RATE
from genbench.core.options import Options
from genbench.core.records import (
    BaselineRun,
    Deviation,
    Inputs,
    Machine,
    Profile,
    Run,
    Scores,
    Scoring,
    Settings,
    Stage,
    Traffic,
)
from genbench.models.base import Family
from genbench.models.user import UserCode
from genbench.run import (
    baselines,
    conversations,
    deviations,
    gate_plan,
    model_choice,
    remote,
    replay,
    resolve,
    selection,
)
from genbench.run.model_choice import Choice
from genbench.tasks.base import InputSet, Task

FIDELITY_SAMPLES = 4
ROUNDS = 4  # of --concurrency requests that are timed by default: the fewest that give an interval


@dataclass(frozen=True)
class Plan:
    run: Run
    family: Family
    path: Path
    # Each stage of a pipeline as a run, or else the run itself.
    parts: Sequence[tuple[Run, Family, Options]] = ()


@dataclass(frozen=True)
class Draft:
    """A stage as its options ask for it, with its inputs and its baseline read. No model has been looked at."""

    options: Options
    here: Machine
    profile: Profile
    settings: Settings
    traffic: Traffic
    given: InputSet
    inputs: Inputs
    scoring: Scoring
    baseline: Scores | None
    origin: BaselineRun | None


@dataclass(frozen=True)
class PlannedStage:
    """A stage's record and its model, with what the run's record says of them."""

    stage: Stage
    choice: Choice
    deviations: list[Deviation]
    warnings: list[str]
    system: dict[str, Any] | None = None  # the user's description of an endpoint's server


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_folder(options: Options, name: str) -> Path:
    store.check_unused(path := options.output or store.new_path(name))
    return path


def read_draft(
    profile: Profile, settings: Settings, traffic: Traffic, options: Options, here: Machine
) -> Draft:
    task, limits = tasks.create(settings), gate_plan.limits(profile, options)
    given, inputs = selection.load(task, profile, options, settings.seed)
    scoring = gate_plan.scoring(profile, options, inputs, given.samples)
    at_once = options.batch_size or (task.requests_at_once if options.endpoint else settings.batch_size)
    traffic = conversations.plan(traffic, given.samples, options, at_once)
    traffic, given = with_replay(task, profile.workload, traffic, given, options)
    baseline, origin = None, None
    if options.baseline:
        speed_gated = None if limits.max_slowdown is None else traffic
        baseline, origin = baselines.read(options.baseline, task, inputs, scoring, speed_gated)
    return Draft(options, here, profile, settings, traffic, given, inputs, scoring, baseline, origin)


def with_replay(
    task: Task, name: str, traffic: Traffic, given: InputSet, options: Options
) -> tuple[Traffic, InputSet]:
    """Return the traffic with the requests of --traffic, and the inputs with any warnings about those."""
    if not options.traffic:
        return traffic, given
    stretch, arrivals, warnings = replay.plan(task, name, given.samples, options)
    warned = replace(given, warnings=(*given.warnings, *warnings))
    return traffic.replace(replay=stretch, arrivals=arrivals), warned


def plan_stage(draft: Draft, code: UserCode | None = None) -> PlannedStage:
    """Examine a stage's server, or fit its model to this machine."""
    options, profile = draft.options, draft.profile
    wanted = resolve.for_inputs(draft.settings, draft.inputs, options)
    wanted = wanted.replace(survives_errors=ERROR_RATE in draft.traffic.limits or None)
    if not options.endpoint:
        choice = model_choice.choose(wanted, profile, options, draft.here, code)
        declared = deviations.of_declared(choice.family.settings, profile, options.declare or ())
        return PlannedStage(stage_of(draft, choice), choice, declared, choice.warnings)
    server = remote.examine(wanted, profile, draft.traffic, options, draft.given.samples)
    choice = model_choice.choose(server.settings, profile, options, draft.here, code)
    return PlannedStage(
        stage_of(draft, choice), choice, server.deviations, server.warnings + choice.warnings, server.system
    )


def stage_of(draft: Draft, choice: Choice) -> Stage:
    """Return a stage's record. The profile's target holds only for its own model on its own inputs."""
    profile = draft.profile
    suits = choice.own_model or choice.family.task.target_suits_any_model
    applies = suits and selection.are_own(profile, draft.inputs)
    target = {name: one for name, one in profile.target.items() if applies and metrics.find(name).module}
    return Stage(
        name=profile.workload,
        profile=profile,
        settings=choice.family.settings,
        scoring=draft.scoring,
        target=target,
    )


def record(draft: Draft, planned: PlannedStage, command: str, imported: bool = False) -> Run:
    """Return the record of a run of this stage, still without the hashes of its model and its scoring models."""
    options, profile, inputs = draft.options, draft.profile, draft.inputs
    stage, choice, settings = planned.stage, planned.choice, planned.stage.settings
    # A user's engine cannot be the random-weight model that a shipped baseline was made with.
    as_shipped = choice.own_model and not (settings.user_engine and profile.model is None)
    checkers = metrics.of_task(choice.family.task, stage.scoring)
    shipped = gate_plan.shipped_baseline(profile, inputs, checkers) if as_shipped else None
    if (
        shipped
        and shipped.texts
        and ("model" in settings.unknown or settings.generation != profile.generation)
    ):
        shipped = None  # another model, or other settings, may rightly write other words
    timed, scored = counts(draft, bool(stage.target), [one for one in (draft.baseline, shipped) if one])
    samples = [draft.given.samples[index] for index in sorted({*timed, *scored})]
    mlperf_model = choice.own_model and deviations.is_benchmark_model(profile)
    comparable = choice.same_architecture and not options.random_weights and not settings.user_engine
    run = Run(
        created=now(),
        command=command,
        stages=[stage],
        traffic=draft.traffic,
        imported=imported,
        random_weights=options.random_weights,
        mlperf_model=mlperf_model,
        score_later=options.score_later,
        machine=draft.here,
        system=planned.system,
        assets=draft.given.assets,
        deviations=deviations.of_task(settings, mlperf_model, inputs, stage.scoring, samples)
        + planned.deviations
        + ([] if imported else deviations.of_method(settings, draft.traffic, len(timed))),
        warnings=[*draft.given.warnings, *planned.warnings],
        fidelity=(scored or timed)[:FIDELITY_SAMPLES]
        if comparable and profile.fidelity_db is not None
        else [],
        inputs=inputs,
        timed=timed,
        scored=scored,
        samples=samples,
        baseline=draft.baseline,
        origin=draft.origin,
        shipped_baseline=shipped,
        gate=gate_plan.limits(profile, options),
        labels=options.label or {},
        declared=list(options.declare or ()),
        copy_inputs=options.copy_inputs,
    )
    gate_plan.check_tolerances(run)
    return run


def counts(draft: Draft, target: bool, earlier: Sequence[Scores]) -> tuple[list[int], list[int]]:
    """Return the samples to time and those to score."""
    options, profile, traffic, order = (
        draft.options,
        draft.profile,
        draft.traffic,
        selection.order(draft.given.samples),
    )
    chosen = selection.first(order, options.samples)
    if options.mode == "accuracy":
        return [], chosen
    usual = max(profile.samples, ROUNDS * (traffic.concurrency or 0))
    if traffic.in_turns:
        usual = conversations.turns_in((draft.given.samples[index] for index in order), usual)
    count = len(order) if traffic.rules == "mlperf" else options.samples or min(usual, len(order))
    if traffic.scenario == "multi-stream" and traffic.rules != "mlperf":
        each = traffic.samples_per_query
        if count < each or (options.samples and count % each):
            raise InputError(
                f"{count} samples do not fill queries of {each}. Change --samples or --samples-per-query."
            )
        count -= count % each
    timed = list(dict.fromkeys(one.sample for one in traffic.arrivals if not one.inputs)) or order[:count]
    if options.mode == "performance" or options.random_weights:
        return timed, []
    if options.only_samples:
        return timed, timed
    wanted = set(order) if target else {*timed, *(index for one in earlier for index in one.samples)}
    return timed, [index for index in dict.fromkeys([*timed, *order]) if index in wanted]

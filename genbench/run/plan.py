"""From options to a run's record. All that the run will need at its end is fetched and checked first.

Options are resolved here, once. The phases that follow take the record.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from genbench import metrics, tasks
from genbench.core import cold_start, store
from genbench.core.errors import InputError
from genbench.core.limits import ERROR_RATE
from genbench.core.names import PIPELINE
from genbench.core.options import Options
from genbench.core.records import (
    AssetRecord,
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
from genbench.hardware import machine
from genbench.metrics import similarity
from genbench.models.base import Family
from genbench.models.user import UserCode
from genbench.report import banner
from genbench.run import (
    baselines,
    conversations,
    deviations,
    exchange,
    forecast,
    gate_plan,
    memory,
    model_choice,
    remote,
    replay,
    resolve,
    selection,
)
from genbench.run.model_choice import Choice
from genbench.tasks.base import InputSet, Task
from genbench.tasks.pixels import PixelTask

log = logging.getLogger(__name__)

FIDELITY_SAMPLES = 4
ROUNDS = 4  # of --concurrency requests that are timed by default: the fewest that give an interval
AUDIO_BYTES_PER_S = 64_000  # as float32


@dataclass(frozen=True)
class Plan:
    run: Run
    family: Family
    path: Path
    parts: Sequence[
        tuple[Run, Family, Options]
    ] = ()  # each stage of a pipeline as a run, or else the run itself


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


def make(
    name: str,
    options: Options,
    command: str,
    code: UserCode | None = None,
    announce: bool = True,
    fetch: bool = True,
) -> Plan:
    """Plan a run of one task. `code` is the engine where it was given as a function, and not by its name.

    Without `fetch`, the model and the scoring models are left alone, and the plan only shows what would be run.
    """
    resolve.check_options(name, options)
    if name == PIPELINE:
        from genbench.run.pipeline import plan as pipeline_plan

        made = pipeline_plan.make(options, command)
    else:
        made = _of_one_task(name, options, command, code)
    for part, _, own in made.parts:
        _check_can_pass(part, own)
    if not fetch:
        return made
    if announce:
        banner.announce(made.run, made.path)
    for part, family, _ in made.parts:
        _check_room(part, family, made.path)
    with cold_start.uncounted():
        forecast.confirm_download(made.parts)
    run = _joined(made.run, [_fetched(*part) for part in made.parts])
    for warning in run.warnings:
        log.warning("%s", warning)
    if not run.settings.endpoint and (unusable := machine.unusable_gpu(options.device, run.machine)):
        run = run.replace(warnings=[unusable, *run.warnings])  # it was shown when the device was chosen
    return replace(made, run=run)


def _of_one_task(name: str, options: Options, command: str, code: UserCode | None) -> Plan:
    code, here = code or model_choice.user_code(options), machine.describe()
    profile = model_choice.choose_profile(
        name, options, here, device := machine.choose_device(options.device, here)
    )
    path, wanted = new_folder(options, f"{name}-{profile.name}"), resolve.settings(profile, options, device)
    traffic = resolve.traffic(profile, options)
    if not (options.endpoint or options.model or options.prompts or options.dataset):
        # The model may not fit, and the inputs may be a download.
        model_choice.choose(wanted, profile, options, here, code)
    draft = read_draft(profile, wanted, traffic, options, here)
    planned = plan_stage(draft, code)
    run, family = record(draft, planned, command), planned.choice.family
    if not run.settings.endpoint:
        family.check_samples([*run.samples, *run.resized_samples()])
    return Plan(run, family, path, [(run, family, options)])


def _fetched(run: Run, family: Family, options: Options) -> Run:
    """Fetch the model and the scoring models of a run or a stage. Return it with their hashes, and any warnings."""
    with cold_start.uncounted():
        run, unscored = gate_plan.fetch_scoring(run)
    _check_can_pass(run, options, *unscored)
    records = dict(run.assets)
    warnings = [*run.warnings, *unscored, *filter(None, [gate_plan.nothing_to_score(run)])]
    if not run.settings.endpoint:
        records |= family.prepare()
        warnings += family.remarks(run.samples)
    return run.replace(assets=records, warnings=warnings)


def _joined(run: Run, parts: Sequence[Run]) -> Run:
    """Return a pipeline with what was fetched for each of its stages. Any other run is its one part."""
    if not run.links:
        return parts[0]
    named = {part.stages[0].name: part for part in parts}
    theirs = {name: part.baseline for name, part in named.items() if part.baseline}
    return run.replace(
        stages=[*(part.stages[0] for part in parts), run.stages[-1].replace(scoring=parts[-1].scoring)],
        assets=run.assets
        | {f"{key} of {name}": one for name, part in named.items() for key, one in part.assets.items()},
        warnings=run.warnings + [f"{name}: {text}" for name, part in named.items() for text in part.warnings],
        baseline=run.baseline and run.baseline.replace(stages=theirs),
    )


def _check_can_pass(run: Run, options: Options, *causes: str) -> None:
    if options.require_pass and (reason := gate_plan.why_no_pass(run)):
        raise InputError(
            f"--require-pass was given, but this run could not pass. {' '.join(causes) or reason}"
        )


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


def prepare_scoring(run: Run) -> dict[str, AssetRecord]:
    """Fetch the scoring models that the run will use, and return their hashes."""
    records = {
        f"{key} of {stage.name}": one
        for stage in run.links
        for key, one in prepare_scoring(run.of_stage(stage)).items()
    }
    if not run.links and (scored := set(run.scored)) and not run.score_later:
        for checker in gate_plan.checkers_of(tasks.create(run.settings), run.scoring):
            records |= checker.prepare([sample for sample in run.samples if sample.index in scored])
    return records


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


def _check_room(run: Run, family: Family, path: Path) -> None:
    outputs, model = (
        len(run.samples) * family.task.output_bytes(),
        model_choice.room_for_model(family, run.profile),
    )
    more = f", and {memory.size_in_words(model[1])} for the model" if model[1] else ""
    log.info("  Disk     about %s for outputs%s", memory.size_in_words(outputs), more)
    timed, official = set(run.timed), run.traffic.rules == "mlperf"
    audio = AUDIO_BYTES_PER_S * sum(sample.seconds or 0 for sample in run.samples if sample.index in timed)
    if official and audio > run.machine.memory_bytes / 2:
        raise InputError(
            f"MLPerf's rules hold the timed audio in memory, where it would take {memory.size_in_words(audio)}. "
            "Use a smaller set, or leave out --rules mlperf."
        )
    decoded = audio if audio > exchange.AUDIO_BUDGET_BYTES and not official else 0
    memory.check_disks(
        [model, (path, outputs, "name another --output"), (path, decoded, "time fewer --samples")]
    )


def fetch(name: str, options: Options) -> dict[str, AssetRecord]:
    """Fetch all that a profile's runs would, whether or not it fits this machine. Return the hashes."""
    here = machine.describe()
    profile = model_choice.choose_profile(name, options, here, device := machine.choose_device(None, here))
    # What is fetched is often for another machine, so the dtype is an accelerator's whatever this one has.
    settings = resolve.settings(profile, replace(options, dtype=options.dtype or profile.dtype), device)
    family = model_choice.create_family(settings, profile)
    memory.check_disks([model_choice.room_for_model(family, profile)])
    draft = read_draft(profile, settings, resolve.traffic(profile, options), options, here)
    records = dict(draft.given.assets)
    for checker in metrics.of_task(family.task, draft.scoring):
        records |= checker.prepare(draft.given.samples)
    if profile.judges == "mlperf" and isinstance(family.task, PixelTask):
        try:
            records |= similarity.fetch_lpips()
        except InputError as error:
            log.warning("Reports will lack LPIPS, which only explains a difference. %s", error)
    return records | family.prepare()

"""From a pipeline's file to its run's record, and from that record back to its family."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from genbench import metrics, tasks
from genbench.core import limits, tables
from genbench.core.errors import InputError
from genbench.core.names import PIPELINE, STEP
from genbench.core.options import DECLARED, Options, flag
from genbench.core.records import (
    Deviation,
    Generation,
    Inputs,
    Machine,
    Media,
    Profile,
    Recorded,
    Run,
    Sample,
    Scores,
    Settings,
    Stage,
    Traffic,
)
from genbench.core.store import RunFolder
from genbench.hardware import machine
from genbench.models.base import Family
from genbench.models.pipeline import PipelineFamily
from genbench.run import baselines, gate_plan, memory, model_choice, parsing, remote, resolve, selection
from genbench.run.drafts import (
    Draft,
    Plan,
    PlannedStage,
    counts,
    new_folder,
    now,
    plan_stage,
    with_replay,
)
from genbench.run.pipeline import file as pipeline_file
from genbench.run.pipeline.file import Entry, PipelineFile
from genbench.run.pipeline.stages import find_recorded
from genbench.tasks import pipeline
from genbench.tasks.base import InputSet, Kind, Task, json_digest
from genbench.tasks.pipeline import COLUMNS, INPUT_KINDS, Value

log = logging.getLogger(__name__)

SETS = ("dataset", "prompts")


def make(given: Options, command: str) -> Plan:
    """Return the plan of a pipeline, still without the hashes of its models and its scoring models."""
    file = pipeline_file.read(given.pipeline)
    options = _with(given, file.options, PIPELINE, replacing=False)
    own = [_options_of(entry, options) for entry in file.entries]
    here, path = machine.describe(), new_folder(options, f"{PIPELINE}-{file.path.stem}")
    resolved = [_resolved(*pair, here) for pair in zip(file.entries, own, strict=True)]
    whole = Profile(
        name=file.path.stem, workload=PIPELINE, inputs="", samples=min(one.samples for one, _ in resolved)
    )
    traffic = resolve.traffic(whole, options)
    _check_limits(traffic, file.entries[-1])
    for place, (entry, (profile, settings)) in enumerate(zip(file.entries, resolved, strict=True)):
        # A step keeps the frame rate of what it is given.
        if entry.task == STEP and place and not settings.generation.fps:
            generation = settings.generation.replace(fps=resolved[place - 1][1].generation.fps)
            resolved[place] = profile, settings.replace(generation=generation)
    found, inputs = _read_inputs(file, options, *resolved[0])
    traffic, found = with_replay(tasks.create(resolved[0][1]), PIPELINE, traffic, found, options)
    drafts, planned = [], []
    for entry, chosen, (profile, settings) in zip(file.entries, own, resolved, strict=True):
        with entry.table.blamed():
            samples = _stand_ins(file, entry, tasks.create(settings), found.samples)
            # A later stage's inputs are never its profile's own set.
            named = inputs if entry is file.entries[0] else inputs.replace(source=str(file.path.resolve()))
            scoring = gate_plan.scoring(profile, chosen, named, samples)
            if entry.task == STEP or not any(one.prompt or one.reference for one in samples):
                scoring = scoring.replace(metrics=(*scoring.metrics, "sameness"))
            stage_set = replace(found, samples=samples)
            drafts.append(
                Draft(chosen, here, profile, settings, traffic, stage_set, named, scoring, None, None)
            )
            planned.append(plan_stage(drafts[-1], model_choice.user_code(chosen)))
            if not (family := planned[-1].choice.family).settings.endpoint:
                family.check_samples(samples)
    stages, families = _linked(file, planned, here), [one.choice.family for one in planned]
    last = replace(drafts[-1], options=options, profile=whole, given=found, inputs=inputs)
    if options.baseline:
        last, stages = _with_baseline(last, stages)
    timed, scored = counts(last, False, [last.baseline] if last.baseline else [])
    used = sorted({*timed, *scored})
    run = Run(
        created=now(),
        command=command,
        stages=[*(_only(stage, used) for stage in stages), _as_a_whole(whole, stages)],
        pipeline=str(file.path.resolve()),
        traffic=traffic,
        random_weights=any(one.random_weights for one in own),
        mlperf_model=False,
        score_later=options.score_later,
        machine=here,
        assets=found.assets,
        deviations=[Deviation(text="task: MLPerf has no benchmark of this pipeline")],
        warnings=[*found.warnings, *(f"{name}: {text}" for name, text in _warnings(stages, planned))],
        fidelity=[],
        inputs=inputs,
        timed=timed,
        scored=[] if any(one.random_weights for one in own) else scored,
        samples=[found.samples[index] for index in used],
        baseline=last.baseline,
        origin=last.origin,
        gate=gate_plan.limits(whole, options),
        labels=options.label or {},
        copy_inputs=options.copy_inputs,
    )
    gate_plan.check_tolerances(run)
    find_recorded(run, path)
    parts = [
        (
            run.of_stage(stage).replace(samples=[draft.given.samples[index] for index in used]),
            family,
            draft.options,
        )
        for stage, family, draft in zip(run.links, families, drafts, strict=True)
    ]
    return Plan(run, PipelineFamily(run.stages, families, path), path, parts)


def _warnings(stages: Sequence[Stage], planned: Sequence[PlannedStage]) -> Iterator[tuple[str, str]]:
    return ((stage.name, text) for stage, one in zip(stages, planned, strict=True) for text in one.warnings)


def _with(options: Options, given: parsing.Given, task: str, replacing: bool) -> Options:
    """Return the options with these too. Unless `replacing`, one that is set already stays."""
    parsed, names = parsing.parse(given, task), set(given)
    if not replacing:
        names -= set(SETS) if options.dataset or options.prompts else set()
        names = {name for name in names if getattr(options, name) == DECLARED[name].default}
    return replace(options, **{name: getattr(parsed, name) for name in names})


def _options_of(entry: Entry, whole: Options) -> Options:
    shared = replace(whole, pipeline=None, dataset=None, prompts=None, baseline=None, max_slowdown=None)
    options = _with(replace(shared, max_memory=None), entry.options, entry.task, replacing=True)
    options = replace(options, scenario=resolve.scenario(PIPELINE, whole))
    if options.scenario == "single-stream":  # so that one file serves every scenario
        options = replace(options, batch_size=None)
    with entry.table.blamed():
        # A stage's server is sent requests by the pipeline, which its batch_size holds back in any scenario.
        resolve.check_options(entry.task, replace(options, batch_size=None))
    return options


def _resolved(entry: Entry, options: Options, here: Machine) -> tuple[Profile, Settings]:
    with entry.table.blamed("device"):
        device = machine.choose_device(options.device, here)
    with entry.table.blamed("profile"):
        profile = model_choice.choose_profile(entry.task, options, here, device)
    with entry.table.blamed():
        return profile, resolve.settings(profile, options, device)


def _check_limits(traffic: Traffic, last: Entry) -> None:
    for name in limits.on_times(traffic.limits):
        if (measure := limits.split(name)[0]) not in ("latency", *tasks.find(last.task).measures):
            raise InputError(f"The last stage, {last.name}, has no {measure}. Set the limit on latency.")


def _read_inputs(
    file: PipelineFile, options: Options, profile: Profile, settings: Settings
) -> tuple[InputSet, Inputs]:
    """Read the samples as the first stage's task does, with the columns that any stage names."""
    first, source = file.entries[0], options.prompts or options.dataset or profile.inputs
    task = tasks.create(settings)
    if first.task == STEP:
        if not (options.prompts or options.dataset):
            raise InputError("A step of your own has no inputs of its own. Give --prompts or --dataset.")
        task = tasks.find("text" if options.prompts else "speech")(Generation())
    elif wrong := [name for name in (*SETS, "pack") if getattr(options, name) and name not in task.options]:
        remedy = " or ".join(flag(name) for name in SETS if name in task.options)
        raise InputError(f"The first stage, {first.name}, takes no {flag(wrong[0])}. Give {remedy}.")
    named = {name: entry for entry in reversed(file.entries) for name in _from_the_row(file, entry)}
    if "prompt" in first.link.inputs and not named.keys() & INPUT_KINDS.keys() and Path(source).is_file():
        rows = tables.read_rows(path := Path(source), ["prompt", *map(tables.column_name, named)])
        warnings = tuple(tables.unused_columns(path, rows, ()))
        found = InputSet(
            path.name, tuple(Sample(index=index) for index in range(len(rows))), warnings=warnings
        )
    else:
        found = selection.read(task, source, options.pack)
    inputs = selection.describe(task, found, source, options.pack)
    for name, entry in named.items():
        if name in INPUT_KINDS and not all(name in {*one.inputs, *one.media} for one in found.samples):
            _refuse(entry, name, f"{found.name} does not give every sample")
    if columns := {name: entry for name, entry in named.items() if name not in INPUT_KINDS}:
        found = _with_columns(file, found, Path(source), columns)
    cells = [[one.inputs.get(COLUMNS), one.reference.get(COLUMNS)] for one in found.samples]
    # A baseline may have other models, settings and prompts, but must have the same stages.
    digest = json_digest([inputs.digest, cells, [[one.name, one.task] for one in file.entries]])
    return replace(found, official=None), inputs.replace(digest=digest, official=None)


def _earlier(file: PipelineFile, entry: Entry) -> list[Entry]:
    return file.entries[: file.entries.index(entry)]


def _from_the_row(file: PipelineFile, entry: Entry) -> list[str]:
    """Return what a stage reads that no earlier stage gives."""
    stages = {one.name for one in _earlier(file, entry)}
    inputs = [name for name in pipeline.sources(entry.link.inputs) if name not in stages]
    return [*inputs, *filter(None, [entry.link.reference])]


def _refuse(entry: Entry, name: str, lack: str) -> None:
    key = next(
        (key for key, one in entry.link.inputs.items() if name in pipeline.sources({key: one})), "reference"
    )
    with entry.table.blamed(key):
        raise InputError(
            f"{entry.name} reads {name}, which is no earlier stage, and which {lack}. Check its spelling"
            f"{f', or write {{{{{name}}}}} to keep the braces as text' if key == 'prompt' else ''}."
        )


def _with_columns(file: PipelineFile, found: InputSet, path: Path, wanted: dict[str, Entry]) -> InputSet:
    keys = {name: tables.column_name(name) for name in wanted}
    rows = tables.read_rows(path, ["prompt", "audio", *keys.values()]) if path.is_file() else []
    for name, entry in wanted.items():
        if not any(keys[name] in row.cells for row in rows):
            _refuse(entry, name, f"is no column of {found.name}")
        for key in entry.link.inputs.keys() - {"prompt"}:
            if entry.link.inputs[key] == name:
                with entry.table.blamed(key):
                    raise InputError(f"The samples' {key} must be in a column named {key}. Rename {name}.")
    if len(rows) != len(found.samples):
        raise InputError(
            f"{path} has {len(rows)} rows and gives {len(found.samples)} samples, so its columns cannot be matched "
            "to them. Delete the rows that were skipped, and give one sample in each row."
        )
    answers = {entry.link.reference for entry in file.entries}
    read = {name for entry in file.entries for name in pipeline.sources(entry.link.inputs)}
    samples = (
        sample.replace(
            inputs=sample.inputs
            | {COLUMNS: {name: row.text(key) for name, key in keys.items() if name in read}},
            reference=sample.reference
            | {COLUMNS: {name: row.text(key) for name, key in keys.items() if name in answers}},
        )
        for sample, row in zip(found.samples, rows, strict=True)
    )
    return replace(found, samples=tuple(samples), warnings=tables.now_used(found.warnings, keys.values()))


def _stand_ins(file: PipelineFile, entry: Entry, task: Task, samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Return a stage's samples, with stand-ins for what the earlier stages will give."""
    wanted = {source: task.takes.get(key) for key, source in entry.link.inputs.items()}
    earlier = {}
    for one in _earlier(file, entry):
        # A step that does not state its output most likely changes its input and hands it on.
        kind = one.gives or wanted.get(one.name) or _likely(file, one, entry, task)
        earlier[one.name] = Value(kind, one.name, None if kind == "text" else Media(files=(one.name,)))
    made = []
    for sample in samples:
        inputs = pipeline.stage_inputs(entry.link, task, pipeline.own_values(sample, {}) | earlier)
        made.append(pipeline.stage_sample(sample, entry.link, inputs, first=not earlier))
    return tuple(made)


def _likely(file: PipelineFile, step: Entry, reader: Entry, task: Task) -> Kind:
    if reader.link.inputs.get(pipeline.BY_KIND) != step.name:
        return "text"
    before = [one.gives for one in reversed(_earlier(file, step)) if one.gives]
    return next(kind for kind in (*before[:1], *task.takes.values()) if kind in task.takes.values())


def _linked(file: PipelineFile, planned: Sequence[PlannedStage], here: Machine) -> list[Stage]:
    """Return the stages' records, each with what it waits for and the devices on which it takes turns."""
    sizes = [_memory_bytes(entry, one) for entry, one in zip(file.entries, planned, strict=True)]
    devices = [_devices(one.stage.settings) for one in planned]
    stages = []
    for entry, one, (held, _), own in zip(file.entries, planned, sizes, devices, strict=True):
        together = [size for size, others in zip(sizes, devices, strict=True) if set(own) & set(others)]
        room = memory.room_bytes(here, own[0]) - memory.PROCESS_BYTES if own else 0
        if entry.link.memory_bytes and own and held > room:
            with entry.table.blamed("memory"):
                raise InputError(
                    f"{entry.name} needs {memory.size_in_words(held)}, and {own[0]} has room for "
                    f"{memory.size_in_words(room)}. Use a larger machine."
                )
        room -= max((working for _, working in together), default=0)
        # A model that genbench loads takes every core. Nothing says that the user's code does.
        crowded = held and sum(size for size, _ in together) > room
        alongside = set(own) == {"cpu"} and one.stage.settings.user_engine and not crowded
        earlier = {other.name for other in _earlier(file, entry)}
        link = entry.link.replace(
            after=tuple(name for name in pipeline.sources(entry.link.inputs) if name in earlier),
            turns_on=() if alongside else tuple(dict.fromkeys(own)),
            memory_bytes=round(held),
            room_bytes=round(room),
            system=one.system,
        )
        stages.append(one.stage.replace(name=entry.name, target={}, link=link))
    return stages


def _devices(settings: Settings) -> list[str]:
    return (
        [] if settings.endpoint else machine.rank_devices(settings.device, settings.workers * settings.ranks)
    )


def _memory_bytes(entry: Entry, planned: PlannedStage) -> tuple[float, float]:
    """Return what a stage's model holds on each of its devices, and what it needs besides while it works."""
    family, settings = planned.choice.family, planned.stage.settings
    if entry.link.memory_bytes or settings.endpoint or settings.user_engine:
        return entry.link.memory_bytes or 0, 0
    needs = memory.needs_of(family, planned.stage.profile)
    at_rest = memory.footprint(needs.replace(working_gb=0, vae_gb=0), settings).device_bytes
    copies = settings.workers * settings.ranks if settings.device == "cpu" else 1
    working = memory.footprint(needs, settings).device_bytes - at_rest
    return copies * (at_rest - memory.PROCESS_BYTES), copies * working


def _as_a_whole(profile: Profile, stages: Sequence[Stage]) -> Stage:
    last = stages[-1]
    devices = [one.settings.device for one in stages if not one.settings.endpoint]
    settings = Settings(
        workload=PIPELINE,
        family=None,
        model=" → ".join(one.name for one in stages),
        generation=Generation(),
        device=next((device for device in devices if device != "cpu"), "cpu"),
        batch_size=last.settings.batch_size * last.settings.workers,  # so many finish at once
    )
    return Stage(name=PIPELINE, profile=profile, settings=settings, scoring=last.scoring)


def _with_baseline(draft: Draft, stages: Sequence[Stage]) -> tuple[Draft, list[Stage]]:
    """Read the baseline, and note in each stage the outputs that it recorded."""
    options = draft.options
    speed_gated = None if options.max_slowdown is None else draft.traffic
    whole = tasks.find(PIPELINE)(Generation())
    unscored = draft.scoring.replace(metrics=())
    scores, origin = baselines.read(options.baseline or (), whole, draft.inputs, unscored, speed_gated)
    earlier = RunFolder(Path(origin.folder))
    lines, linked = earlier.with_stages(), []
    for stage, theirs in zip(stages, earlier.run.links, strict=True):
        assert stage.link and theirs.link
        _check_scoring(stage, scores, earlier.path)
        own = {index: line.stages[stage.name] for index, line in lines.items()}
        recorded = {
            index: Recorded(file=one.file, sha256=one.sha256)
            for index, one in own.items()
            if one.file and one.sha256
        }
        # Where the baseline was itself fed recorded outputs, its figures are for those.
        linked.append(stage.replace(link=stage.link.replace(recorded=recorded | theirs.link.recorded)))
    return replace(draft, baseline=scores, origin=origin), linked


def _check_scoring(stage: Stage, scores: Scores | None, path: Path) -> None:
    checkers = metrics.of_task(tasks.create(stage.settings), stage.scoring)
    if scores and (reason := gate_plan.scoring_difference(scores.stages[stage.name], checkers)):
        raise InputError(
            f"In the baseline {path}, stage {stage.name} {reason}. Score both alike, or make a new baseline."
        )


def _only(stage: Stage, indices: Sequence[int]) -> Stage:
    assert stage.link
    recorded = {index: stage.link.recorded[index] for index in indices if index in stage.link.recorded}
    return stage.replace(link=stage.link.replace(recorded=recorded))


def family_of(folder: RunFolder, source: str | None) -> PipelineFamily:
    """Return the family of a run that has begun. The user's code and workflows come only from the file, named again."""
    run = folder.run
    if run.needs_its_file and not source:
        raise InputError(
            f"{folder.path} runs engines or workflows of your own. genbench does not load what only a run folder "
            f"names: give the pipeline's file again, with --pipeline {run.pipeline}"
        )
    given = {one.name: one.options for one in pipeline_file.read(source).entries} if source else {}
    families: list[Family] = []
    for stage in run.links:
        options = parsing.parse(given.get(stage.name, {}), stage.settings.workload)
        code = model_choice.user_code(options) if stage.settings.user_engine else None
        if (
            stage.settings.user_engine
            and (code and code.name.rpartition(":")[2]) != stage.settings.engine.rpartition(":")[2]
        ):
            raise InputError(
                f"Stage {stage.name} ran {stage.settings.engine}, and {source} does not name that. Restore it, or "
                "start a new run."
            )
        settings = remote.with_workflow_again(stage.settings, options.workflow)
        families.append(model_choice.create_family(settings, stage.profile, code))
    return PipelineFamily(run.stages, families, folder.path)

"""From options to a run's record. All that the run will need at its end is fetched and checked first.

Options are resolved here, once. The phases that follow take the record.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from genbench import metrics, tasks
from genbench.core import cold_start
from genbench.core.errors import InputError
from genbench.core.names import PIPELINE
from genbench.core.options import Options
from genbench.core.records import (
    AssetRecord,
    Run,
)
from genbench.hardware import machine
from genbench.metrics import similarity
from genbench.models.base import Family
from genbench.models.user import UserCode
from genbench.report import banner
from genbench.run import (
    exchange,
    forecast,
    gate_plan,
    memory,
    model_choice,
    resolve,
)
from genbench.run.drafts import Plan, new_folder, plan_stage, read_draft, record
from genbench.run.pipeline import plan as pipeline_plan
from genbench.tasks.pixels import PixelTask

log = logging.getLogger(__name__)

AUDIO_BYTES_PER_S = 64_000  # as float32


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
    is_chain = name == PIPELINE
    made = pipeline_plan.make(options, command) if is_chain else _of_one_task(name, options, command, code)
    for part, _, own in made.parts:
        _check_can_pass(part, own)
    if not fetch:
        return made
    if announce:
        banner.announce(made.run, made.path)
    _check_room(made)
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


def _check_room(made: Plan) -> None:
    run, path = made.run, made.path
    outputs = len(run.samples) * sum(family.task.output_bytes() for _, family, _ in made.parts)
    models = [model_choice.room_for_model(family, part.profile) for part, family, _ in made.parts]
    lacking = sum(size for _, size, _ in models)
    more = f", and {memory.size_in_words(lacking)} for the model{'s' * bool(run.links)}" if lacking else ""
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
        [*models, (path, outputs, "name another --output"), (path, decoded, "time fewer --samples")]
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

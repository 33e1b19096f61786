"""Takes up a run folder again: to finish it as the same experiment, or to score it anew."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from genbench import metrics, tasks
from genbench.core.errors import InputError
from genbench.core.masking import FREE_FIELDS, MASK
from genbench.core.options import Options, ScoringOptions
from genbench.core.records import Machine, Run
from genbench.core.store import RunFolder
from genbench.gate import derive, quality
from genbench.hardware import machine
from genbench.models.base import Family
from genbench.models.pipeline import PipelineFamily
from genbench.models.user import UserCode
from genbench.run import (
    baselines,
    gate_plan,
    memory,
    model_choice,
    plan,
    remote,
    retiming,
    scoring,
    selection,
    timing,
)
from genbench.run.pipeline import plan as pipeline_plan
from genbench.run.pipeline import stages
from genbench.systems.endpoint import discovery

log = logging.getLogger(__name__)


def prepare(
    folder: RunFolder,
    code: UserCode | None = None,
    verb: str = "resume",
    workflow: Path | None = None,
    source: str | None = None,
) -> Family:
    """Return the run's family, ready to load, or raise InputError with what has changed since the run began.

    `source` is a pipeline's file.
    """
    check_unedited(folder)
    free = {*FREE_FIELDS, "generation"}
    if any(MASK in one.settings.model_dump_json(include=free) for one in folder.run.stages):
        raise InputError(
            f"Cannot {verb} {folder.path}: one of its settings held a secret, which a run folder does not keep. "
            "Start a new run, with the secret only in the environment."
        )
    folder.run = folder.run.with_stage(settings=remote.with_workflow_again(folder.run.settings, workflow))
    run, here = folder.run, machine.describe()
    # A later genbench can finish an earlier one's run: the libraries are what decide the outputs.
    then = _libraries(run.machine)
    changes = _differences(then, {name: one for name, one in _libraries(here).items() if name in then})
    if code and code.name.rpartition(":")[2] != run.settings.engine.rpartition(":")[2]:
        changes.append(f"the engine was {run.settings.engine} and is now {code.name}")
    if code and (used := folder.history().engine):
        changes += code.imports.changes(used)
    if run.imported and len(folder.lines()) < len(run.scored):
        raise InputError(f"{folder.path} was stopped while copying outputs. Run `{run.command}` again.")
    if run.links:
        family: Family = (chain := pipeline_plan.family_of(folder, source))
        changes += chain.changes(folder.history().engine)
    else:
        family = model_choice.create_family(run.settings, run.profile, code, run.imported)
    local = not run.settings.endpoint and not run.imported
    if local:
        machine.choose_device(run.settings.device, here)
        if verb == "time" or timing.is_due(folder) or retiming.is_due(folder):
            changes += _differences(_hardware(run.machine), _hardware(here))
    if run.has_server and _needs_server(folder):
        changes += _server_changes(folder, family)
    if not changes:
        for stage in run.stages if local else ():
            tasks.create(stage.settings).documents()  # which raises if they have changed
        records = family.prepare() if local else {}
        if any(sample.media for sample in run.samples) and not run.imported:  # prompts are in the run itself
            changes += _input_changes(folder, family)
        records |= plan.prepare_scoring(run.replace(samples=list(folder.samples.values())))
        changes += [
            f"the {name} had the sha256 {run.assets[name].sha256[:12]} and now has {record.sha256[:12]}"
            for name, record in records.items()
            if name in run.assets and run.assets[name].sha256 != record.sha256
        ]
    if changes:
        raise InputError(
            f"Cannot {verb} {folder.path}: {'; '.join(changes)}. Restore that, or start a new run."
        )
    if not folder.scores():
        folder.run = _with_baseline_scored_again(folder.run)
    lacking = len(folder.samples) - len(folder.kept())
    memory.check_disks([(folder.path, lacking * family.task.output_bytes(), "move the run folder")])
    return family


def prepare_rescore(folder: RunFolder, options: Options, given: Collection[str]) -> Callable[[], None]:
    """Check all that scoring the run again needs, and return that work. `given` names the options that were typed."""
    run, earlier = gate_plan.as_last_scored(folder), folder.scores()
    early = earlier.samples if earlier and earlier.early else []  # it stopped once its verdict was known
    check_unedited(folder)
    if run.random_weights:
        raise InputError(f"{folder.path} was made with random weights, so there is no quality to score.")
    if not (early or derive.outputs_are_made(folder, folder.history()) or derive.is_lost(folder)):
        raise InputError(f"{folder.path} has not made all its outputs. Run `genbench resume {folder.path}`.")
    if not folder.kept():
        raise InputError(f"{folder.path} kept no outputs. Make a run with --mode accuracy, and score that.")
    if folder.path.resolve() in [one.resolve() for one in baselines.folders(options.baseline or ())]:
        raise InputError("A run cannot be its own baseline. Name another with --baseline.")
    if run.links:
        return _rescore_stages(folder, run, options, given)
    asked = {name: value for name, value in options.values(ScoringOptions).items() if name in given}
    # Otherwise it is scored as its baselines were.
    if not run.baselines or (options.baseline and not run.shipped_baseline):
        asked["own_transcripts"] = run.inputs.official is None
    run = run.with_stage(scoring=gate_plan.for_samples(run.scoring.replace(**asked), run.profile, ()))
    run = run.replace(gate=run.gate.replace(tolerances=options.tolerance or run.gate.tolerances))
    checkers = metrics.of_task(task := tasks.create(run.settings), run.scoring)
    if options.baseline:
        speed_gated = None if run.gate.max_slowdown is None else run.traffic
        scores, origin = baselines.read(options.baseline, task, run.inputs, run.scoring, speed_gated)
        run = run.replace(baseline=scores, origin=origin)
    elif run.baselines:
        run = _with_baseline_scored_again(run)
        if reason := gate_plan.scoring_difference(run.baselines[0], checkers):
            raise InputError(f"This run's baseline {reason}. Score the baseline likewise, and name it.")
    gate_plan.check_tolerances(run)
    devices = scoring.devices_for(machine.choose_device(options.device, machine.describe()))
    run = run.replace(scored=run.scored or run.timed, score_later=False)
    run, unscored = gate_plan.fetch_scoring(run, devices[0])
    for warning in unscored:
        log.warning("%s", warning)
    return partial(scoring.score, folder, run, devices[:1] if options.device else devices, early)


def _rescore_stages(
    folder: RunFolder, run: Run, options: Options, given: Collection[str]
) -> Callable[[], None]:
    if "baseline" in given:
        raise InputError(
            "A pipeline's baseline is chosen when it runs, as its stages are fed the outputs that the baseline "
            "recorded. Leave out --baseline to keep this run's own, or run the pipeline again with another."
        )
    run = run.replace(gate=run.gate.replace(tolerances=options.tolerance or run.gate.tolerances))
    gate_plan.check_tolerances(run)
    devices = scoring.devices_for(machine.choose_device(options.device, machine.describe()))
    run = run.replace(scored=run.scored or run.timed, score_later=False)
    return partial(stages.score, folder, run, devices[:1] if options.device else devices)


def _with_baseline_scored_again(run: Run) -> Run:
    """Renew a baseline whose transcripts were normalised in an earlier way, if its outputs are still at hand."""
    if not run.baselines or run.links:
        return run
    earlier, task = run.baselines[0], tasks.create(run.settings)
    checkers = metrics.of_task(task, run.scoring)
    if quality.scoring_difference(earlier.judges, gate_plan.identity(checkers)) != "normaliser":
        return run
    if earlier == run.shipped_baseline:
        return run.replace(baseline=gate_plan.shipped_baseline(run.profile, run.inputs, checkers))
    if not run.origin or not (path := Path(run.origin.folder)).is_dir():
        return run
    scores, _ = baselines.read([path], task, run.inputs, run.scoring, None)
    if not scores or scores.outputs != earlier.outputs:  # another run has taken its place
        return run
    return run.replace(baseline=gate_plan.fetch_scoring(run.replace(baseline=scores))[0].baseline)


def _input_changes(folder: RunFolder, family: Family) -> list[str]:
    """Read the inputs again. If they are the same, point the samples at where their files are now."""
    inputs = folder.run.inputs
    if folder.run.links:
        return [f"{path} is not as it was" for _, path in timing.changed_inputs(folder)[:1]]
    given = selection.read(family.task, inputs.source, inputs.pack)
    digest = selection.describe(family.task, given, inputs.source, inputs.pack).digest
    if inputs.digest not in (digest, selection.repeated_digest(digest, inputs.repeats)):
        return [f"the inputs in {inputs.source} are not the same"]
    for index, sample in folder.samples.items():
        folder.samples[index] = sample.replace(media=given.samples[index // inputs.repeats].media)
    return []


def _needs_server(folder: RunFolder) -> bool:
    """Say whether outputs are still to be made. Scoring needs no server, and a rented one may be gone by then."""
    if derive.is_lost(folder):
        return False
    damaged = any(folder.damage(line) for line in folder.kept().values())
    return damaged or retiming.is_due(folder) or not derive.outputs_are_made(folder, folder.history())


def _server_changes(folder: RunFolder, family: Family) -> list[str]:
    startup = next((one.startup for one in folder.history().attempts if one.startup), None)
    servers = [("the server", family.settings, startup)]
    if isinstance(family, PipelineFamily):
        servers = [
            (f"{one.name}'s server", one.family.settings, startup and startup.stages[one.name])
            for one in family.members
        ]
    changes = []
    for name, settings, began in (server for server in servers if server[1].endpoint):
        now = discovery.reach(settings).description
        then = began.server if began else now
        changes += [f"{name}'s {one}" for one in _differences(then, now | {"dialect": then["dialect"]})]
    return changes


def check_unedited(folder: RunFolder) -> None:
    if folder.finished.path.exists() and not (folder.path / "history.json").exists():
        raise InputError(
            f"{folder.path} has lost its history.json, without which its timings cannot be checked. Restore that file, "
            f"or score what it made with `genbench score {folder.run.settings.workload} {folder.outputs}`."
        )
    if folder.history().run_sha256 != folder.identity():
        changes = "".join(f"; {change}" for change in folder.edited_settings())
        raise InputError(
            f"{folder.path / 'run.json'} was edited after the run began{changes}. Put it back, or start a new run."
        )


def _libraries(host: Machine) -> dict[str, object]:
    return {name: version for name, version in host.libraries.items() if name not in ("genbench", "python")}


def _hardware(host: Machine) -> dict[str, object]:
    """Return the hardware that the timings will be reported for."""
    return {"the CPU": host.cpu, "the accelerators": [card.name for card in host.accelerators]}


def _differences(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]

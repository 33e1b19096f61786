"""Makes a run folder from outputs that another tool made, so that they are scored like genbench's own."""

import logging
import re
import shutil
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from genbench import machine, profiles, progress, tasks
from genbench.assets import digest
from genbench.errors import BrokenOutput, InputError
from genbench.mlperf import deviations
from genbench.mlperf.benchmarks import BENCHMARKS
from genbench.names import TaskName
from genbench.options import Options
from genbench.records import Deviation, Finished, Run, Sample, Settings, Traffic
from genbench.run import baselines, fit, gating, model_choice, plan, resolve, selection
from genbench.run.writer import content_digest
from genbench.store import RunFolder, write_whole
from genbench.tasks.base import Task

log = logging.getLogger(__name__)


def prepare(
    name: TaskName, source: Path, options: Options, command: str
) -> tuple[plan.Plan, dict[int, list[Path]]]:
    """The run, and the files that claim to be each sample's output."""
    resolve.check_options(name, options)
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Name the one that holds the outputs.")
    profile = profiles.load(name, "reference" if options.profile == "auto" else options.profile)
    path = plan.new_folder(options, f"{name}-scored")
    here = machine.describe()
    settings = resolve.settings(profile, options, machine.choose_device(options.device, here))
    family = model_choice.create_family(settings, profile)
    found, inputs = selection.load(family.task, profile, options, settings.seed)
    scored = selection.first(selection.order(found.samples), options.samples)
    files = match(source, found.samples, (family.task.suffix, *family.task.other_suffixes))
    settings = _as_found(settings, [files[index][0] for index in scored if index in files])
    family = model_choice.create_family(settings, profile)
    samples = [found.samples[index] for index in sorted(scored)]
    judging = gating.judging(profile, options, inputs)
    checkers = family.task.checkers(judging)
    # Outputs of another size or rate cannot be the profile's model's, so its targets do not judge them.
    own = options.model in (None, profile.model) and settings.generation == profile.generation
    shipped = baselines.shipped(profile, inputs, checkers) if own else None
    baseline, origin = (
        baselines.named(options.baseline, name, inputs, checkers, None) if options.baseline else (None, None)
    )
    limits = gating.limits(profile, replace(options, mode="accuracy"))
    gating.check_tolerances(
        limits.tolerances, (*family.task.default_metrics, *judging.metrics), bool(baseline or shipped)
    )
    fit.check_disks(
        [(path, sum(paths[0].stat().st_size for paths in files.values()), "name another --output")]
    )
    records = dict(found.assets)
    for checker in checkers:
        records |= checker.prepare(samples)
    is_reference = own and profile.model == BENCHMARKS[name].profile.model
    run = Run(
        created=plan.now(),
        command=command,
        profile=profile,
        settings=settings,
        traffic=Traffic(scenario="offline", mode="accuracy"),
        judging=judging,
        imported=True,
        mlperf_model=is_reference,
        machine=here,
        assets=records,
        deviations=[
            Deviation(text="outputs: made by another tool, with a model and settings that cannot be checked"),
            *deviations.of_task(settings, is_reference, inputs, judging, samples),
        ],
        warnings=list(found.warnings),
        target=gating.target(profile) if own and selection.are_own(profile, inputs) else {},
        fidelity=[],
        inputs=inputs,
        timed=[],
        scored=scored,
        samples=samples,
        baseline=baseline,
        origin=origin,
        shipped_baseline=shipped,
        gate=limits,
        labels=options.label or {},
    )
    return plan.Plan(run, family, path), files


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS decomposes file names


def match(source: Path, samples: Sequence[Sample], suffixes: Sequence[str]) -> dict[int, list[Path]]:
    """By index, counted from 0; by VBench's `{prompt}-0`; or by the name of a sample's audio file."""
    names = defaultdict(list)
    for sample in samples:
        if len(sample.audio) == 1:
            names[_normal(Path(sample.audio[0]).stem)].append(sample.index)
        elif not sample.audio:
            names[_normal(f"{sample.text}-0")].append(sample.index)
    paths = sorted(
        path for path in source.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."
    )
    files: dict[int, list[Path]] = defaultdict(list)
    strays = []
    for path in paths:
        if (indices := names.get(_normal(path.stem))) is None:
            numbered = re.fullmatch(r"[0-9]+", path.stem) and int(path.stem) < len(samples)
            indices = [int(path.stem)] if numbered else []
        if len(indices) > 1 and samples[0].audio:
            raise InputError(f"Several clips are named {path.stem}. Name the transcripts by index, from 0.")
        for index in indices:
            files[index].append(path)
        if not indices:
            strays.append(path)
    if not files:
        raise InputError(
            f"No {' or '.join(suffixes)} file in {source} belongs to one of the {len(samples)} samples. Name them by "
            f"index (0{suffixes[0]}), by prompt as VBench does (PROMPT-0.mp4) or after their audio, and give the "
            "set with --prompts or --dataset."
        )
    if 0 not in files and any(path.stem.lstrip("0") == str(len(samples)) for path in strays):
        raise InputError(f"The files in {source} seem to be numbered from 1. Number them from 0.")
    if strays:
        log.warning(
            "%d files belong to no sample and are not scored, such as %s.", len(strays), strays[0].name
        )
    return dict(files)


def _as_found(settings: Settings, paths: Sequence[Path]) -> Settings:
    """The size of the first output that opens is the size that all must have."""
    for path in paths:
        with suppress(BrokenOutput):
            generation = settings.generation.model_copy(update=tasks.create(settings).dimensions(path))
            return settings.model_copy(update={"generation": generation})
    return settings


def copy_in(folder: RunFolder, task: Task, files: dict[int, list[Path]]) -> None:
    folder.outputs.mkdir(exist_ok=True)
    with progress.task("Checking the outputs", len(folder.samples)) as advance:
        for index, sample in folder.samples.items():
            paths = files.get(index, [])
            if len(paths) != 1:
                problem = f"has two outputs, {paths[0].name} and {paths[1].name}" if paths else "is missing"
                folder.finished.append(Finished(index=index, problem=problem))
            else:
                target = folder.outputs / f"{index:05}{paths[0].suffix.lower()}"
                write_whole(target, partial(shutil.copyfile, paths[0]))
                line = Finished(index=index, file=target.name, sha256=digest(target))
                folder.finished.append(line.model_copy(update=_inspected(task, sample, paths[0])))
            advance(1)


def _inspected(task: Task, sample: Sample, path: Path) -> dict[str, object]:
    """The fields of the journal's line that only decoding the file can give."""
    try:
        data = task.read(path)
    except BrokenOutput as error:
        return {"problem": f"is unusable: {error}"}
    if flaw := task.inspect(sample, data):
        return {"problem": f"({path.name}) {flaw}"}
    return {"decoded_sha256": content_digest(data), "loop": task.loop(data)}

"""Makes a run folder from outputs that another tool made, so that they are scored like genbench's own."""

import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from genbench import tasks
from genbench.core import progress
from genbench.core.assets import digest
from genbench.core.errors import BrokenOutput, InputError
from genbench.core.history import Finished
from genbench.core.options import Options
from genbench.core.records import Deviation, Sample, Settings, Traffic
from genbench.core.store import RunFolder, write_whole
from genbench.hardware import machine
from genbench.models import profiles
from genbench.run import gate_plan, memory, model_choice, resolve, selection
from genbench.run.drafts import (
    Plan,
    PlannedStage,
    new_folder,
    read_draft,
    record,
    stage_of,
)
from genbench.run.writer import inspect_file
from genbench.tasks import embedded, media
from genbench.tasks.base import Task

log = logging.getLogger(__name__)

Files = dict[int, list[Path]]  # by the sample's index

COUNTED = re.compile(r"(?P<prefix>.+)_(?P<counter>[0-9]{5,})_?")  # ComfyUI_00001_
REPEATED = re.compile(r"(?P<prompt>.+)-(?P<repeat>[0-9]{1,3})", re.DOTALL)  # as VBench names its videos


def prepare(name: str, source: Path, options: Options, command: str) -> tuple[Plan, Files]:
    """Return the run, and the files that claim to be each sample's output."""
    resolve.check_options(name, options)
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Name the one that holds the outputs.")
    profile = profiles.default(name) if options.profile == "auto" else profiles.load(name, options.profile)
    path = new_folder(options, f"{name}-scored")
    here = machine.describe()
    settings = resolve.settings(profile, options, machine.choose_device(options.device, here))
    task = model_choice.create_family(settings, profile, imported=True).task
    untimed = Traffic(scenario="offline", mode="accuracy")
    draft = read_draft(profile, settings, untimed, replace(options, mode="accuracy"), here)
    scored = selection.first(selection.order(draft.given.samples), options.samples)
    files, warnings = match(source, draft.given.samples, task, options.repeats)
    for warning in warnings:
        log.warning("%s", warning)
    settings = _as_found(settings, [files[index][0] for index in scored if index in files])
    # Outputs of another size or rate cannot be the profile's model's, so its target does not hold for them.
    own = options.model in (None, profile.model) and settings.generation == profile.generation
    choice = model_choice.Choice(
        model_choice.create_family(settings, profile, imported=True), own, same_architecture=False
    )
    unknown = Deviation(
        text="outputs: made by another tool, with a model and settings that cannot be checked"
    )
    planned = PlannedStage(stage_of(draft, choice), choice, [unknown], warnings)
    run = record(draft, planned, command, imported=True)
    memory.check_disks(
        [(path, sum(paths[0].stat().st_size for paths in files.values()), "name another --output")]
    )
    run, unscored = gate_plan.fetch_scoring(run)
    for warning in unscored:
        log.warning("%s", warning)
    return Plan(run.replace(warnings=[*run.warnings, *unscored]), choice.family, path), files


def _as_found(settings: Settings, paths: Sequence[Path]) -> Settings:
    """Return the settings with the size of the first output that opens, which all must then have."""
    for path in paths:
        with suppress(BrokenOutput):
            return settings.replace(
                generation=settings.generation.replace(**tasks.create(settings).dimensions(path))
            )
    return settings


def copy_in(folder: RunFolder, task: Task, files: Files) -> None:
    folder.outputs.mkdir(exist_ok=True)
    with (
        progress.task("Checking the outputs", len(folder.samples)) as advance,
        folder.finished.appending() as append,
    ):
        for index, sample in folder.samples.items():
            if len(paths := files.get(index, [])) != 1:
                problem = f"has two outputs, {paths[0].name} and {paths[1].name}" if paths else "is missing"
                append(Finished(index=index, problem=problem))
            else:
                target = folder.outputs / f"{index:05}{paths[0].suffix.lower()}"
                try:
                    write_whole(target, partial(embedded.copy, paths[0]), sync=False)
                    found: dict[str, Any] = inspect_file(task, sample, paths[0])
                    found.update(file=target.name, sha256=digest(target))
                except BrokenOutput as fault:
                    found = {"problem": str(fault)}
                if found["problem"] and paths[0].name not in found["problem"]:
                    found["problem"] = f"({paths[0].name}) {found['problem']}"
                append(Finished(index=index, **found))
            advance(1)


def match(source: Path, samples: Sequence[Sample], task: Task, repeats: int) -> tuple[Files, list[str]]:
    """Return the files that claim to be each sample's output, and warnings about the others."""
    suffixes = [task.suffix, *task.other_suffixes]
    paths = sorted(
        path for path in source.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."
    )
    files, warnings = _by_name(paths, samples, task, repeats), []
    counted = [path for path in paths if COUNTED.fullmatch(path.stem)]
    if counted and not files and "workflow" in task.options:  # as ComfyUI numbers them
        counted.sort(key=_counter)
        if not (files := _by_embedded_prompt(counted, samples)):
            files = _by_counter(counted, len(samples))
            warnings.append(
                f"The files do not hold their prompts, so they are taken in order: {counted[0].name} is "
                f"scored as {samples[0].prompt!r}."
            )
    if not files:
        raise InputError(
            f"No {' or '.join(suffixes)} file in {source} belongs to one of the {len(samples)} samples. Name them by "
            f"index (0{suffixes[0]}), by prompt as VBench does (PROMPT-0.mp4), as ComfyUI does or after their "
            "audio, and give the set with --prompts or --dataset."
        )
    claimed = {path for group in files.values() for path in group}
    strays = [path for path in paths if path not in claimed]
    if 0 not in files and any(path.stem.lstrip("0") == str(len(samples)) for path in strays):
        raise InputError(f"The files in {source} seem to be numbered from 1. Number them from 0.")
    if strays:
        advice = _repeats_advice(strays, samples)
        warnings.append(
            f"{len(strays)} files belong to no sample and are not scored, such as {strays[0].name}.{advice}"
        )
    if task.interchangeable_formats:
        warnings += _keep_one_format(files, suffixes)
    return files, warnings


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS decomposes file names


def _by_name(paths: Sequence[Path], samples: Sequence[Sample], task: Task, repeats: int) -> Files:
    """Match by VBench's `{prompt}-0`; by a clip's file name, with or without its suffix; or by index, from 0."""
    names = defaultdict(list)
    for sample in samples:
        for name in task.output_names(sample, repeats):
            names[_normal(name)].append(sample.index)
    files: Files = {}
    for path in paths:
        if (indices := names.get(_normal(path.stem))) is None:
            numbered = re.fullmatch(r"[0-9]+", path.stem) and int(path.stem) < len(samples)
            indices = [int(path.stem)] if numbered else []
        if len(indices) > 1 and not samples[0].prompt:  # equal prompts may share an output
            raise InputError(f"Several clips are named {path.stem}. Name the transcripts by index, from 0.")
        for index in indices:
            files.setdefault(index, []).append(path)
    return files


def _counter(path: Path) -> tuple[str, int]:
    prefix, _, counter = path.stem.removesuffix("_").rpartition("_")
    return prefix, int(counter)


def _by_embedded_prompt(paths: Sequence[Path], samples: Sequence[Sample]) -> Files:
    """Match by the workflow that ComfyUI stores in a file. Empty unless those workflows tell the prompts apart."""
    waiting = defaultdict(list)
    for sample in samples:
        waiting[" ".join(sample.prompt.split())].append(sample.index)
    files: Files = {}
    for path in paths:
        prompts = _texts(media.embedded_workflow(path)) & waiting.keys()
        if len(prompts) > 1:
            return {}
        for prompt in prompts:
            # A prompt's files go to its repeats in turn. One too many is reported as a second output.
            indices = waiting[prompt]
            files.setdefault(indices.pop(0) if len(indices) > 1 else indices[0], []).append(path)
    return files


def _texts(workflow: str) -> set[str]:
    """Return every text that is an input of one of its nodes."""
    try:
        values = [value for node in json.loads(workflow).values() for value in node["inputs"].values()]
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return set()
    return {" ".join(_normal(value).split()) for value in values if isinstance(value, str)}


def _by_counter(paths: Sequence[Path], count: int) -> Files:
    """Match in order, but only if no file can be missing or extra: either would shift all those after it."""
    remedy = "Leave exactly one file for each sample, in order, or name them by index, from 0."
    for before, after in pairwise(paths):
        prefix, counter = _counter(before)
        if _counter(after) != (prefix, counter + 1):
            raise InputError(
                f"{after.name} does not follow {before.name}, so its prompt is not known. {remedy}"
            )
    if len(paths) != count:
        several = len(paths) % count == 0
        raise InputError(
            f"There are {len(paths)} numbered files for {count} samples, so their prompts are not known. {remedy}"
            + (" If each prompt has several in a row, say how many with --repeats." if several else "")
        )
    return {index: [path] for index, path in enumerate(paths)}


def _repeats_advice(strays: Sequence[Path], samples: Sequence[Sample]) -> str:
    prompts = {_normal(sample.prompt) for sample in samples}
    names = filter(None, (REPEATED.fullmatch(_normal(path.stem)) for path in strays))
    last = max((int(name["repeat"]) for name in names if name["prompt"] in prompts), default=0)
    return f" To score every output of each prompt, add --repeats {last + 1}." if last else ""


def _keep_one_format(files: Files, suffixes: list[str]) -> list[str]:
    """Keep the plainest format of each output: Whisper's command writes a transcript as text and as subtitles."""
    dropped = []
    for group in files.values():
        if len({path.stem for path in group}) == 1:
            group.sort(key=lambda path: suffixes.index(path.suffix.lower()))
            dropped += [(path.name, group[0].name) for path in group[1:]]
            del group[1:]
    return [
        f"{len(dropped)} transcripts have another format too, and are not scored: {name} gives way to {kept}."
        for name, kept in dropped[:1]
    ]

"""Reads a pipeline's file, and checks how its stages are joined. Nothing is loaded. docs/pipelines.md describes it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from genbench.core import assets, quantities
from genbench.core.errors import InputError
from genbench.core.names import BUILT_IN_ENGINES, PIPELINE, STAGE_NAME, STEP
from genbench.core.records import Link
from genbench.run import option_files, parsing
from genbench.run.option_files import Table
from genbench.tasks import TASKS, alone, find
from genbench.tasks.base import Kind
from genbench.tasks.pipeline import BY_KIND, INPUT_KINDS, Pipeline, sources

MAX_STAGES = 32
OF_THE_FILE = ("dataset", "prompts", "pack", "samples", "limit", "device", "threads")  # above the first stage
OF_THE_INPUTS = ("dataset", "prompts", "pack")  # which may also stand in the first stage
OF_BOTH = ("device", "threads")  # the pipeline's is the default of each stage
NO_OPTIONS = ("name", "task", "output", "memory", "reference", *INPUT_KINDS)


@dataclass(frozen=True)
class Entry:
    """A stage as the file gives it."""

    name: str
    task: str
    options: parsing.Given
    link: Link
    gives: Kind | None  # None: a step that does not say
    table: Table


@dataclass(frozen=True)
class PipelineFile:
    path: Path
    options: parsing.Given  # of the whole run; the command's replace them
    entries: list[Entry]


def examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(assets.bundled("examples").glob("*.toml"))}


def read(source: str | None) -> PipelineFile:
    """Read a file, or an example by its name. Raise InputError with the line of any mistake."""
    if not source or not ((path := Path(source).expanduser()).is_file() or source in examples()):
        fault = f"There is no file {source}." if source else "No pipeline is named."
        raise InputError(f"{fault} Give a pipeline's TOML file, or an example: {', '.join(examples())}.")
    top, tables = option_files.read(path := path if path.is_file() else examples()[source], "stage")
    for key in top.values.keys() - set(OF_THE_FILE):
        with top.blamed(key):
            raise InputError(
                f"{key} stands outside any stage, where only {', '.join(OF_THE_FILE)} may. Put it under a "
                "[[stage]] line, or give it to the command."
            )
    if len(tables) > MAX_STAGES:
        raise InputError(
            f"{path} has {len(tables)} stages, and the limit is {MAX_STAGES}. Join some of them."
        )
    names, entries = _names(tables), list[Entry]()
    for table in tables:
        entries.append(_entry(table, names, entries))
    own = {key: entries[0].options.pop(key) for key in OF_THE_INPUTS if key in entries[0].options}
    return PipelineFile(path, own | top.options(PIPELINE), entries)


def _task(table: Table) -> str:
    task, engine = table.values.get("task"), table.values.get("engine", BUILT_IN_ENGINES[0])
    if task is None and engine not in BUILT_IN_ENGINES:
        return STEP
    if not isinstance(task, str) or task not in alone():
        with table.blamed("task"):
            raise InputError(
                f"{'This stage has no task' if task is None else f'There is no task {task!r} for a stage'}. Use one of "
                f"{', '.join(alone())}, or give only an engine for a step of your own."
            )
    return task


def _names(tables: Sequence[Table]) -> list[str]:
    names: list[str] = []
    for table in tables:
        name = table.values.get("name", _task(table))
        with table.blamed("name"):
            if not isinstance(name, str) or not re.fullmatch(STAGE_NAME, name):
                raise InputError(f"{name!r} cannot name a stage. Use up to 64 letters, digits, dashes and _.")
            if name.casefold() in map(str.casefold, names):
                raise InputError(f"Two stages are named {name}. Give each a name of its own.")
        names.append(name)
    return names


def _entry(table: Table, names: Sequence[str], earlier: Sequence[Entry]) -> Entry:
    task, values = _task(table), table.values
    for key in values.keys() & set(NO_OPTIONS):
        if not isinstance(values[key], str) or not values[key].strip():
            with table.blamed(key):
                raise InputError(f"{key} is {values[key]!r}. Write it as text, in quotes.")
    for key in values.keys() & set(parsing.accepted("run", PIPELINE)) - {*OF_BOTH, *NO_OPTIONS}:
        if earlier or key not in OF_THE_INPUTS:
            with table.blamed(key):
                raise InputError(f"{key} applies to the whole pipeline. Give it to the command.")
    with table.blamed("output"):
        if "output" in values and (task != STEP or values["output"] not in get_args(Kind)):
            raise InputError(
                f"Only a step of your own states its output, as one of {', '.join(get_args(Kind))}."
            )
    with table.blamed("memory"):
        try:
            memory = quantities.size(values["memory"]) if "memory" in values else None
        except ValueError as error:
            raise InputError(f"memory {values['memory']} {error}.") from None
    link = Link(
        inputs=_inputs(table, task, names, earlier), reference=values.get("reference"), memory_bytes=memory
    )
    gives = values.get("output") if task == STEP else TASKS[task].gives
    options = table.without(*NO_OPTIONS).options(task)
    return Entry(names[len(earlier)], task, options, link, gives, table)


def _inputs(table: Table, task: str, names: Sequence[str], earlier: Sequence[Entry]) -> dict[str, str]:
    """Return where each of a stage's inputs comes from."""
    takes, name = find(task).takes, names[len(earlier)]
    given = {key: table.values[key] for key in INPUT_KINDS if key in table.values}
    kinds = {one.name: one.gives for one in earlier}
    for key, value in given.items():
        with table.blamed(key):
            if key not in takes:
                raise InputError(f"A {task} stage takes no {key}, only {' and '.join(takes)}. Leave it out.")
            for source in sources({key: value}):
                # A stage that is named for its task, such as image, still reads the sample's own column.
                if source in names[len(earlier) :] and source not in Pipeline.takes:
                    raise InputError(
                        f"{name} reads {source}, which is not an earlier stage, so the stages would wait for each "
                        "other in a circle. Put each stage after those that it reads."
                    )
                _check_kind(name, source, kinds.get(source), [takes[key]])
    if not earlier:
        return given
    before = earlier[-1]
    if not given:
        with table.blamed():
            _check_kind(name, before.name, before.gives, list(takes.values()))
        given = {BY_KIND: before.name}
    # A video from a still needs a prompt too, and the still's is the natural one.
    if "prompt" in takes and not (BY_KIND in given and before.gives == "text"):
        return _prompt_of(earlier) | given
    return given


def _check_kind(name: str, source: str, kind: Kind | None, wanted: Sequence[Kind]) -> None:
    if kind and kind not in wanted:
        raise InputError(
            f"{source} gives {kind}, and {name} needs {' or '.join(wanted)} there. Name another stage, or put one "
            "between them that converts it."
        )


def _prompt_of(earlier: Sequence[Entry]) -> dict[str, str]:
    """Return the prompt that the last of these stages was given, if it had one."""
    inputs = earlier[-1].link.inputs
    if "prompt" in inputs:
        return {"prompt": inputs["prompt"]}
    if "prompt" not in find(earlier[-1].task).takes:
        return {}
    return {"prompt": f"{{{inputs.get(BY_KIND, 'prompt')}}}"}

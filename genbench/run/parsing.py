"""Turns options as a user gave them into Options, and back into a command line."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from genbench import tasks
from genbench.core.errors import InputError
from genbench.core.masking import mask
from genbench.core.options import DECLARED, Options, flag
from genbench.core.quantities import items
from genbench.tasks import TASKS

Given = dict[str, Any]  # options as the user typed them, by name


def accepted(command: str, task: str | None = None) -> list[str]:
    """The names of the options that a command takes, for one task or for any."""
    return [
        name
        for name, one in DECLARED.items()
        if command in one.metadata["commands"]
        and (task is None or not one.metadata["by_task"] or name in TASKS[task].options)
        and (task is None or name not in TASKS[task].lacks)
    ]


def parse(given: Mapping[str, Any], task: str | None = None, command: str = "run") -> Options:
    """Check and convert options as a user gave them, or raise InputError. None counts as not given."""
    if task is not None:
        tasks.find(task)
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if name not in DECLARED:
            raise InputError(f"There is no option {name!r}. `genbench {task} --help` lists them.")
        if name not in accepted(command, task):
            subject = (
                task if name in accepted(command) else "this run folder" if command == "rescore" else command
            )
            raise InputError(f"{flag(name)} does not apply to {subject}. Leave it out.")
        try:
            if re.search("[\ud800-\udfff]", f"{value}"):
                raise ValueError("is not valid UTF-8. Rename it")
            values[name] = (DECLARED[name].metadata["parse"] or _plain)(value)
        except ValueError as error:
            raise InputError(f"{flag(name)} {' '.join(items(value))} {error}.") from None
    try:
        return TypeAdapter(Options).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        rule = (
            fault["msg"]
            .replace("Input should be greater than 0", "must be more than 0")
            .replace("Input should", "must")
        )
        raise InputError(f"{flag(str(fault['loc'][0]))} {rule}, not {fault['input']}.") from None


def spelled_out(given: Given) -> Given:
    """Turn --concurrency 1,2,4 into the sweep that it is short for."""
    if "," not in (loads := ",".join(items(given.get("concurrency", "")))):
        return given
    return given | {"concurrency": None, "sweep": f"concurrency={loads} {given.get('sweep') or ''}".strip()}


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not abs(value) < float("inf"):
        raise ValueError("is not a number of more than 0. Give a finite one")
    return str(value) if isinstance(value, Path) else value


def as_flags(given: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that give these options."""
    changed = {name: value for name, value in given.items() if value not in (None, DECLARED[name].default)}
    return [
        flag(name) if value is True else f"{flag(name)}={one}"
        for name, value in changed.items()
        for one in items(value)
    ]


def as_command(arguments: Sequence[str]) -> str:
    """The command, for the record: without its secrets."""
    return shlex.join(["genbench", *map(mask, arguments)]).encode(errors="replace").decode()

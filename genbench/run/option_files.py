"""TOML files in which each table holds a run's options: a suite's workloads, and a pipeline's stages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from genbench.core import text
from genbench.core.errors import InputError
from genbench.core.quantities import items
from genbench.run import parsing

PATHS = (
    *("prompts", "dataset", "profile", "model", "latent", "baseline", "documents", "reranker"),
    *("system", "workflow", "alignment_model", "pipeline", "traffic"),
)
PATHS_WITH_SUFFIX = ("engine", "lora")  # as in FILE.py:NAME and FILE:SCALE


@dataclass(frozen=True)
class Table:
    """A table's values, with its place in the file."""

    path: Path
    values: dict[str, Any]  # with _ for - in each key
    lines: tuple[tuple[int, str], ...]  # each with its number

    @contextmanager
    def blamed(self, key: str = "") -> Iterator[None]:
        """Put the line of that key, or of the table, in front of an InputError."""
        try:
            yield
        except InputError as error:
            pattern = rf"\W*{re.escape(key).replace('_', '[-_]')}\W*[=.\]]"
            found = (number for number, line in self.lines if key and re.match(pattern, line))
            raise InputError(f"{self.path}, line {next(found, self.lines[0][0])}: {error}") from None

    def without(self, *keys: str) -> "Table":
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def options(self, task: str) -> parsing.Given:
        """Check the values as options of the task. Return them, with each path relative to the file's folder."""
        for key, value in self.values.items():
            with self.blamed(key):
                parsing.parse({key: value}, task)
        return {key: _beside(self.path.resolve().parent, key, value) for key, value in self.values.items()}


def read(path: Path, kind: str) -> tuple[Table, list[Table]]:
    """Return what stands outside any [[kind]], and each such table. There must be one."""
    fields, lines = text.read_settings(path), tuple(enumerate(text.read_text(path).split("\n"), 1))
    tables = fields.pop(kind, None)
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} has no {kind}. Begin each with the line [[{kind}]].")
    starts = [number - 1 for number, line in lines if re.match(rf"\s*\[\[\W*{kind}\W*\]\]", line)]

    def table(values: dict[str, Any], own: slice) -> Table:
        renamed = {key.replace("-", "_"): value for key, value in values.items()}
        return Table(path, renamed, lines[own] if len(starts) == len(tables) else lines)

    places = (slice(*[*starts, None][place : place + 2] or [None]) for place in range(len(tables)))
    return table(fields, slice(None)), list(map(table, tables, places))


def _beside(folder: Path, key: str, value: Any) -> Any:
    """Make the path in an option's value absolute, if it is there beside the file."""
    if isinstance(value, list) and key in (*PATHS, *PATHS_WITH_SUFFIX):
        return [_beside(folder, key, one) for one in items(value)]
    if not isinstance(value, str) or key not in (*PATHS, *PATHS_WITH_SUFFIX):
        return value
    head, colon, tail = value.rpartition(":")
    for file, rest in [(value, "")] * (key != "engine") + [(head, colon + tail)] * (key in PATHS_WITH_SUFFIX):
        if file and (place := folder / Path(file).expanduser()).exists():
            return f"{place}{rest}"
    return value

"""The points of a sweep."""

import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from genbench import options
from genbench.errors import InputError
from genbench.names import TaskName

Given = dict[str, Any]  # options as the user typed them

MAX_POINTS = 64
EXAMPLE = '--sweep "dtype=fp32,bf16 engine=reference,fast"'
SWEEPABLE = ("dtype", "engine", "batch_size", "steps")
FAST_ONLY = ("optimise", "step_cache")


def points(task: TaskName, given: Given) -> dict[str, tuple[Given, Given]]:
    """Each point's own values and all its options, by a name that is fit for a folder."""
    axes = _axes(task, given["sweep"])
    grid = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    if len(grid) > MAX_POINTS:
        raise InputError(
            f"That sweep has {len(grid)} points, and the limit is {MAX_POINTS}. Sweep fewer values."
        )
    named: dict[str, tuple[Given, Given]] = {}
    for point in grid:
        chosen = without(given, "sweep") | point
        if "engine" in axes and chosen["engine"] != "fast":
            if chosen["engine"] == "reference" and chosen.get("dtype") == "fp8":
                continue
            chosen = without(chosen, *FAST_ONLY)
        name = "_".join(f"{axis.replace('_', '-')}-{_word(value)}" for axis, value in point.items())
        named[f"{name}-{len(named) + 1}" if name in named else name] = point, chosen
    if not named:
        raise InputError("The reference engine has no fp8, so that sweep has no point. Add engine=fast.")
    return named


def _axes(task: TaskName, sweep: str) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for term in re.split(r"[;\s]+", re.sub(r"\s*([=,])\s*", r"\1", sweep).strip("; ")):
        name, _, listed = term.partition("=")
        name, values = name.replace("-", "_"), list(dict.fromkeys(listed.split(",")))
        try:
            if name not in SWEEPABLE or name in axes or not all(values):
                raise InputError(
                    f"Give each of dtype, engine, batch-size and steps at most once, as in {EXAMPLE}."
                )
            for value in values:
                options.parse({name: value}, task)
        except InputError as error:
            raise InputError(f"Cannot sweep {term!r}. {error}") from None
        axes[name] = values
    return axes


def _word(value: str) -> str:
    """The end of a value, which may be a path, in characters that any file system takes."""
    return re.sub(r"[^\w.]+", "-", re.split(r"[/\\]", value.rstrip("/\\"))[-1], flags=re.ASCII)[-40:]


def without(given: Mapping[str, Any], *names: str) -> Given:
    return {name: value for name, value in given.items() if name not in names}

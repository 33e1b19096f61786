"""The points of a sweep."""

import re
from dataclasses import replace
from itertools import product
from typing import Any, get_args

from genbench.errors import InputError
from genbench.names import Dtype
from genbench.options import Options

MOST_POINTS = 64
EXAMPLE = '--sweep "dtype=fp32,bf16 engine=reference,fast"'
CHOICES = {"dtype": get_args(Dtype), "engine": ("reference", "fast")}
COUNTS = ("batch_size", "steps")


def points(options: Options) -> dict[str, Options]:
    """Each point's options, by a name that is fit for a folder."""
    axes: dict[str, list[Any]] = {}
    for term in re.split(r"[;\s]+", re.sub(r"\s*([=,])\s*", r"\1", options.sweep or "").strip("; ")):
        name, _, listed = term.partition("=")
        name, values = name.replace("-", "_"), list(dict.fromkeys(listed.split(",")))
        if name in CHOICES and set(values) <= set(CHOICES[name]) and name not in axes:
            axes[name] = values
        elif (
            name in COUNTS and name in vars(options) and all(map(str.isdecimal, values)) and name not in axes
        ):
            axes[name] = [int(value) for value in values]
        else:
            raise InputError(
                f"Cannot sweep {term!r}. Give each of dtype, engine, batch-size and (but for speech) steps at "
                f"most once, as in {EXAMPLE}."
            )
    grid = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    if len(grid) > MOST_POINTS:
        raise InputError(
            f"That sweep has {len(grid)} points, and the limit is {MOST_POINTS}. Sweep fewer values."
        )
    found = {}
    for point in grid:
        name = "_".join(f"{axis.replace('_', '-')}-{value}" for axis, value in point.items())
        chosen = replace(options, sweep=None, **point)
        # What only the fast engine takes is for its points.
        if chosen.engine == "reference" and "engine" in axes:
            if chosen.dtype == "fp8":
                continue
            chosen = without(chosen, "optimise", "step_cache")
        found[name] = chosen
    if not found:
        raise InputError("The reference engine has no fp8, so that sweep has no point. Add engine=fast.")
    return found


def flags(name: str) -> str:
    """The options that make the point of that name."""
    return " ".join("--{} {}".format(*term.rsplit("-", 1)) for term in name.split("_"))


def without(options: Options, *names: str) -> Options:
    unset: dict[str, Any] = {name: None for name in names if name in vars(options)}
    return replace(options, **unset)

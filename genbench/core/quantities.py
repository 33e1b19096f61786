"""Reads the values of options and profiles as people write them. A ValueError's text reads on from the value."""

import re
from collections.abc import Iterable, Mapping

SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
BYTES = {"mb": 1e6, "gb": 1e9, "tb": 1e12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
ALL_METRICS = "*"


def _quantity(text: object, units: Mapping[str, float], remedy: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?([a-z%]*)", str(text).strip().lower())
    if not match or match[2] not in units or float(match[1]) > 1e15:
        raise ValueError(remedy)
    return float(match[1]) * units[match[2]]


def seconds(text: object) -> float:
    remedy = "is not a length of time of more than 0. Write it as 90s, 45m or 8h"
    if not 0 < (value := _quantity(text, SECONDS, remedy)) < 1e9:
        raise ValueError(remedy)
    return value


def size(text: object) -> int:
    """Return a size in bytes."""
    return round(_quantity(text, BYTES, "is not a size. Write it with its unit, as 40GB or 512MiB"))


def share(text: object) -> float:
    """Return a percentage as a fraction. A bare number is refused, as 2 and 0.02 could each mean either thing."""
    return _quantity(text, {"%": 1}, "is not a percentage. Write it with its sign, as 2%") / 100


def items(given: object) -> list[str]:
    """Return the values of a repeatable option. From Python or TOML it may also be one value, or a table."""
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, value in given.items()]
    return (
        [str(one) for one in given]
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [str(given)]
    )


def pairs(given: object) -> dict[str, str]:
    parts = [one.partition("=") for one in items(given)]
    if not all(name.strip() and sign for name, sign, _ in parts):
        raise ValueError("has no name or no value. Write it as NAME=VALUE")
    return {name.strip(): value for name, _, value in parts}


def tolerances(given: object) -> dict[str, float]:
    """Return shares by metric. One that names no metric is under ALL_METRICS."""
    parts = [one.rpartition("=") for text in items(given) for one in re.split(r"(?<=%)\s*,", text)]
    shares = {name.strip() or ALL_METRICS: share(value) for name, _, value in parts}
    if max(shares.values(), default=0) >= 1:
        raise ValueError("would let any output pass. Give less than 100%")
    return shares

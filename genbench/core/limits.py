"""Named limits, such as latency.p95=90s: how they are written, and what their names mean."""

import re

from genbench.core import quantities

# The times that a limit can be set on, with what a sentence calls each. A task's `measures` are those that it has.
MEASURES = {
    "latency": "latency",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "first_audio": "time to first audio",
    "underrun": "underrun",
}
ERROR_RATE = "error_rate"  # the share of requests that may fail; every other limit is in seconds
SERVER_LIMIT = "latency.p99"  # which --latency-bound sets

Limits = dict[str, float]  # by MEASURE.STATISTIC, or ERROR_RATE


def parse(given: object) -> Limits:
    """Read limits as a user writes them, or raise a ValueError whose text reads on from them."""
    limits: Limits = {}
    for text in (one for item in quantities.items(given) for one in item.split(",")):
        name, _, value = (part.strip().lower() for part in text.partition("="))
        name, bound = (name, _error_rate(value)) if name == ERROR_RATE else (_name(name), _seconds(value))
        if limits.setdefault(name, bound) != bound:
            raise ValueError(f"sets {name} twice. Give it once")
    return limits


def _name(text: str) -> str:
    measure, _, statistic = text.partition(".")
    if measure not in MEASURES:
        raise ValueError(
            f"is not a limit. Write it as latency.p95=90s, with one of {', '.join(MEASURES)}, or as error_rate=1%"
        )
    if statistic in ("mean", "max"):
        return text
    if not re.fullmatch(r"p\d{1,2}(\.\d{1,4})?", statistic) or not float(statistic[1:]):
        raise ValueError(
            f"names no statistic. Write {measure}.mean, {measure}.max or a percentile, as {measure}.p95"
        )
    return f"{measure}.p{float(statistic[1:]):g}"


def _seconds(text: str) -> float:
    if not text[-1:].isalpha():  # other tools count TTFT and TPOT in milliseconds
        raise ValueError("has no unit. Write the time as 90s or 100ms")
    return quantities.seconds(text)


def _error_rate(text: str) -> float:
    if (share := quantities.share(text)) >= 1:
        raise ValueError("would let every request fail. Give less than 100%")
    return share


def on_times(limits: Limits) -> Limits:
    """Return the limits that are in seconds."""
    return {name: bound for name, bound in limits.items() if name != ERROR_RATE}


def split(name: str) -> tuple[str, str]:
    """Return the measure and the statistic of a limit that is in seconds."""
    measure, _, statistic = name.partition(".")
    return measure, statistic


def subject(name: str) -> str:
    """Return what a sentence calls the limited figure, such as "p95 latency"."""
    if name == ERROR_RATE:
        return "error rate"
    measure, statistic = split(name)
    return f"{statistic} {MEASURES[measure]}"


def amount(name: str, value: float) -> str:
    """Return a limit's bound as a sentence gives it."""
    return f"{100 * value:g}%" if name == ERROR_RATE else f"{value:g} s"


def in_words(limits: Limits) -> str:
    return ", ".join(f"{subject(name)} at most {amount(name, bound)}" for name, bound in limits.items())


def written(name: str, bound: float) -> str:
    """Return the limit as `parse` reads it."""
    return f"{name}={100 * bound:g}%" if name == ERROR_RATE else f"{name}={bound:g}s"

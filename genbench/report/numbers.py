"""Figures and verdicts as every report writes them."""

import math

from genbench import metrics
from genbench.core.records import Replay

SCENARIOS = {
    "single-stream": "one request at a time",
    "offline": "the whole job at once",
    "server": "random arrivals under a latency bound",
    "multi-stream": "one group of requests at a time",
    "concurrency": "a fixed number of requests in flight",
    "replay": "the arrivals of a request log",
}


def figure(value: float | None, digits: int = 3) -> str:
    """Return that many significant digits, and never an exponent."""
    if value is None:
        return "n/a"
    if value == 0:
        return "0"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def roughly(value: float) -> str:
    """Return three significant digits, even of a large number."""
    return figure(float(f"{value:.3g}"))


def seconds(value: float | None) -> str:
    return "n/a" if value is None else f"{figure(value)} s"


def stretch(replay: Replay) -> str:
    """Return what a run replays, in words."""
    since = f" from {replay.start.replace('T', ' ').replace('+00:00', ' UTC')}" if replay.start else ""
    rate = f", at {replay.rate_scale:g} times the logged rate" if replay.rate_scale != 1 else ""
    return f"{count(replay.requests, 'request')} of {replay.name}{since}, in {seconds(replay.span_s)}{rate}"


def share(value: float) -> str:
    """Return a percentage that is rounded down, so that only the whole is 100%."""
    return f"{math.floor(round(1000 * value, 6)) / 10:g}%"


def score(name: str, value: float) -> str:
    unit = metrics.find(name).unit
    return f"{value:.{2 if unit or abs(value) > 1 else 4}f}{unit}"


def named_score(name: str, value: float) -> str:
    return f"{metrics.find(name).label} {score(name, value)}"


def count(amount: int, unit: str) -> str:
    """Return a count with its unit, such as "1 clip" or "1,633 clips"."""
    return f"{amount:,} {unit}{'s' * (amount != 1)}"

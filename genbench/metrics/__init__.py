"""Metrics: what each score means, and the checker that measures it. Importing this does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pkgutil import resolve_name

from genbench.errors import InputError
from genbench.metrics.base import Checker
from genbench.metrics.vbench.definitions import DIMENSIONS
from genbench.records import Generation, Judging


@dataclass(frozen=True)
class Metric:
    label: str
    module: str  # under genbench.metrics. Its `checker(generation, judging)` returns the checker.
    unit: str = ""
    higher_is_better: bool = True
    tolerance: float | None = None  # the share of a baseline's score that may be lost; None: not compared
    by_sample: bool = True  # whether one sample's share of it is a figure worth showing


# The tolerances of CLIP and FID are the half-widths of MLPerf's windows.
METRICS = {
    "vbench": Metric("VBench", "vbench", tolerance=0.01, by_sample=False),
    **{name: Metric(name.replace("_", " ").capitalize(), "vbench") for name in DIMENSIONS},
    "word_accuracy": Metric("Word accuracy", "wer", "%", tolerance=0.01, by_sample=False),
    "wer": Metric("WER", "wer", "%", higher_is_better=False),
    "clip": Metric("CLIP", "clip", tolerance=0.002),
    "fid": Metric("FID", "fid", higher_is_better=False, tolerance=0.02, by_sample=False),
}


def find(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"There is no metric {name!r}. Use one of {', '.join(METRICS)}.")
    return METRICS[name]


def checkers(names: Iterable[str], generation: Generation, judging: Judging) -> list[Checker]:
    """The checkers that measure these metrics, each once."""
    modules = dict.fromkeys(find(name).module for name in names)
    return [resolve_name(f"genbench.metrics.{module}:checker")(generation, judging) for module in modules]

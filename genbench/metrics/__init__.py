"""Metrics: what each score means, and the checker that measures it. Importing this does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from pkgutil import resolve_name

from genbench.core.errors import InputError
from genbench.core.records import Generation, SampleScores, Scores, Scoring
from genbench.metrics.base import Checker
from genbench.metrics.statistics import STATISTICS, Statistic
from genbench.metrics.vbench.definitions import DIMENSIONS
from genbench.tasks.base import Task

ALL_STATISTICS = "pictures"  # stands for them in a task's metrics, and in the one check that they share


@dataclass(frozen=True)
class Metric:
    label: str
    module: str | None  # its `checker(generation, scoring)` returns the checker.
    unit: str = ""
    higher_is_better: bool = True
    tolerance: float | None = None  # the share of a baseline's score that may be lost; None: not compared
    two_sided: bool = False  # whether a gain of that much fails too
    ceiling: float | None = None  # of a fault's share, which is shown only if not 0. Over it, any run fails
    gross_loss: float = 0.12  # a share that even a small sample does not lose by chance
    by_sample: bool = True  # whether one sample's share of it is a figure worth showing
    parts: tuple[str, ...] = ()  # it is 100 times the mean of these metrics
    stands_in_for: str | None = None  # the metric in whose place it is given when some parts are lacking
    counts: tuple[str, str] | None = None  # of a percentage: the names under which its two terms are reported
    sufficient: bool = True  # whether it can give a pass on its own
    needs_reference: bool = False  # it is a distance to a set whose statistics must be downloaded
    seeded: bool = False  # it varies between seeds, so its tolerance widens where the outputs differ
    # The metric that shows whether they differ, where this one is at its best in most samples of any seed.
    seeds_show_in: str | None = None
    complement: str | None = None  # the name of 100% minus it, in which its limit is stated too
    replaces: str | None = None  # the metric that is not compared once --tolerance names this one
    # Set for a picture or motion statistic. Those are kept sample by sample, but are no column of a ScoreTable.
    statistic: Statistic | None = None


_VBENCH = Metric(
    "VBench", "genbench.metrics.vbench", tolerance=0.01, by_sample=False, parts=DIMENSIONS, seeded=True
)
_ROUGE = Metric("ROUGE-1", "genbench.metrics.rouge", tolerance=0.01, seeded=True)
_SPOKEN = "genbench.metrics.spoken"
_RECALL = Metric("Document recall", "genbench.metrics.recall", "%", tolerance=0.02)
_PICTURES = Metric("Picture statistics", "genbench.metrics.pictures", by_sample=False, sufficient=False)
_REPLIES = Metric("Replies", "genbench.metrics.replies", "%", sufficient=False)
_FAULTS = replace(_REPLIES, higher_is_better=False, by_sample=False, ceiling=50)
# The tolerances of CLIP and FID are the half-widths of MLPerf's windows.
METRICS = {
    "vbench": _VBENCH,
    "vbench_mean": replace(_VBENCH, label="Mean of the dimensions", stands_in_for="vbench"),
    **{name: Metric(name.replace("_", " ").capitalize(), _VBENCH.module) for name in DIMENSIONS},
    "word_accuracy": Metric(
        "Word accuracy",
        "genbench.metrics.wer",
        "%",
        tolerance=0.01,
        gross_loss=0.05,
        by_sample=False,
        complement="WER",
    ),
    "wer": Metric(
        "WER",
        "genbench.metrics.wer",
        "%",
        higher_is_better=False,
        counts=("errors", "words"),
        replaces="word_accuracy",
    ),
    "rouge1": _ROUGE,
    "rouge2": replace(_ROUGE, label="ROUGE-2"),
    "rougeL": replace(_ROUGE, label="ROUGE-L"),
    "rougeLsum": replace(_ROUGE, label="ROUGE-Lsum"),
    "gen_len": Metric("Characters in a reply", _ROUGE.module, sufficient=False),
    "exact_match": replace(_REPLIES, label="Exact match", tolerance=0.01, seeded=True, sufficient=True),
    "tool_call_match": replace(_REPLIES, label="Tool calls as recorded"),
    # These two are against the baseline's replies, so its own score is 100%.
    "agreement": replace(_REPLIES, label="Same next word", tolerance=0.05, sufficient=True),
    "overlap": replace(_REPLIES, label="Word overlap", tolerance=0.65),
    # MLPerf allows the same.
    "reply_length": replace(
        _REPLIES, label="Reply length", unit=" characters", tolerance=0.1, two_sided=True, by_sample=False
    ),
    "spoken_word_accuracy": Metric(
        "Word accuracy",
        _SPOKEN,
        "%",
        tolerance=0.01,
        gross_loss=0.05,
        complement="WER",
        seeded=True,
        seeds_show_in="pace",
    ),
    "endings": Metric("Endings heard", _SPOKEN, "%", by_sample=False, sufficient=False),
    "pace": Metric(
        "Pace", _SPOKEN, " letters/s", tolerance=0.1, two_sided=True, by_sample=False, sufficient=False
    ),
    "bandwidth": Metric("Bandwidth", _SPOKEN, " kHz", tolerance=0.1, by_sample=False, sufficient=False),
    "loops": replace(_FAULTS, label="Replies that loop"),
    "canned": replace(_FAULTS, label="Replies that copy another"),
    "document_recall": _RECALL,
    "answer_recall": replace(_RECALL, label="Answer recall"),
    "passage_recall": replace(_RECALL, label="Recall of the baseline's passages", tolerance=0.1),
    "passages": Metric("Passages returned", _RECALL.module, by_sample=False, sufficient=False),
    "clip": Metric("CLIP", "genbench.metrics.clip", tolerance=0.002, seeded=True),
    "fid": Metric(
        "FID",
        "genbench.metrics.fid",
        higher_is_better=False,
        tolerance=0.02,
        by_sample=False,
        needs_reference=True,
        seeded=True,
    ),
    "alignment": Metric(
        "Alignment", "genbench.metrics.alignment", tolerance=0.02, sufficient=False, seeded=True
    ),
    "prompt_match": Metric("Prompt match", "genbench.metrics.alignment", sufficient=False),
    "first_frame": Metric(
        "First frame", "genbench.metrics.similarity", tolerance=0.02, sufficient=False, seeded=True
    ),
    "sameness": Metric("Sameness", "genbench.metrics.sameness", "%", tolerance=0.03),
    ALL_STATISTICS: _PICTURES,
    **{name: replace(_PICTURES, label=one.label, statistic=one) for name, one in STATISTICS.items()},
    # These have no checker: they say how far each output is from the baseline's.
    "psnr": Metric("PSNR", None, " dB", sufficient=False),
    "ssim": Metric("SSIM", None, sufficient=False),
    "lpips": Metric("LPIPS", None, higher_is_better=False, sufficient=False),
}


def find(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"There is no metric {name!r}. Use one of {', '.join(METRICS)}.")
    return METRICS[name]


def checkers(names: Iterable[str], generation: Generation, scoring: Scoring) -> list[Checker]:
    """Return the checkers that measure these metrics, each once."""
    modules = dict.fromkeys(find(name).module for name in names if find(name).module)
    return [resolve_name(f"{module}:checker")(generation, scoring) for module in modules]


def of_task(task: Task, scoring: Scoring) -> list[Checker]:
    """Return the checkers of a run: those of its task's own metrics, and of the ones that it adds."""
    return checkers((*task.default_metrics, *scoring.metrics), task.generation, scoring)


def paired(ours: Scores, theirs: Scores) -> tuple[Scores, Scores]:
    """Return both with the scores that compare the texts they keep, in which the baseline has 100%.

    The module of a checker that keeps texts has `against_baseline(ours, theirs)`, which returns a sample's Shares.
    """
    if not (shared := sorted(ours.texts.keys() & theirs.texts.keys())):
        return ours, theirs
    modules = (import_module(module) for name in ours.per_sample if (module := find(name).module))
    compare = next(module.against_baseline for module in modules if hasattr(module, "against_baseline"))
    own: dict[str, SampleScores] = {}
    perfect: dict[str, SampleScores] = {}
    for index in shared:
        for name, (amount, weight) in compare(ours.texts[index], theirs.texts[index]).items():
            own.setdefault(name, {})[index] = amount, weight
            perfect.setdefault(name, {})[index] = 100 * weight, weight
    return ours.replace(per_sample=ours.per_sample | own), theirs.replace(
        per_sample=theirs.per_sample | perfect
    )

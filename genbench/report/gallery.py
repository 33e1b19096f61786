"""The outputs that a run's page shows: broken ones first, then the worst."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from genbench import metrics, stats
from genbench.errors import BrokenOutput
from genbench.metrics.wer import forgive_compounds, read_transcript
from genbench.records import Measurement, Scores
from genbench.report import wording
from genbench.store import RunFolder
from genbench.tasks import TASKS

MAX_SHOWN = {"video": 12, "image": 24, "text": 20}  # by media type
MAX_TEXT = 600  # characters
MAX_TRANSCRIPT = 200  # words


@dataclass(frozen=True)
class Item:
    index: int
    text: str
    link: str | None  # relative to the page; None if the file is not there
    problem: str | None
    scores: list[str]
    words: list[tuple[str, str]] = field(default_factory=list)  # each "same", "missed" or "wrong"


def items(folder: RunFolder) -> tuple[list[Item], int]:
    """Return the outputs to show, and how many there are in all."""
    lines, scores = folder.lines(), folder.scores()
    kept = {line.index: line for line in lines if line.file}
    problems = {line.index: line.problem for line in lines if line.problem}
    every = scores.tallies if scores else {}
    tallies = {
        name: every[name] for name, metric in metrics.METRICS.items() if name in every and metric.by_sample
    }
    places: dict[int, list[float]] = defaultdict(list)
    for name, tally in tallies.items():
        for place, index in enumerate(stats.worst(name, tally)):
            places[index].append(place / len(tally))
    unmeasured = set(scores.samples) - set(places) if scores and scores.problems else set()
    ordered = sorted(
        kept.keys() | problems.keys(),
        key=lambda index: (
            index not in problems,
            index not in unmeasured,
            fmean(places.get(index, [1])),
            index,
        ),
    )
    media_type = TASKS[folder.run.settings.workload].media_type
    shown, is_text = ordered[: MAX_SHOWN[media_type]], media_type == "text"
    measured = _measurements(folder, shown) if is_text else {}
    gallery = []
    for index in shown:
        there = index in kept and folder.output(kept[index]).is_file()
        words = _marked(measured[index], scores) if index in measured and scores else []
        if is_text and there and not words:
            try:
                words = [("same", _cut(read_transcript(folder.output(kept[index]))))]
            except BrokenOutput as broken:
                problems.setdefault(index, str(broken))
        gallery.append(
            Item(
                index=index,
                text=_cut(folder.samples[index].text or ""),
                link=f"outputs/{kept[index].file}" if there else None,
                problem=problems.get(index) or (None if there else "is no longer in outputs/"),
                scores=[
                    wording.named_score(name, tally[index][0] / tally[index][1])
                    for name, tally in tallies.items()
                    if index in tally and tally[index][1]
                ],
                words=words,
            )
        )
    return gallery, len(ordered)


def _cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\u2026"


def _measurements(folder: RunFolder, shown: list[int]) -> dict[int, Measurement]:
    wanted = {index for index in shown if folder.samples[index].text is not None}
    return {
        line.index: line.found
        for _, line in folder.measurements.entries()
        if line.index in wanted and {"reference", "hypothesis"} <= line.found.keys()
    }


def _marked(measurement: Measurement, scores: Scores) -> list[tuple[str, str]]:
    """The words as the scorer compared them, so that what is marked is what was counted."""
    said, heard = measurement["reference"].split(), measurement["hypothesis"].split()
    if scores.judges.get("language") == "en":
        said, heard = forgive_compounds(said, heard)
    cut = max(len(said), len(heard)) > MAX_TRANSCRIPT
    # Aligning hours of speech would be slow; twice what is shown keeps the cut's false errors out of sight.
    said, heard = said[: 2 * MAX_TRANSCRIPT], heard[: 2 * MAX_TRANSCRIPT]
    words: list[tuple[str, str]] = []
    for equal, run in groupby(Levenshtein.opcodes(said, heard), lambda step: step.tag == "equal"):
        steps = list(run)
        first, last = steps[0], steps[-1]
        words += [
            ("same" if equal else "wrong", word[:40]) for word in heard[first.dest_start : last.dest_end]
        ]
        words += [("missed", word[:40]) for word in said[first.src_start : last.src_end] if not equal]
    return [*words[:MAX_TRANSCRIPT], ("same", "\u2026")] if cut else words

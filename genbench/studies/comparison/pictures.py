"""What only a comparison's page shows: its charts, and the same samples side by side."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from genbench import metrics, tasks
from genbench.core.errors import BrokenOutput
from genbench.core.result import Interval
from genbench.core.store import RunFolder
from genbench.report import blocks
from genbench.report.blocks import Block
from genbench.report.numbers import figure, named_score, score
from genbench.report.run_page import headline_scores
from genbench.studies.comparison import ranking
from genbench.studies.comparison.ranking import Entry, Table
from genbench.studies.comparison.rows import Row
from genbench.tasks.base import Task
from genbench.tasks.pixels import PixelTask

MAX_SAMPLES_SHOWN = 6
MAX_TEXT = 400  # characters
THUMBNAIL_PX = 384


def _corner(top: bool, left: bool) -> str:
    return f"Best at the {'top' if top else 'bottom'} {'left' if left else 'right'}."


def charts(table: Table, with_cost: bool = True) -> Iterator[blocks.Chart]:
    """Yield cost and each main score against speed."""
    speed, timed = table.figure, [entry for entry in table.entries if entry.value]

    def point(entry: Entry, y: float, text: str, y_span: Interval | None = None) -> blocks.Point:
        row, hint = entry.row, f"{entry.row.name}: {entry.speed_text}, {text}, {entry.verdict_text}"
        tone: blocks.Tone = row.verdict if row.verdict != "pass" else "" if row.kind == "run" else "soft"
        spans = {"x_span": entry.interval, "y_span": y_span}
        return blocks.Point(entry.value or 0, y, row.name, hint, tone, not entry.rank, False, **spans)

    def chart(title: str, y: blocks.Axis, note: str, points: Sequence[blocks.Point]) -> blocks.Chart:
        note += " Hollow points are not ranked." * any(one.hollow for one in points)
        x = blocks.Axis(f"{speed.label} ({speed.unit})")
        return blocks.Chart(f"{title} against speed", x, y, note, points=points)

    for currency, priced in ranking.by_currency(timed if with_cost else ()).items():
        y = blocks.Axis(f"{currency} per {table.task.priced_unit}", "zero-or-log")
        points = [point(entry, quote.amount or 0, quote.text) for entry, quote in priced]
        yield chart("Cost", y, _corner(top=False, left=speed.is_latency), points)
    # Scores share an axis only if the same kind of scoring model gave them.
    for note in dict.fromkeys(entry.row.score_note for entry in timed):
        alike = [entry for entry in timed if entry.row.score_note == note]
        names = [name for name in metrics.METRICS if any(name in entry.row.scores for entry in alike)]
        for name in headline_scores(table.task, names) or names[:1]:
            metric, scored = (
                metrics.find(name),
                [(one, one.row.scores[name]) for one in alike if name in one.row.scores],
            )
            points = [point(one, y, score(name, y), one.row.score_intervals.get(name)) for one, y in scored]
            limits = {
                ("threshold", limit) for one, _ in scored for limit in one.row.score_limits.get(name, ())
            }
            if len(points) > 1:
                y = blocks.Axis(metric.label, marks=sorted(limits))
                yield chart(
                    metric.label, y, note or _corner(metric.higher_is_better, speed.is_latency), points
                )


def tradeoff_charts(table: Table) -> Iterator[blocks.Chart]:
    """Yield each group's quality against speed and against cost, with a line through the unbeaten runs."""
    speed = table.figure
    for entries in (group.entries for group in table.groups):
        if not (quality := entries[0].quality):
            continue
        aspects = [
            (
                "speed",
                f"{speed.label} ({speed.unit})",
                speed.is_latency,
                [(one, one.value or 0) for one in entries],
            )
        ]
        for currency, priced in ranking.by_currency(entries).items():
            amounts = [(entry, quote.amount or 0) for entry, quote in priced]
            aspects.append(("cost", f"{currency} per {table.task.priced_unit}", True, amounts))
        for aspect, label, less_is_better, values in aspects:
            front = ranking.unbeaten([(entry, x if less_is_better else -x) for entry, x in values])
            points = [
                blocks.Point(
                    x, own.value, entry.row.name, f"{entry.row.name}: {hint}", hollow=entry not in front
                )
                for entry, x in values
                if (own := entry.quality) and (hint := f"{named_score(own.name, own.value)}, {figure(x)}")
            ]
            metric, line = (
                metrics.find(quality.name),
                sorted((one.x, one.y) for one in points if not one.hollow),
            )
            note = f"{_corner(metric.higher_is_better, less_is_better)} No run beats a filled point on both."
            axes = blocks.Axis(label), blocks.Axis(metric.label)
            yield blocks.Chart(f"{metric.label} against {aspect}", *axes, note, [blocks.Line(line)], points)


def side_by_side(rows: Sequence[Row]) -> Iterator[Block]:
    """Yield evenly spaced samples, each with every run's output."""
    folders, (shared, _) = (
        [RunFolder(row.raw.folder) for row in rows if row.raw.folder],
        ranking.shared_scores(rows),
    )
    if len(folders) < len(rows) or not (count := min(MAX_SAMPLES_SHOWN, len(shared))):
        return
    yield blocks.Heading("The same samples, side by side", level=3)
    yield blocks.Sentence("They are evenly spaced through those that all the runs scored.", "soft")
    runs = [
        (row, folder, tasks.create(folder.run.settings), folder.kept())
        for row, folder in zip(rows, folders, strict=True)
    ]
    for index in (shared[place * len(shared) // count] for place in range(count)):
        outputs = [_output(row, task, folder.output(kept[index]), index) for row, folder, task, kept in runs]
        sample = folders[0].samples[index]
        yield blocks.Gallery(
            outputs, _shortened(sample.prompt or sample.reference.get("text") or f"Sample {index}")
        )


def _output(row: Row, task: Task, path: Path, index: int) -> blocks.Output:
    """Return an output with its scores. Pictures are embedded, so that the page stays one file."""
    per_sample = row.raw.scores.per_sample if row.raw.scores else {}
    terms = {
        name: per_sample.get(name, {}).get(index, (0, 0))
        for name, one in metrics.METRICS.items()
        if one.by_sample
    }
    scores = " \xb7 ".join(
        named_score(name, amount / weight) for name, (amount, weight) in terms.items() if weight
    )
    files, text = [], ""
    try:
        for still in task.stills(path)[1] if isinstance(task, PixelTask) else ():
            image, file = Image.fromarray(still), io.BytesIO()
            image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
            image.save(file, "JPEG")
            files.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
        if not files and isinstance(data := task.read(path), str):
            text = _shortened(data)
    except BrokenOutput as broken:
        text = f"{broken}."
    return blocks.Output(row.name, files, text, [scores])


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\u2026"

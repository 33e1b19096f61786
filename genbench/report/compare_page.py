"""The comparison as one HTML file, which opens offline."""

import datetime
from collections import defaultdict
from collections.abc import Iterator

from genbench import metrics
from genbench.report import charts, pages, wording
from genbench.report.comparison import Comparison, Entry, Table
from genbench.report.rows import headline_scores
from genbench.result import STANDING, Interval


def render(made: Comparison) -> str:
    return pages.render(
        "compare.html",
        comparison=made,
        today=datetime.date.today().isoformat(),
        charts=lambda table: [*_cost_charts(table), *_quality_charts(table)],
        longest_bar=_longest_bar,
        standings=STANDING,
    )


def _longest_bar(table: Table) -> float:
    return max((entry.standing.interval or (0, entry.standing.value or 0))[1] for entry in table.entries)


def _point(entry: Entry, value: float, text: str, span: Interval | None = None) -> charts.Point:
    row, standing = entry.row, entry.standing
    return charts.Point(
        x=standing.value or 0,
        y=value,
        label=row.name,
        hint=f"{row.name}: {wording.speed(entry)}, {text}, {wording.status(row.verdict)}",
        style=f"{row.kind} {row.verdict} {'ranked' if standing.rank else 'unranked'}",
        x_span=standing.interval,
        y_span=span,
    )


def _speed_label(table: Table) -> str:
    return f"{table.metric.label} ({table.metric.unit})"


def _corner(table: Table, top: bool) -> str:
    return f"Best at the {'top' if top else 'bottom'} {'left' if table.metric.is_latency else 'right'}."


def _cost_charts(table: Table) -> Iterator[charts.Chart]:
    by_currency: dict[str | None, list[charts.Point]] = defaultdict(list)
    for entry in table.entries:
        for quote in wording.cheapest_by_currency(entry):
            if entry.standing.value:
                by_currency[quote.currency].append(_point(entry, quote.amount or 0, wording.price(quote)))
    for currency, points in by_currency.items():
        if len(points) > 1:
            label = f"{currency} per {table.task.priced_unit}"
            note = _corner(table, top=False)
            yield charts.scatter("Cost against speed", points, _speed_label(table), label, note, zero=True)


def _quality_charts(table: Table) -> Iterator[charts.Chart]:
    """Scores share an axis only if the same kind of scoring model gave them on the same inputs."""
    alike: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    for entry in table.entries:
        if entry.standing.value and entry.row.scores:
            alike[entry.row.inputs, entry.row.score_note].append(entry)
    for (_, note), entries in alike.items():
        scores = {name for entry in entries for name in entry.row.scores}
        for name in (
            headline_scores(table.task, scores) or [name for name in metrics.METRICS if name in scores][:1]
        ):
            metric, scored = metrics.find(name), [entry for entry in entries if name in entry.row.scores]
            points = [
                _point(one, value, wording.score(name, value), one.row.score_intervals.get(name))
                for one in scored
                for value in [one.row.scores[name]]
            ]
            limits = sorted({limit for entry in scored for limit in entry.row.score_limits.get(name, ())})
            if len(points) > 1:
                title, hint = f"{metric.label} against speed", note or _corner(table, metric.higher_is_better)
                yield charts.scatter(title, points, _speed_label(table), metric.label, hint, limits)

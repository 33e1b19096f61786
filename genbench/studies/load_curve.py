"""A sweep of the load: throughput against latency, and the highest load that passes and holds every limit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from genbench.core import limits, options
from genbench.core.limits import Limits
from genbench.core.result import Result
from genbench.gate import speed
from genbench.report import explanation, run_page
from genbench.report.blocks import Axis, Block, Chart, Column, Heading, Line, Row, Sentence, Span, Table
from genbench.report.blocks import Point as Dot
from genbench.report.numbers import figure, named_score, share
from genbench.tasks import TASKS

LOADS = ("concurrency", "target_qps", "rate_scale")  # the options that say how hard a system is driven
USUAL_STATISTIC = "p95"  # of a measure that has no limit


@dataclass(frozen=True)
class Point:
    name: str
    load: float
    setup: str  # its other swept values
    result: Result
    limits: Limits

    @property
    def holds(self) -> bool:
        return self.result.verdict == "pass" and not self.result.undecided

    @property
    def throughput(self) -> float | None:
        return speed.throughput(TASKS[self.result.workload]).of(self.result.performance)

    def seconds(self, name: str) -> float | None:
        figures, (measure, statistic) = self.result.performance, limits.split(name)
        if name in (figures.limited or {}):
            return (figures.limited or {})[name]
        return getattr(getattr(figures, f"{measure}_s"), statistic, None)


def _curves(points: Sequence[Point]) -> Mapping[str, list[Point]]:
    curves = defaultdict(list)
    for point in sorted(points, key=lambda point: point.load):
        curves[point.setup].append(point)
    return curves


def _highest(points: Sequence[Point]) -> list[Point]:
    """Return each setup's highest load that holds, if it has one."""
    return [held[-1] for curve in _curves(points).values() if (held := [one for one in curve if one.holds])]


def choose(points: Sequence[Point]) -> Point | None:
    """Return the highest load that holds. Between setups, the one that does the most work at its own wins."""
    return max(_highest(points), key=lambda point: point.throughput or 0, default=None)


def report(points: Sequence[Point], option: str) -> Iterator[Block]:
    """Yield the finding, a chart of each measure against the throughput, and a table of the points."""
    task, bounds = TASKS[points[0].result.workload], {k: v for one in points for k, v in one.limits.items()}
    names, marked = list(limits.on_times(bounds)), _highest(points)
    limited = {limits.split(name)[0] for name in names}
    names += [f"{one}.{USUAL_STATISTIC}" for one in ("latency", *task.measures) if one not in limited]
    unit, curves = speed.throughput(task).unit, _curves(points)
    yield Heading(f"{task.title}: throughput against latency", 1)
    yield Sentence(_finding(points, options.flag(option), unit))
    for name in names:
        shown = [[(one, at) for one in curve if (at := _place(one, name))] for curve in curves.values()]
        lines = [
            Line([at for _, at in curve], label, colour)
            for colour, (curve, label) in enumerate(zip(shown, curves, strict=True))
        ]
        dots = [
            Dot(
                *at,
                f"{one.load:g}{': highest that holds' * (one in marked)}",
                one.name,
                one.result.verdict,
                one not in marked,
            )
            for curve in shown
            for one, at in curve
        ]
        marks = [(f"limit {bound:g} s", bound) for bound in {one.limits.get(name) for one in points} if bound]
        subject = limits.subject(name)
        axes = Axis(f"Throughput ({unit})", "zero"), Axis(f"{subject} (s)", "zero-or-log", marks)
        note = f"Each point is labelled with its {options.flag(option)}. Green passes, and red fails."
        yield from [Chart(f"{subject} against throughput", *axes, note, lines, dots)] * bool(dots)
    columns = [Column("Point", "name"), Column("Verdict"), Column(f"Throughput\n({unit})", "number")]
    columns += [Column(f"{limits.subject(name)}\n(s)", "number", name not in bounds) for name in names]
    columns += [Column(title, "number", optional=True) for title in ("Within\nlimits", "Errors", "Quality")]
    yield Table(columns, [_row(one, names, one in marked) for curve in curves.values() for one in curve])


def _place(point: Point, name: str) -> tuple[float, float] | None:
    rate, seconds = point.throughput, point.seconds(name)
    return (rate, seconds) if rate and seconds is not None else None


def _finding(points: Sequence[Point], flag: str, unit: str) -> str:
    if not (best := choose(points)):
        return "No load both passed and held every limit."
    curve = _curves(points)[best.setup]
    held = f" and holds every limit ({limits.in_words(best.limits)})" if best.limits else ""
    text = f"The highest load that passes{held} is {flag} {best.load:g}, at {figure(best.throughput)} {unit}."
    if best is curve[-1]:
        text += " No higher one was run."
    if any(one.result.verdict == "fail" for one in curve if one.load < best.load):
        text += " A lower load failed, so time more samples before you rely on it."
    return (
        text
        if best.limits
        else f"{text} To bound the latency too, add a limit, such as --limit latency.p95=2s."
    )


def _row(point: Point, names: Sequence[str], marked: bool) -> Row:
    result, figures = point.result, point.result.performance
    scores = result.accuracy.scores or {}
    main = run_page.headline_scores(TASKS[result.workload], scores)[:1]
    return Row(
        [
            Span(point.name, style="bold" if marked else "", link=f"{point.name}/report.html"),
            Span(explanation.heading(result), result.verdict, "badge"),
            *map(figure, [point.throughput, *map(point.seconds, names)]),
            "" if figures.within_limits is None else share(figures.within_limits),
            f"{figures.error_rate:.1%}" if figures.error_rate else "",
            "".join(named_score(name, scores[name]) for name in main),
        ],
        result.warnings if marked else _faults(result),
    )


def _faults(result: Result) -> list[str]:
    """Return why a point does not hold: each limit, and one check of its quality."""
    status = "missed" if result.verdict == "fail" else "undecided"
    found = [
        one
        for one in reversed(result.checks)
        if one.status == status and (one.asked or result.verdict != "pass")
    ]
    details = list({one.limit: one.detail for one in found}.values())
    return details or ([] if result.verdict == "pass" else result.reasons[:1])

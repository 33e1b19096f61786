"""A comparison's figures in words, the same on a terminal and on the page."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from genbench import metrics
from genbench.report import differences
from genbench.report.buying import BreakEven, Quote
from genbench.report.comparison import Comparison, Entry, Group, Table
from genbench.report.cost import HOUR_S, money
from genbench.report.differences import Difference, SpeedMetric
from genbench.report.rows import Row, headline_scores

SCENARIOS = {
    "single-stream": "one request at a time",
    "offline": "the whole job at once",
    "server": "random arrivals under a latency bound",
    "multi-stream": "one group of requests at a time",
}
UNCHECKED = ("ungated", "unverified", "undecided")


@dataclass(frozen=True)
class Answer:
    question: str
    name: str
    figure: str
    detail: str


def figure(value: float | None, digits: int = 3) -> str:
    """That many significant digits, and never an exponent."""
    if value is None:
        return "n/a"
    if value == 0:
        return "0"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def roughly(value: float) -> str:
    """Three significant digits, even of a large number."""
    return figure(float(f"{value:.3g}"))


def status(value: str) -> str:
    """Return a verdict, a check's status or the timings' standing as screens and pages show it."""
    return "quality not checked" if value in UNCHECKED else value


def score(name: str, value: float) -> str:
    unit = metrics.find(name).unit
    return f"{value:.{2 if unit or abs(value) > 1 else 4}f}{unit}"


def named_score(name: str, value: float) -> str:
    return f"{metrics.find(name).label} {score(name, value)}"


def title(table: Table) -> str:
    return f"{table.task.title}: {SCENARIOS[table.scenario]} ({table.scenario})"


def subject(table: Table) -> str:
    row = table.entries[0].row
    return f"{row.model}, on {row.inputs}"


def speed(entry: Entry) -> str:
    if entry.standing.value:
        return f"{figure(entry.standing.value)} {entry.standing.unit}"
    return f"{figure(entry.row.tokens_per_s)} tokens/s" if entry.row.tokens_per_s else "not timed"


def link_text(table: Table, made: Comparison) -> str:
    """With the model, where the workload and scenario alone would name two tables."""
    alike = [one for one in made.tables if (one.task, one.scenario) == (table.task, table.scenario)]
    return f"{table.task.title}, {table.scenario}" + (f": {subject(table)}" if len(alike) > 1 else "")


def speed_interval(entry: Entry) -> str:
    return " to ".join(map(figure, entry.standing.interval or ()))


def other_speeds(entry: Entry) -> str:
    row, parts = entry.row, []
    if entry.standing.metric == "mean_latency_s" and row.latency_s.p90:
        parts.append(f"p90 {figure(row.latency_s.p90)} s")
    if entry.standing.metric == "audio_s_per_s" and row.samples_per_s:
        parts.append(f"{figure(row.samples_per_s)} clips/s")
        parts += [f"{figure(row.tokens_per_s)} tokens/s"] if row.tokens_per_s else []
    if (each := entry.standing.derived_samples_per_s_per_accelerator) and row.accelerators != 1:
        parts.append(f"{figure(each)}/s per accelerator, derived")
    return ", ".join(parts)


def ratio(value: float) -> str:
    return f"{value:.2f}\xd7" if value < 10 else f"{figure(value)}\xd7"


def certainty(difference: Difference | None) -> str:
    if difference is None or difference.interval is None:
        return ""
    low, high = difference.interval
    return f"{low:.2f} to {high:.2f}" + (", noise" if difference.is_noise else "")


def quality(row: Row) -> list[str]:
    texts = [named_score(name, row.scores[name]) for name in headline_scores(row.task, row.scores)]
    return texts or ([f"{len(row.scores)} scores"] if row.scores else [])


def score_gap(entry: Entry) -> str:
    """Against the fastest row, on the samples that both scored."""
    if not (gap := entry.standing.score_against_best) or not gap.interval:
        return ""
    row = entry.row
    which = f"{metrics.find(row.task.main_scores[0]).label} " if len(quality(row)) > 1 else ""
    if max(map(abs, gap.interval)) < 0.005:
        return f"{which}as the fastest"
    low, high = gap.interval
    return f"{which}{gap.value:+.2f} ({low:+.2f} to {high:+.2f}{', noise' if gap.is_noise else ''})"


def price(quote: Quote) -> str:
    return "incomplete" if quote.amount is None else f"{money(quote.amount)} {quote.currency}"


def cheapest_by_currency(entry: Entry) -> list[Quote]:
    return list({quote.currency: quote for quote in reversed(entry.standing.costs) if quote.amount}.values())


def terms(quote: Quote) -> str:
    if (offer := quote.offer) is None:
        return ""
    rate = f"{money(offer.price_per_hour)} {offer.currency or ''}".strip() if offer.price_per_hour else ""
    rate += f" per {offer.unit}" if rate and offer.unit else ""
    rate += f" \xd7 {offer.count}" if offer.unit == "accelerator-hour" and offer.count else ""
    minimum = f"minimum {offer.minimum_s / HOUR_S:g} h" if offer.minimum_s else ""
    return ", ".join(filter(None, (offer.seller, rate, minimum, offer.date)))


def buy_or_rent(point: BreakEven | None) -> str:
    if point is None:
        return ""
    if point.missing:
        return f"incomplete: {'; '.join(point.missing)}"
    if point.never or point.utilisation is None:
        return "renting is cheaper at any utilisation"
    if point.is_lower_bound:
        return f"buying needs at least {point.utilisation:.0%} utilisation; more, once wall power is counted"
    return f"buying is cheaper above {point.utilisation:.0%} utilisation"


def energy(row: Row) -> str:
    return f"{figure(row.joules_per_sample)} J" if row.joules_per_sample else ""


def remarks(entry: Entry) -> Iterator[str]:
    row, standing = entry.row, entry.standing
    if standing.not_ranked_because:
        yield f"Not ranked: {standing.not_ranked_because}."
    step = standing.time_against_next_better
    if step and step.is_noise and standing.rank != 2:
        yield f"Its gap to {step.against}, just above it, is noise."
    yield from standing.flags
    yield from row.notes
    estimate = row.latency_s.p90_early_stopping or row.latency_s.p99_early_stopping
    if standing.metric in ("p90_latency_s", "p99_latency_s") and row.latency_s.p90 and not estimate:
        yield "Too few queries for MLPerf's early-stopping estimate: this is the plain percentile."
    for quote in standing.costs:
        if quote.missing:
            seller = f" from {quote.offer.seller}" if quote.offer and quote.offer.seller else ""
            yield f"The cost{seller} is incomplete: {'; '.join(quote.missing)}."


def footnotes(table: Table, made: Comparison) -> list[str]:
    rows, notes = [entry.row for entry in table.entries], []
    listed = [row for row in rows if row.kind != "run"]
    notes += [f"* {row.score_note}" for row in rows if row.score_note and row.scores]
    if made.has_official and any(row.kind != "published" for row in rows):
        notes.append("Your own runs and result folders are not verified by MLCommons.")
    if any(entry.standing.interval for entry in table.entries):
        notes.append(
            "Ranges are 95% intervals, from the variation within each run. A difference whose interval "
            "includes no difference is marked as noise."
        )
    if any(entry.standing.rank and not entry.standing.interval for entry in table.entries):
        notes.append("A figure with no range is published or rests on few samples: a small gap may be noise.")
    if any(entry.row.kind == "published" and entry.standing.costs for entry in table.entries):
        notes.append("MLPerf publishes no prices: the costs of its rows are derived from your offers.")
    if any(row.audio_s_per_s for row in listed):
        notes.append(
            "MLPerf's audio rates are derived from logged clips/s, at the set's mean of 24.05 s a clip."
        )
    derived = [
        entry.standing for entry in table.entries if not entry.row.samples_per_s and entry.standing.value
    ]
    if any(one.machines_needed or any(quote.amount for quote in one.costs) for one in derived):
        notes.append(
            "Where only a latency is published, costs and machines assume that every output takes it."
        )
    return list(dict.fromkeys(notes))


def answers(table: Table, group: Group) -> list[Answer]:
    """Name a ranked group's fastest and cheapest rows, and the one that uses least energy."""
    best, second = group.entries[:2]
    gap = second.standing.time_against_best
    assert gap
    if gap.is_noise:
        detail = f"A tie with {second.row.name}: the gap is within noise."
    else:
        detail = f"The next, {second.row.name}, takes {_excess(gap.value, gap.interval)} longer."
    pace = f"{speed(best)} {table.metric.label.lower()}"
    if table.metric.name == "samples_per_s":
        pace = f"{roughly((best.standing.value or 0) * HOUR_S)} {table.task.unit}s an hour"
    elif table.metric.name == "audio_s_per_s":
        pace = f"{roughly(best.standing.value or 0)} hours of audio an hour"
    fastest = Answer("Fastest that passes", best.row.name, pace, detail)
    return [fastest, *_cheapest(group, table.metric), *_least_energy(group)]


def _excess(times: float, interval: tuple[float, float] | None) -> str:
    def percent(value: float) -> str:
        return f"{value - 1:,.{1 if times < 1.1 else 0}%}"

    return percent(times) + (f" ({' to '.join(map(percent, interval))})" if interval else "")


def _cheapest(group: Group, metric: SpeedMetric) -> Iterator[Answer]:
    """One answer for each currency: genbench knows no exchange rates."""
    by_currency: dict[str | None, list[tuple[float, Quote, Row]]] = {}
    for entry in group.entries:
        for quote in cheapest_by_currency(entry):
            by_currency.setdefault(quote.currency, []).append((quote.amount or 0, quote, entry.row))
    for currency, priced in by_currency.items():
        if len(priced) < 2:
            continue
        (lowest, quote, row), (more, _, other) = sorted(priced, key=lambda item: item[0])[:2]
        times = differences.in_time(other, row, metric)
        span = None
        if times.interval and metric.tail is None:
            scale = more / lowest / times.value
            span = times.interval[0] * scale, times.interval[1] * scale
        detail = f"The next, {other.name}, costs {_excess(more / lowest, span)} more."
        if span and span[0] <= 1:
            detail = f"A tie with {other.name}: the gap is within noise."
        among = f" of the {len(priced)} priced in {currency}" if len(priced) < len(group.entries) else ""
        yield Answer(f"Cheapest{among}", row.name, f"{price(quote)} per {row.task.priced_unit}", detail)


def _least_energy(group: Group) -> Iterator[Answer]:
    rows = [entry.row for entry in group.entries if entry.row.joules_per_sample]
    if len(rows) > 1 and len({row.energy_is_whole_system or row.energy_scope for row in rows}) == 1:
        row = min(rows, key=lambda row: row.joules_per_sample or 0)
        among = f" of the {len(rows)} measured" if len(rows) < len(group.entries) else ""
        each = f"{energy(row)} per {row.task.unit}"
        yield Answer(f"Least energy{among}", row.name, each, f"Measured over {row.energy_scope}.")

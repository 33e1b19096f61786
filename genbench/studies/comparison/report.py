"""A comparison's report, as blocks: the answers, the ranking, charts, offers and evidence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date

from genbench import metrics
from genbench.core import limits
from genbench.core.result import STANDING, Interval
from genbench.gate.speed import Figure
from genbench.report import blocks
from genbench.report.blocks import Block, Cell, Column, Span, Tile
from genbench.report.equipment import UNNAMED
from genbench.report.numbers import SCENARIOS, count, figure, named_score, roughly, score
from genbench.report.run_page import headline_scores
from genbench.studies.comparison import pictures, ranking
from genbench.studies.comparison.ranking import Comparison, Entry, Quote, Table
from genbench.studies.comparison.rows import REJECTED, Row
from genbench.studies.cost.cost import HOUR_S, BreakEven, Offer, money
from genbench.tasks.base import Task

NO_BREAK = "\xa0"
MAX_OPEN_EVIDENCE = 6  # rows; a longer table starts folded


def report(made: Comparison, under_decision: bool = False) -> Iterator[Block]:
    """Yield the whole report. Under a decision, it leaves the choice by cost to that."""
    subject = "settings" if made.is_sweep else "model" if made.across_models else "system"
    rule = (
        "Runs with the same inputs and scoring stand together, whatever their model, settings or verdict on quality."
        if made.across_models
        else "Only results that passed, and their baseline, are ranked, and only against results of the same task."
    )
    opening: list[Block] = [
        blocks.Heading("The evidence" if under_decision else f"Which {subject}, and why", level=1),
        blocks.Sentence(
            f"{len(made.rows)} result{'s' * (len(made.rows) > 1)}, compared on {date.today()}. {rule}", "soft"
        ),
    ]
    if len(made.tables) > 1:
        links = [
            (Span(_title(one), link=f"#table-{n}"), f" {_subject(one)}") for n, one in enumerate(made.tables)
        ]
        opening.append(blocks.Items(links, "soft"))
    yield blocks.on_page(*opening)
    for number, table in enumerate(made.tables):
        yield blocks.Heading(_title(table), anchor=f"table-{number}")
        yield blocks.Sentence(_subject(table), "soft")
        yield from _answers(table, made, not under_decision)
        yield blocks.on_page(_results(table, made, is_wide=True))
        yield blocks.Group([_results(table, made, is_wide=False)], only=("terminal", "markdown"))
        yield blocks.Items(list(dict.fromkeys(footnotes(table, made))), "soft")
        yield from (
            pictures.tradeoff_charts(table)
            if made.across_models
            else pictures.charts(table, not under_decision)
        )
        for group in table.groups if made.across_models else ():
            yield blocks.on_page(*pictures.side_by_side([entry.row for entry in group.entries]))
        yield from () if under_decision else _offers(table, made)
        rows = [entry.row for entry in table.entries]
        is_short = len(rows) <= MAX_OPEN_EVIDENCE
        yield blocks.Group(
            [_evidence(rows)], only="page", folded="The evidence behind each row", open=is_short
        )


def task_title(task: type[Task], scenario: str) -> str:
    return f"{task.title}: {SCENARIOS[scenario]} ({scenario})"


def _title(table: Table) -> str:
    return task_title(table.task, table.entries[0].row.scenario)


def _subject(table: Table) -> str:
    models = dict.fromkeys(UNNAMED if one.row.raw.unnamed else one.row.model for one in table.entries)
    return f"{'; '.join(models)}, on {table.entries[0].row.inputs}"


def joined(*parts: object, by: str = ", ") -> str:
    """Join the parts that are not empty."""
    return by.join(str(part) for part in parts if part)


def _answers(table: Table, made: Comparison, with_cost: bool) -> Iterator[Block]:
    for group in table.groups:
        yield blocks.Sentence(group.apart, "ungated")
        yield blocks.Tiles(list(answers(group.entries, table.figure, with_cost)))
    passed = [
        entry.row.name for entry in table.entries if entry.row.verdict == "pass" and not entry.row.barred
    ]
    if not table.groups and made.is_sweep and passed:
        yield blocks.Tiles([Tile("The only point that passes", passed[0])])
    elif not table.groups:
        needed = (
            "timed and scored runs with the same inputs and scoring"
            if made.across_models
            else "like results that passed"
        )
        yield blocks.Sentence(f"Nothing here is ranked: that takes two {needed}.", "ungated")


def answers(ranked: Sequence[Entry], speed: Figure, with_cost: bool = True) -> Iterator[Tile]:
    """Yield a ranked group's fastest, best and cheapest rows, and the one that uses least energy."""
    (best, second, *_), task = ranked, ranked[0].row.task
    gap = second.time_against_best
    assert gap and best.value
    rate = f"{roughly(best.value * HOUR_S / task.work_per_volume)} {task.volume_unit} an hour"
    pace = f"{best.speed_text} {speed.label.lower()}" if speed.is_latency else rate
    question = "Fastest that passes" if best.row.verdict == "pass" and not best.quality else "Fastest"
    yield Tile(
        question, best.row.name, f"{pace}. {_margin(second.row, 'takes {} longer', gap.value, gap.interval)}"
    )

    if scored := [(entry.quality.value, entry.row) for entry in ranked if entry.quality]:
        name = best.quality.name if best.quality else ""
        scored.sort(key=lambda pair: pair[0], reverse=metrics.find(name).higher_is_better)
        (top, row), (lower, other), *_ = scored
        loss = ranking.score_against(other, row, name)
        detail = f"{named_score(name, top)}. The next, {other.name}, has {score(name, lower)}."
        yield Tile(
            "Best quality", row.name, detail + " The gap is within noise." * bool(loss and loss.is_noise)
        )

    for currency, priced in ranking.by_currency(ranked if with_cost else ()).items():  # none is converted
        (entry, quote), (dearer, more), *_ = sorted(priced, key=lambda pair: pair[1].amount or 0)
        times, ends = (more.amount or 0) / (quote.amount or 1), None
        gap = ranking.time_against(dearer.row, entry.row, speed)
        if gap.interval and not speed.percentile:  # a cost follows the mean
            ends = times * gap.interval[0] / gap.value, times * gap.interval[1] / gap.value
        among = f" of the {len(priced)} priced in {currency}" * (len(priced) < len(ranked))
        each = f"{quote.text} per {quote.per}" + " at a spot price" * bool(
            quote.offer and quote.offer.is_spot
        )
        yield Tile(
            f"Cheapest{among}", entry.row.name, f"{each}. {_margin(dearer.row, 'costs {} more', times, ends)}"
        )

    metered = [entry.row for entry in ranked if entry.row.joules_per_sample]
    if len(metered) > 1 and len({row.energy_is_whole_system or row.energy_scope for row in metered}) == 1:
        row = min(metered, key=lambda row: row.joules_per_sample or 0)
        among = f" of the {len(metered)} measured" * (len(metered) < len(ranked))
        detail = f"{figure(row.joules_per_sample)} J per {task.unit}, measured over {row.energy_scope}."
        yield Tile(f"Least energy{among}", row.name, detail)


def _margin(runner_up: Row, verb: str, times: float, ends: Interval | None) -> str:
    """Say by how much the runner-up lost. The percentage takes the place of the braces in `verb`."""
    if ends and ends[0] <= 1:
        return f"A tie with {runner_up.name}: the gap is within noise."
    excess, *span = (f"{value - 1:,.{1 if times < 1.1 else 0}%}" for value in (times, *(ends or ())))
    spread = f" ({' to '.join(span)})" * bool(span)
    return f"The next, {runner_up.name}, {verb.format(excess + spread)}."


def _results(table: Table, made: Comparison, is_wide: bool) -> blocks.Table:
    """Return the ranking. Unless it `is_wide`, units and labels stand in the header, and less stands under a name."""
    task, speed = table.task, table.figure
    main = next((one.row.main_score for one in table.entries if one.row.scores), task.main_scores[0])
    columns = [
        Column("#", "number"),
        Column("System", "name"),
        Column("Verdict"),
        Column(speed.label if is_wide else f"{speed.label}\n{speed.unit}", "number"),
        Column(f"{'Shorter' if speed.is_latency else 'Longer'} is better", page_only=True),
        Column("Time against\nthe fastest", "number", optional=True),
        *(Column(f"Median\n{limits.MEASURES[name]}", "number", optional=True) for name in task.measures),
        Column("Quality" if is_wide else metrics.find(main).label.replace(" ", "\n"), "number"),
        Column(f"Energy\nper {task.unit}", "number"),
        Column(f"Cost per\n{task.priced_unit}", "number"),
    ]
    titles = {id(group.entries[0]): group.apart or "Ranked apart" for group in table.groups[1:]}
    titles |= {id(entry): "Not ranked" for entry in table.unranked[:1] if table.groups}
    rows = []
    for entry in table.entries:
        scope = [f"Its energy is that of {entry.row.energy_scope}."] if entry.row.joules_per_sample else []
        cells = list(_cells(entry, made, is_wide, main))
        rows.append(blocks.Row(cells, [*remarks(entry), *scope], titles.get(id(entry), "")))
    return blocks.Table(columns, rows)


def _cells(entry: Entry, made: Comparison, is_wide: bool, headed: str) -> Iterator[blocks.Text | Cell]:
    row, gap = entry.row, entry.time_against_best
    yield str(entry.rank or "-")
    listed = row.result_id or (row.kind == "run" and row.accelerator and row.hardware)
    setup = (
        row.model * made.across_models,
        f"MLPerf {listed}" if row.result_id else row.hardware,
        row.precision,
    )
    yield Cell(row.name, [joined(*setup, row.engine, by=" \xb7 ") if is_wide else listed or ""])
    yield Span(entry.verdict_text, row.verdict if row.checkable else "incomplete", "badge")
    standing = STANDING[row.verdict] if entry.value and not entry.rank and row.verdict in REJECTED else ""
    space = NO_BREAK if is_wide else " "  # a page would fold small print before it widens a column
    spread = f"{space}to{space}".join(map(figure, entry.interval or ()))
    value = figure(entry.value) if entry.value and not is_wide else entry.speed_text
    yield Cell(Span(value, style="bold"), [spread, Span(standing, "ungated")])
    bar = blocks.Bar(
        entry.value or 0,
        entry.interval,
        "hatched" if not entry.rank else "own" if row.kind == "run" else "other",
    )
    yield Cell("", [_other_speeds(entry)], [bar] if entry.value else [])
    if gap:
        ratio = f"{gap.value:.2f}" if gap.value < 10 else figure(gap.value)
        yield Cell(
            f"{ratio}\xd7",
            [" to ".join(f"{end:.2f}" for end in gap.interval or ()), "noise" * bool(gap.is_noise)],
        )
    else:
        yield "fastest" if entry.rank and is_wide else ""
    for times in map(row.times_s.get, row.task.measures):
        yield Cell(f"{figure(times.p50)} s", [f"p99{space}{figure(times.p99)}{space}s"]) if times else ""
    names = headline_scores(row.task, row.scores)
    main, *others = [named_score(name, row.scores[name]) for name in names] or [
        f"{len(row.scores) or 'no'} scores"
    ]
    if not is_wide and names[:1] == [headed]:
        main = score(names[0], row.scores[names[0]])
    others = [text.replace(" ", space) for text in (*_score_gap(entry), *others)]
    yield Cell(main + "*" * bool(row.score_note and row.scores), others)
    watts = f"{figure(row.mean_watts)} W" if row.mean_watts else ""
    yield Cell(f"{figure(row.joules_per_sample)} J", [watts]) if row.joules_per_sample else ""
    quote = entry.costs[0] if entry.costs else None
    yield Cell(Span(quote.text, style="bold"), [quote.offer.seller] if quote.offer else []) if quote else ""


def _other_speeds(entry: Entry) -> str:
    row, each = entry.row, entry.derived_samples_per_s_per_accelerator
    counts_work = row.task.work_unit and entry.unit != "s" and row.samples_per_s
    return joined(
        row.scenario != "offline" and row.latency_s.p95 and f"p95 {figure(row.latency_s.p95)} s",
        counts_work and f"{figure(row.samples_per_s)} {row.task.unit}s/s",
        counts_work and row.tokens_per_s and f"{figure(row.tokens_per_s)} tokens/s",
        each and row.accelerators != 1 and f"{figure(each)}/s per accelerator, derived",
    )


def _score_gap(entry: Entry) -> list[str]:
    if not (gap := entry.score_against_best) or not gap.interval:
        return []
    if max(map(abs, gap.interval)) < 0.005:
        return ["no gap"]
    return [
        f"{gap.value:+.2f}" + ", noise" * bool(gap.is_noise),
        " to ".join(f"{end:+.2f}" for end in gap.interval),
    ]


def terms(offer: Offer, with_seller: bool = True) -> str:
    """Return the seller, price, term and date of an offer to rent."""
    billed = offer.unit == "accelerator-hour" and offer.count and f"\xd7 {offer.count}"
    rate = joined(
        money(offer.price_per_hour or 0), offer.currency, offer.unit and f"per {offer.unit}", billed, by=" "
    )
    upfront = offer.upfront_price and f"{money(offer.upfront_price)} {offer.currency} upfront"
    minimum = offer.minimum_s and f"minimum {offer.minimum_s / HOUR_S:g} h"
    seller = with_seller and joined(offer.seller, offer.is_reserved and commitment(offer))
    return joined(seller, offer.price_per_hour and rate, upfront, minimum, offer.date)


def commitment(offer: Offer) -> str:
    """Return such words as "reserved for 3 years"."""
    if not (months := offer.term_months):
        return "reserved"
    length = (
        (months / 12, "year")
        if months % 12 == 0
        else (months, "month")
        if months % 1 == 0
        else (months * 365 / 12, "day")
    )
    return f"reserved for {count(round(length[0]), length[1])}"


def buy_or_rent(point: BreakEven | None) -> str:
    if point is None:
        return ""
    if point.missing:
        return f"incomplete: {'; '.join(point.missing)}"
    if point.never:
        text = "renting is cheaper at any allowed utilisation"
    elif point.is_lower_bound:
        text = f"buying needs at least {point.utilisation:.0%} utilisation; more, once all electricity is counted"
    else:
        text = f"buying is cheaper above {point.utilisation:.0%} utilisation"
    return text + " (the rent is a spot price)" * point.against_spot


def tolerances(row: Row) -> str:
    labels = {name: metric.label for name, metric in metrics.METRICS.items()}
    return ", ".join(
        f"{labels.get(name, name)} {100 * share:g}%" for name, share in sorted(row.tolerances.items())
    )


def remarks(entry: Entry) -> Iterator[str]:
    """Yield what a reader should know about one row."""
    row, step = entry.row, entry.time_against_next_better
    if entry.not_ranked_because:
        yield f"Not ranked: {entry.not_ranked_because}."
    if step and step.is_noise and entry.rank != 2:
        yield f"Its gap to {step.against}, just above it, is noise."
    if entry.unbeaten_on:
        yield f"No other run beats it on both quality and {', or on both quality and '.join(entry.unbeaten_on)}."
    if entry.reference_for:
        yield f"It was the baseline of {', '.join(entry.reference_for)}."
    if entry.rank and row.verdict == "fail":  # across models
        yield row.reason
    yield from entry.flags
    yield from row.notes
    estimate = row.latency_s.p90_early_stopping or row.latency_s.p99_early_stopping
    if entry.metric in ("p90_latency_s", "p99_latency_s") and row.latency_s.p90 and not estimate:
        yield "Too few queries for MLPerf's early-stopping estimate: this is the plain percentile."
    for quote in (quote for quote in entry.costs if quote.missing):
        seller = f" from {quote.offer.seller}" if quote.offer and quote.offer.seller else ""
        yield f"The cost{seller} is incomplete: {'; '.join(quote.missing)}."


def footnotes(table: Table, made: Comparison) -> Iterator[str]:
    """Yield what a reader should know about a whole table."""
    entries, rows = table.entries, [entry.row for entry in table.entries]
    yield from (f"* {row.score_note}" for row in rows if row.score_note and row.scores)
    gated: dict[str, list[str]] = defaultdict(list)
    for row in (row for row in rows if row.tolerances):
        gated[tolerances(row)].append(row.name)
    each = "; ".join(f"{text} for {', '.join(names)}" for text, names in gated.items())
    if len(gated) > 1:
        yield f"These runs were gated with different tolerances, so their verdicts are not alike: {each}."
    elif gated:
        yield f"Tolerance against the baseline: {each}."
    for group in table.groups:
        if quality := group.entries[0].quality:
            label, samples = metrics.find(quality.name).label, quality.samples
            yield f"{label} is compared on the {samples:,} samples that all ranked runs scored. Ranks are by speed."
        elif made.across_models:
            yield "The ranked runs share no scored sample, so their quality is not compared."
    if any(row.kind != "run" for row in made.rows) and any(row.kind != "published" for row in rows):
        yield "Your own runs and result folders are not verified by MLCommons."
    if any(entry.interval for entry in entries):
        yield "Ranges are 95% intervals, and a gap's also covers other processes. One that allows no gap is noise."
    if any(entry.score_against_best for entry in entries):
        yield "Under the first score is its difference from the fastest row's, on the samples that both scored."
    if any(entry.rank and not entry.interval for entry in entries):
        yield "A figure with no range is published or rests on few samples: a small gap may be noise."
    if any(quote.amount for entry in entries for quote in entry.costs):
        yield f"The cost per {table.task.priced_unit} is that of a machine that is never idle."
    if any(entry.row.kind == "published" and entry.costs for entry in entries):
        yield "MLPerf publishes no prices: the costs of its rows are derived from your offers."
    if any(row.audio_s_per_s for row in rows if row.kind != "run"):
        yield "MLPerf's audio rates are derived from logged clips/s, at the set's mean of 24.05 s a clip."
    derived = [entry for entry in entries if entry.value and not entry.row.samples_per_s]
    if any(one.machines_needed or any(quote.amount for quote in one.costs) for one in derived):
        yield "Where only a latency is published, costs and machines assume that every output takes it."


def _offers(table: Table, made: Comparison) -> Iterator[Block]:
    is_priced, rows = any(entry.costs for entry in table.entries), []
    for entry in (one for one in table.entries if one.costs or (one.machines_needed and not is_priced)):
        name = Cell(
            entry.row.name,
            [] if entry.rank or entry.row.verdict == "pass" else [Span(entry.verdict_text, "ungated")],
        )
        for place, quote in enumerate(entry.costs or [Quote(offer=None, per="")]):
            timed, daily = (
                f"{money(bill)} {quote.currency}" if bill else ""
                for bill in (quote.timed_phase, quote.per_day)
            )
            offered = [terms(quote.offer) if quote.offer else "", quote.text * is_priced]
            advice = "" if place else buy_or_rent(entry.break_even)
            rows.append(blocks.Row([name, *offered, timed, str(entry.machines_needed or ""), daily, advice]))
    if not rows:
        return
    volume = f", for {made.daily_volume:,.10g} {table.task.volume_unit} a day" if made.daily_volume else ""
    yield blocks.Heading(("Offers" if is_priced else "Machines") + volume, level=3)
    columns = [
        Column("System", "name"),
        Column("Offer"),
        Column(f"Per\n{table.task.priced_unit}", "number", optional=True),
    ]
    columns += [Column(title, "number") for title in ("For the\ntimed phase", "Machines", "Rent\nper day")]
    yield blocks.Table([*columns, Column("Buy or rent")], rows)
    note = (
        f"The load is taken to be even, and a machine to be busy for at most {100 * made.utilisation:g}% of the day. "
        "Rent is for the busy hours. Start-up, idle time, storage and staff are not counted."
    )
    if not made.daily_volume and any(entry.machines_needed for entry in table.entries):
        note = (
            "Machines are the smallest fixed fleet that holds the limits. Rent is the lowest that holds them."
        )
    yield blocks.Items([note], "soft")


def _evidence(rows: Sequence[Row]) -> blocks.Table:
    def cells(row: Row) -> list[Cell]:
        absent = "no accelerator" if row.accelerators == 0 else "accelerators not known"
        return [
            Cell(row.name),
            Cell(row.system, [row.hardware if row.accelerator else absent]),
            Cell(
                row.model,
                [joined(row.inputs, f"{row.division} division", row.samples and f"{row.samples:,} timed")],
            ),
            Cell(row.software or "", [joined(row.precision, row.engine)]),
            Cell(row.reason, [row.score_note or ""]),
            Cell(row.provenance, [row.source, row.date or ""]),
        ]

    columns = [Column("System", "name"), *map(Column, ("Hardware", "Task", "Software", "Quality", "Source"))]
    return blocks.Table(columns, [blocks.Row(cells(row)) for row in rows], small=True)

"""Rows to a comparison: one table for each task, in which only like is ranked with like."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from genbench import metrics
from genbench.core import stats
from genbench.core.records import Record
from genbench.core.result import STANDING, Interval
from genbench.gate import speed
from genbench.gate.scores import ScoreTable
from genbench.report import numbers
from genbench.report.run_page import headline_scores
from genbench.studies.comparison.rows import REJECTED, Row
from genbench.studies.cost import cost
from genbench.studies.cost.cost import BreakEven, Load, Offer, Option
from genbench.tasks import TASKS
from genbench.tasks.base import Task

MAX_FIELDS_NAMED = 4
IDENTITY = ("workload", "scenario", "model", "inputs", "division")
# A sweep's points may differ in these, since one baseline gates them all.
SWEPT = ("steps", "division", "concurrency")
# A run that misses only these checks still has valid outputs.
LIMITS = {"threshold", "baseline", "latency", "speed", "memory"}


class Difference(Record):
    against: str  # the other row's name
    value: float
    interval: Interval | None  # 95%
    is_noise: bool | None  # None: there is no interval to tell by


class Quality(Record):
    """A run's main score on the samples that every run of its group scored."""

    name: str
    value: float
    samples: int


class Quote(Record):
    """One offer to rent, applied to one row. The amounts are None when something is missing."""

    offer: Offer | None
    status: str = "incomplete"  # or "complete"
    missing: list[str] = Field(default_factory=list)
    currency: str | None = None
    per: str
    amount: float | None = None  # for the busy hours alone
    per_hour: float | None = None
    timed_phase: float | None = None  # the bill for it, with the offer's minimum
    per_day: float | None = None  # the bill for the daily volume, likewise

    @property
    def text(self) -> str:
        return "incomplete" if self.amount is None else f"{cost.money(self.amount)} {self.currency}"


@dataclass(eq=False)
class Entry:
    """A row, and what the comparison makes of it. The JSON has the fields of both."""

    row: Row
    metric: str
    value: float | None
    unit: str
    interval: Interval | None
    group: int | None = None  # rows of one group are alike, and ranked among themselves
    rank: int | None = None
    not_ranked_because: str | None = None
    differs_in: list[str] = field(default_factory=list)  # the fields that keep it, or its group, apart
    derived_samples_per_s_per_accelerator: float | None = None
    time_against_best: Difference | None = None
    time_against_next_better: Difference | None = None
    score_against_best: Difference | None = None
    reference_for: list[str] = field(default_factory=list)  # the rows that had it as their baseline
    quality: Quality | None = None  # only across models
    # Speed, cost: no row is better in that and in quality.
    unbeaten_on: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    costs: list[Quote] = field(default_factory=list)  # the cheapest first
    break_even: BreakEven | None = None
    machines_needed: int | None = None

    @property
    def speed_text(self) -> str:
        if self.value:
            return f"{numbers.figure(self.value)} {self.unit}"
        return f"{numbers.figure(self.row.tokens_per_s)} tokens/s" if self.row.tokens_per_s else "not timed"

    @property
    def verdict_text(self) -> str:
        if not self.row.checkable:
            return "not checkable"
        if self.row.verdict != "ungated":
            return self.row.verdict
        return "reference" if self.reference_for else self.row.raw.unchecked


@dataclass(frozen=True)
class Group:
    """Rows that are ranked together, the fastest first."""

    entries: list[Entry]
    apart: str  # a sentence on how it differs from the nearest earlier group


@dataclass
class Table:
    """The rows of one task, scenario, model and set of inputs."""

    task: type[Task]
    figure: speed.Figure
    groups: list[Group] = field(default_factory=list)
    unranked: list[Entry] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries] + self.unranked


class Comparison:
    """Ranks and prices rows. `is_sweep` and `across_models` loosen what must be equal for a ranking."""

    def __init__(
        self,
        rows: Sequence[Row],
        offers: Sequence[Offer] = (),
        daily_volume: float | None = None,
        utilisation: float = cost.DEFAULT_UTILISATION,
        is_sweep: bool = False,
        across_models: bool = False,
    ) -> None:
        self.rows, self.offers, self.daily_volume, self.utilisation = rows, offers, daily_volume, utilisation
        self.is_sweep, self.across_models = is_sweep, across_models
        self.tables: list[Table] = []
        tasks: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: list(TASKS).index(row.workload)):
            tasks[row.workload, row.scenario, "" if across_models else row.model, row.inputs].append(row)
        for members in tasks.values():
            self._add_table(members)

    @property
    def entries(self) -> list[Entry]:
        return [entry for table in self.tables for entry in table.entries]

    def _add_table(self, rows: Sequence[Row]) -> None:
        figure = speed.figure(rows[0].task, rows[0].scenario, any(row.kind != "run" for row in rows))
        self.tables.append(table := Table(rows[0].task, figure))

        def slowness(row: Row) -> tuple[float, float]:
            return figure.time(row), -(row.tokens_per_s or 0)

        alike: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if not self._obstacle(row, figure):
                alike[repr(sorted(self._basis(row).items()))].append(row)
        for members in alike.values():
            # Only a run that was timed by MLPerf's rules stands among MLPerf's results.
            official = any(row.kind != "run" for row in members)
            for is_short in (False, True):
                part = [row for row in members if (official and not row.mlperf_comparable) == is_short]
                if len(part) > 1:
                    table.groups.append(self._group(sorted(part, key=slowness), figure))
        ranked = {id(entry.row) for entry in table.entries}
        rest = [row for row in rows if id(row) not in ranked]
        rest.sort(key=lambda row: (row.kind != "run", row.verdict != "pass", slowness(row)))
        table.unranked = [self._unranked(row, figure) for row in rest]

    def _group(self, rows: Sequence[Row], figure: speed.Figure) -> Group:
        best = rows[0]
        earlier = [group.entries[0].row for table in self.tables for group in table.groups]
        leaders = [leader for leader in earlier if _might_be_mistaken(best, leader)]
        nearest = min(leaders, key=lambda leader: len(self._differing(best, leader)), default=None)
        differing = self._differing(best, nearest) if nearest else {}
        entries = [self._entry(row, figure, rank) for rank, row in enumerate(rows, 1)]
        for above, entry in zip([None, *rows], entries, strict=False):
            row, entry.group, entry.differs_in = entry.row, len(earlier) + 1, list(differing)
            if row.division == "open" and any(other.division == "closed" for other in rows):
                entry.flags.append("It is outside MLPerf's closed division.")
            if above:
                entry.flags += _flags(row, best)
                entry.time_against_best = time_against(row, best, figure)
                entry.time_against_next_better = time_against(row, above, figure)
                entry.score_against_best = score_against(row, best, row.main_score)
        if self.across_models:
            _weigh_quality(entries, figure)
        return Group(entries, f"Ranked apart from {nearest.name}: {in_words(differing)}." if nearest else "")

    def _unranked(self, row: Row, figure: speed.Figure) -> Entry:
        # A published row that has no settings of its own is no yardstick, and is held against none.
        others = [one for one in self.rows if one is not row and all(map(_has_settings, (one, row)))]
        nearest = min(
            (other for other in others if row.kind != "published" or _might_be_mistaken(row, other)),
            key=lambda other: (
                other.workload != row.workload,
                other.scenario != row.scenario,
                bool(self._obstacle(other, figure)),
                len(self._differing(row, other)),
            ),
            default=None,
        )
        differing, reason = self._differing(row, nearest) if nearest else {}, self._obstacle(row, figure)
        if nearest and (reason or self._obstacle(nearest, figure)):
            differing.pop("timing", None)
        unlike = f"unlike {nearest.name}: {in_words(differing)}" if nearest and differing else None
        if reason and unlike and "workload" not in differing:
            reason = f"{reason.rstrip('.')}. It is also {unlike}"
        alone = "no other row like it has " + ("been timed and scored" if self.across_models else "passed")
        entry = self._entry(row, figure)
        entry.not_ranked_because, entry.differs_in = (reason or unlike or alone).rstrip("."), list(differing)
        entry.flags += _flags(row, nearest) if nearest and not differing else ()
        return entry

    def _entry(self, row: Row, figure: speed.Figure, rank: int | None = None) -> Entry:
        entry = Entry(row, figure.name, figure.of(row), figure.unit, row.interval(figure), rank=rank)
        entry.reference_for = [other.name for other in gated_against(row, self.rows)]
        if row.samples_per_s and row.accelerators and not figure.is_latency:
            entry.derived_samples_per_s_per_accelerator = row.samples_per_s / row.accelerators
        # Across models, a run under a quality limit is still a choice, so it has a cost.
        row = row.model_copy(update={"verdict": "pass"}) if rank else row
        load = _load(row, self.daily_volume, self.utilisation)
        entry.machines_needed = load.machines_needed() if load else None
        options = cost.options([one for one in self.offers if row.answers_to(one.system)], row.accelerators)
        if options or (self.offers and row.kind == "run" and row.per_hour):
            entry.costs = _quotes(row, [option for option in options if option.is_quoted], load)
        entry.break_even = cost.break_even(
            options, row.mean_watts or 0, row.energy_is_whole_system, self.utilisation
        )
        return entry

    def _basis(self, row: Row) -> dict[str, Any]:
        """Return what must be equal for a ranking. Hardware, precision and engine are what is being compared."""
        if self.across_models:
            scoring = ", ".join(sorted(row.raw.scores.judges.values())) if row.raw.scores else "none"
            fields = {name: getattr(row, name) for name in ("workload", "scenario", "inputs")}
            return fields | row.traffic | {"scoring": f"({scoring})"}
        fields = {name: getattr(row, name) for name in IDENTITY} | row.work | row.traffic
        return {name: value for name, value in fields.items() if not (self.is_sweep and name in SWEPT)}

    def _obstacle(self, row: Row, figure: speed.Figure) -> str | None:
        """Say why a row cannot be ranked with any other, if it cannot."""
        if not row.checkable:
            return row.barred
        if self.across_models and row.verdict != "incomplete" and row.raw.missed_checks <= LIMITS:
            if not (row.raw.scores and row.scores):
                return "it has no scores by sample, so its quality cannot be compared"
        elif row.verdict == "ungated":
            gated = gated_against(row, self.rows)
            passed = [other for other in gated if not other.barred and other.verdict == "pass"]
            if self._basis(row) not in map(self._basis, passed):
                reason = "It is the baseline, and no run like it has passed against it."
                return f"quality not checked. {reason if gated else row.reason}"
        elif row.verdict != "pass":
            timings = f"timings {STANDING[row.verdict]}" if figure.of(row) else "nothing was timed"
            return f"{timings}. {row.reason}"
        return row.barred or (None if figure.of(row) else "nothing was timed")

    def _differing(self, row: Row, other: Row) -> dict[str, str]:
        """Describe each field that keeps two rows from being ranked together."""
        changes = unequal(self._basis(row), self._basis(other))
        if "negative_prompt" in changes:
            unknown = "negative_prompt" in row.raw.assumed | other.raw.assumed
            changes["negative_prompt"] = f"negative_prompt {'unknown' if unknown else 'differs'}"
        if "workload" in changes:
            return {"workload": changes["workload"]}
        if "model" in changes:  # its settings differ as a matter of course
            return {name: text for name, text in changes.items() if name in IDENTITY}
        if "scenario" in changes:
            return {name: text for name, text in changes.items() if name not in row.traffic | other.traffic}
        if not (changes or self.across_models) and row.mlperf_comparable != other.mlperf_comparable:
            which = "is" if row.mlperf_comparable else "is not"
            return {"timing": f"timing {which} a valid LoadGen run of MLPerf's 600 s"}
        return changes


def gated_against(row: Row, rows: Sequence[Row]) -> list[Row]:
    """Return the rows whose baseline was this row's outputs."""

    def baseline(one: Row) -> str | None:
        return one.raw.scores.baseline.outputs if one.raw.scores and one.raw.scores.baseline else None

    if not row.raw.scores or baseline(row) == row.raw.scores.outputs:  # it only reproduced them
        return []
    return [other for other in rows if baseline(other) == row.raw.scores.outputs]


def unequal(ours: Mapping[str, Any], theirs: Mapping[str, Any], absent: str = "unset") -> dict[str, str]:
    """Describe each field that differs, by its name."""
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return {name: f"{name} {ours.get(name, absent)}, not {theirs.get(name, absent)}" for name in names}


def in_words(differing: dict[str, str]) -> str:
    """Join the first descriptions, and name the other fields."""
    texts, rest = list(differing.values())[:MAX_FIELDS_NAMED], list(differing)[MAX_FIELDS_NAMED:]
    return "; ".join([*texts, f"also {', '.join(rest)}"] if rest else texts)


def _has_settings(row: Row) -> bool:
    return row.kind == "run" or bool(row.generation)


def _might_be_mistaken(row: Row, other: Row) -> bool:
    """Return whether a reader could expect one ranking of both. Nobody does of MLPerf's tables for two scenarios."""
    listed = row.kind == other.kind == "published"
    return row.workload == other.workload and not (listed and row.scenario != other.scenario)


def _flags(row: Row, other: Row) -> Iterator[str]:
    """Yield the differences that leave the settings equal, but may mean that the work was not."""
    for name, label in (("timesteps", "noise schedule"), ("passes", "count of network passes")):
        ours, theirs = getattr(row, name), getattr(other, name)
        if ours and theirs and ours != theirs and (row.model, row.work) == (other.model, other.work):
            yield f"Its {label} differs from that of {other.name}."
    if row.server and other.server and (changes := unequal(row.server, other.server, "unknown")):
        yield f"Its server differs from that of {other.name}: {'; '.join(changes.values())}."
    if row.model == other.model and len({one.raw.hashes.get("model") for one in (row, other)} - {None}) > 1:
        yield f"Its model has the same name as that of {other.name}, but other files."
    if (
        row.task.work_unit
        and len({frozenset(one.raw.times.indices) for one in (row, other) if one.raw.times}) > 1
    ):
        yield f"It timed other {row.task.unit}s than {other.name} did."
    if row.raw.scores and other.raw.scores and row.raw.scores.judges != other.raw.scores.judges:
        yield f"Its scoring models differ from those of {other.name}, so their scores do not compare."


def time_against(row: Row, other: Row, figure: speed.Figure) -> Difference:
    """Return the time that `row` takes for the same work, as a multiple of `other`'s."""
    ratio, ends = speed.time_against(figure, (row, row.raw.times), (other, other.raw.times))
    return Difference(
        against=other.name, value=ratio, interval=ends, is_noise=ends and ends[0] <= 1 <= ends[1]
    )


def score_against(row: Row, other: Row, name: str) -> Difference | None:
    """Return `row`'s score less `other`'s, on the samples that the same scoring models scored in both."""
    ours, theirs = row.raw.scores, other.raw.scores
    if not ours or not theirs or (ours.judges, ours.inputs) != (theirs.judges, theirs.inputs):
        return None
    shared, (one, two) = shared_scores([row, other])
    if name not in one.columns or name not in two.columns:
        return None
    groups, gap = [row.raw.groups[index] for index in shared], one.score(name) - two.score(name)
    ends = stats.bootstrap(groups, lambda counts: one.resampled(name, counts) - two.resampled(name, counts))
    return Difference(against=other.name, value=gap, interval=ends, is_noise=ends and ends[0] <= 0 <= ends[1])


def shared_scores(rows: Sequence[Row]) -> tuple[list[int], list[ScoreTable]]:
    """Return the samples that all these scored rows have, and each row's scores on them."""
    scores = [row.raw.scores for row in rows if row.raw.scores]
    shared = sorted(set.intersection(*(set(one.samples) for one in scores)))
    return shared, [ScoreTable(one.per_sample, shared) for one in scores]


def _weigh_quality(entries: Sequence[Entry], figure: speed.Figure) -> None:
    """Give each entry its quality, and mark those that no other beats on both that and speed, or that and cost."""
    shared, tables = shared_scores([entry.row for entry in entries])
    if not (names := [name for name in metrics.METRICS if all(name in table.columns for table in tables)]):
        return
    name = (headline_scores(entries[0].row.task, names) or names)[0]
    for entry, table in zip(entries, tables, strict=True):
        entry.quality = Quality(name=name, value=table.score(name), samples=len(shared))
    for entry in unbeaten([(entry, figure.time(entry.row)) for entry in entries]):
        entry.unbeaten_on.append("speed")
    for priced in by_currency(entries).values():
        for entry in unbeaten([(entry, quote.amount or 0) for entry, quote in priced]):
            entry.unbeaten_on += [] if "cost" in entry.unbeaten_on else ["cost"]


def unbeaten(expenses: Sequence[tuple[Entry, float]]) -> list[Entry]:
    """Return the entries for which no other is better in quality or in expense, and at least as good in both."""
    merits = [
        (entry, quality.value if metrics.find(quality.name).higher_is_better else -quality.value, -expense)
        for entry, expense in expenses
        if (quality := entry.quality)
    ]
    return [
        entry
        for entry, *own in merits
        if not any(other != own and other[0] >= own[0] and other[1] >= own[1] for _, *other in merits)
    ]


def by_currency(entries: Sequence[Entry]) -> dict[str | None, list[tuple[Entry, Quote]]]:
    """Return each entry with its cheapest quote, for each currency in which two or more have one."""
    priced: dict[str | None, list[tuple[Entry, Quote]]] = defaultdict(list)
    for entry in entries:
        for currency, quote in {one.currency: one for one in reversed(entry.costs) if one.amount}.items():
            priced[currency].append((entry, quote))
    return {currency: pairs for currency, pairs in priced.items() if len(pairs) > 1}


def _load(row: Row, daily_volume: float | None, utilisation: float) -> Load | None:
    """Return a day's even load, if there is a volume and the row has an accepted rate."""
    if not (daily_volume and row.per_hour and row.shows_capacity):
        return None
    hours = daily_volume / row.per_hour
    return Load({row.name: hours}, utilisation, hours * (row.mean_watts or 0) / 1000)


def _quotes(row: Row, rentals: Sequence[Option], load: Load | None) -> list[Quote]:
    per, quotes = row.task.priced_unit, []
    no_rate = "its outputs were not accepted" if row.verdict in REJECTED else "its rate is not known"
    if not row.shows_capacity:
        no_rate = "a replay does not keep the machine busy, so it gives no cost of a unit"
    rate = row.shows_capacity and row.per_hour
    for option in rentals:
        offer = option.offer
        if option.missing or not rate:
            missing = option.missing + ([] if rate else [no_rate])
            quotes.append(Quote(offer=offer, missing=missing, currency=offer.currency, per=per))
            continue
        quote = Quote(
            offer=offer,
            status="complete",
            currency=offer.currency,
            per=per,
            amount=option.per_hour / rate * row.task.priced_count,
            per_hour=option.per_hour,
            timed_phase=cost.of_seconds(offer, row.duration_s).amount
            if row.duration_s and not offer.is_reserved
            else None,
            per_day=option.per_day(load) if load else None,
        )
        quotes.append(quote)
    currencies = [quote.currency for quote in quotes]  # amounts in different ones have no order
    quotes.sort(key=lambda one: (one.amount is None, currencies.index(one.currency), one.amount or 0))
    return quotes or [Quote(offer=None, missing=["no offer gives it an hourly price"], per=per)]

"""Rows to a comparison: one table for each task, ranked only like with like."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from genbench.names import Scenario
from genbench.records import Record
from genbench.report import buying, cost, differences
from genbench.report.buying import BreakEven, Quote
from genbench.report.cost import Offer
from genbench.report.differences import Difference, SpeedMetric
from genbench.report.rows import Row
from genbench.result import STANDING, Interval
from genbench.tasks import TASKS
from genbench.tasks.base import Task

log = logging.getLogger(__name__)

MAX_FIELDS_NAMED = 4
IDENTITY = ("workload", "scenario", "model", "inputs", "division")
SWEPT = ("steps", "division")  # a sweep's points may differ in these, since one baseline gates them all


class Standing(Record):
    """What the comparison makes of a row."""

    group: int | None = None  # rows of one group are alike, and ranked among themselves
    rank: int | None = None
    not_ranked_because: str | None = None
    differs_in: list[str] = Field(default_factory=list)  # the fields that keep it, or its group, apart
    metric: str
    value: float | None
    unit: str
    interval: Interval | None = None
    derived_samples_per_s_per_accelerator: float | None = None
    time_against_best: Difference | None = None
    time_against_next_better: Difference | None = None
    score_against_best: Difference | None = None
    flags: list[str] = Field(default_factory=list)
    costs: list[Quote] = Field(default_factory=list)
    break_even: BreakEven | None = None
    machines_needed: int | None = None


@dataclass(frozen=True)
class Entry:
    row: Row
    standing: Standing


@dataclass(frozen=True)
class Group:
    entries: list[Entry]
    ranked: bool
    apart: str = ""  # a sentence on how it differs from the nearest earlier group


@dataclass(frozen=True)
class Table:
    task: type[Task]
    scenario: Scenario
    metric: SpeedMetric
    groups: list[Group]

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries]


@dataclass(frozen=True)
class Comparison:
    tables: list[Table]
    daily_volume: float | None = None
    is_sweep: bool = False

    @property
    def entries(self) -> list[Entry]:
        return [entry for table in self.tables for entry in table.entries]

    @property
    def has_official(self) -> bool:
        return any(entry.row.kind != "run" for entry in self.entries)


@dataclass
class _Context:
    rows: Sequence[Row]
    offers: Sequence[Offer]
    daily_volume: float | None
    is_sweep: bool
    groups: list[list[Row]] = field(default_factory=list)

    def basis(self, row: Row) -> dict[str, Any]:
        """What must be equal for a ranking. Hardware, precision and engine are what is being compared."""
        fields = {name: getattr(row, name) for name in IDENTITY} | row.generation | row.traffic
        return {name: value for name, value in fields.items() if not (self.is_sweep and name in SWEPT)}


def build(
    rows: Sequence[Row],
    offers: Sequence[Offer] = (),
    daily_volume: float | None = None,
    is_sweep: bool = False,
) -> Comparison:
    for name in dict.fromkeys(offer.system for offer in offers):
        if not any(row.answers_to(name) for row in rows):
            known = "; ".join(list(dict.fromkeys(row.name for row in rows))[:6])
            log.warning("The offer for %r matches no row, and is not used. Rows include: %s.", name, known)
    context = _Context(rows, offers, daily_volume, is_sweep)
    tasks: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: list(TASKS).index(row.workload)):
        tasks[row.workload, row.scenario, row.model, row.inputs].append(row)
    return Comparison([_table(members, context) for members in tasks.values()], daily_volume, is_sweep)


def _metric(rows: Sequence[Row]) -> SpeedMetric:
    task, scenario = rows[0].task, rows[0].scenario
    if scenario in ("offline", "server"):
        if task.takes_audio:
            return SpeedMetric("audio_s_per_s", "Throughput", "audio s/s")
        return SpeedMetric("samples_per_s", "Throughput", f"{task.unit}s/s")
    if all(row.kind == "run" for row in rows):
        return SpeedMetric("mean_latency_s", "Mean latency", "s")
    share = 90 if scenario == "single-stream" else 99  # the only figure that MLPerf lists
    return SpeedMetric(f"p{share}_latency_s", f"p{share} latency", "s", share / 100)


def _unequal(ours: dict[str, Any], theirs: dict[str, Any], absent: str) -> dict[str, str]:
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return {name: f"{name} {ours.get(name, absent)}, not {theirs.get(name, absent)}" for name in names}


def _differing(row: Row, other: Row, context: _Context) -> dict[str, str]:
    """Describe each field that keeps two rows from being ranked together."""
    changes = _unequal(context.basis(row), context.basis(other), "unset")
    if "negative_prompt" in changes:
        changes["negative_prompt"] = "negative_prompt differs"
    if "workload" in changes:
        return {"workload": changes["workload"]}
    if "model" in changes:  # its settings differ as a matter of course
        return {name: text for name, text in changes.items() if name in IDENTITY}
    if "scenario" in changes:
        return {name: text for name, text in changes.items() if name not in row.traffic | other.traffic}
    if not changes and row.mlperf_comparable != other.mlperf_comparable:
        which = "is" if row.mlperf_comparable else "is not"
        return {"timing": f"timing {which} a valid LoadGen run of MLPerf's 600 s"}
    return changes


def _might_be_mistaken(row: Row, other: Row) -> bool:
    """Nobody expects MLPerf's own tables for two scenarios to be ranked together."""
    listed = row.kind == other.kind == "published"
    return row.workload == other.workload and not (listed and row.scenario != other.scenario)


def _in_words(differing: dict[str, str]) -> str:
    texts = list(differing.values())[:MAX_FIELDS_NAMED]
    if rest := list(differing)[MAX_FIELDS_NAMED:]:
        texts.append(f"also {', '.join(rest)}")
    return "; ".join(texts)


def _obstacle(row: Row, metric: SpeedMetric) -> str | None:
    if row.verdict == "ungated":
        return f"quality not checked. {row.reason}"
    if row.verdict != "pass":
        timings = f"timings {STANDING[row.verdict]}" if metric.of(row) else "nothing was timed"
        return f"{timings}. {row.reason}"
    return row.barred or (None if metric.of(row) else "nothing was timed")


def _table(rows: Sequence[Row], context: _Context) -> Table:
    metric = _metric(rows)

    def slowness(row: Row) -> tuple[bool, float]:
        value = metric.of(row)
        return value is None, (value or 0) if metric.is_latency else -(value or row.tokens_per_s or 0)

    alike: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if not _obstacle(row, metric):
            alike[repr(sorted(context.basis(row).items()))].append(row)
    sets: list[list[Row]] = []
    for members in alike.values():
        official = any(row.kind != "run" for row in members)
        sets.append([row for row in members if row.mlperf_comparable or not official])
        sets.append([row for row in members if not row.mlperf_comparable and official])
    sets = [sorted(members, key=slowness) for members in sets if len(members) > 1]
    groups = []
    for members in sets:
        first = members[0]
        leaders = [earlier[0] for earlier in context.groups if _might_be_mistaken(first, earlier[0])]
        nearest = min(leaders, key=lambda leader: len(_differing(first, leader, context)), default=None)
        differing = _differing(first, nearest, context) if nearest else {}
        apart = f"Ranked apart from {nearest.name}: {_in_words(differing)}." if nearest else ""
        context.groups.append(members)
        shared = {"group": len(context.groups), "differs_in": list(differing)}
        entries = [_ranked(members, place, metric, context, **shared) for place in range(len(members))]
        groups.append(Group(entries, ranked=True, apart=apart))
    ranked = {id(row) for members in sets for row in members}
    rest = sorted(
        (row for row in rows if id(row) not in ranked),
        key=lambda row: (row.kind != "run", row.verdict != "pass", slowness(row)),
    )
    if rest:
        groups.append(Group([_unranked(row, metric, context) for row in rest], ranked=False))
    return Table(rows[0].task, rows[0].scenario, metric, groups)


def _ranked(
    members: Sequence[Row], place: int, metric: SpeedMetric, context: _Context, **fields: Any
) -> Entry:
    row, best, flags = members[place], members[0], []
    if row.division == "open" and any(other.division == "closed" for other in members):  # only in a sweep
        flags.append("It is outside MLPerf's closed division.")
    if place:
        flags += _flags(row, best)
        fields["time_against_best"] = differences.in_time(row, best, metric)
        fields["time_against_next_better"] = differences.in_time(row, members[place - 1], metric)
        fields["score_against_best"] = differences.in_score(row, best, row.task.main_scores[0])
    return _entry(row, metric, context, rank=place + 1, flags=flags, **fields)


def _unranked(row: Row, metric: SpeedMetric, context: _Context) -> Entry:
    # A published row that has no settings of its own is no yardstick.
    others = [other for other in context.rows if other is not row and other.generation]
    if row.kind == "published":
        others = [other for other in others if _might_be_mistaken(row, other)]
    nearest = min(
        others if row.generation else [],
        key=lambda other: (
            other.workload != row.workload,
            other.scenario != row.scenario,
            bool(_obstacle(other, metric)),
            len(_differing(row, other, context)),
        ),
        default=None,
    )
    differing = _differing(row, nearest, context) if nearest else {}
    reason = _obstacle(row, metric)
    if nearest and (reason or _obstacle(nearest, metric)):
        differing.pop("timing", None)
    unlike = f"unlike {nearest.name}: {_in_words(differing)}" if nearest and differing else None
    if reason and unlike and "workload" not in differing:
        reason = f"{reason.rstrip('.')}. It is also {unlike}"
    return _entry(
        row,
        metric,
        context,
        not_ranked_because=(reason or unlike or "no other row like it has passed").rstrip("."),
        differs_in=list(differing),
        flags=list(_flags(row, nearest)) if nearest and not differing else [],
    )


def _flags(row: Row, other: Row) -> Iterator[str]:
    """Differences that leave the settings equal, but may mean that the work was not."""
    for name, label in (("timesteps", "noise schedule"), ("passes", "count of network passes")):
        ours, theirs = getattr(row, name), getattr(other, name)
        if ours and theirs and ours != theirs and row.generation == other.generation:
            yield f"Its {label} differs from that of {other.name}."
    if row.server and other.server and row.server != other.server:
        changes = _unequal(row.server, other.server, "unknown").values()
        yield f"Its server differs from that of {other.name}: {'; '.join(changes)}."
    if len({one.raw.hashes.get("model") for one in (row, other)} - {None}) > 1:
        yield f"Its model has the same name as that of {other.name}, but other files."
    if row.task.takes_audio and row.raw.order and other.raw.order and {*row.raw.order} != {*other.raw.order}:
        yield f"It timed other clips than {other.name} did."
    if row.raw.scores and other.raw.scores and row.raw.scores.judges != other.raw.scores.judges:
        yield f"Its scoring models differ from those of {other.name}, so their scores do not compare."


def _entry(row: Row, metric: SpeedMetric, context: _Context, **fields: Any) -> Entry:
    offers = [offer for offer in context.offers if row.answers_to(offer.system)]
    rate, volume = buying.per_second(row), context.daily_volume
    priced = offers or (context.offers and row.kind == "run" and rate)
    throughput = None if metric.is_latency else row.samples_per_s
    standing = Standing(
        metric=metric.name,
        value=metric.of(row),
        unit=metric.unit,
        interval=differences.interval(row, metric),
        derived_samples_per_s_per_accelerator=throughput / row.accelerators
        if throughput and row.accelerators
        else None,
        costs=buying.quotes(row, offers, volume) if priced else [],
        break_even=buying.break_even(row, offers),
        machines_needed=cost.machines_needed(volume, rate) if volume and rate else None,
        **fields,
    )
    return Entry(row, standing)

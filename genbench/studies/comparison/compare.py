"""The entry points of a comparison: from the paths and options that a user gives, to its findings."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from genbench.core import limits, quantities
from genbench.core.errors import InputError
from genbench.gate import speed
from genbench.report.blocks import Block
from genbench.studies.comparison import (
    decision,
    decision_report,
    demand,
    exports,
    machines,
    peers,
    ranking,
    report,
    sources,
    wall_meter,
)
from genbench.studies.comparison.demand import Demand
from genbench.studies.comparison.exports import Findings
from genbench.studies.comparison.machines import Machine
from genbench.studies.comparison.ranking import Comparison, Entry
from genbench.studies.comparison.rows import Row
from genbench.studies.cost import cost
from genbench.studies.cost import prices as prices_file
from genbench.studies.cost.cost import Offer
from genbench.studies.suite.plan import MAX_PEAK, read_plan

log = logging.getLogger(__name__)

MIN_UTILISATION = 0.01
MAX_NAMED = 6


def compare(
    paths: Sequence[Path],
    published: Sequence[str] | None = None,
    *,
    across: str | None = None,
    price_per_hour: Sequence[str] | None = None,
    currency: str = "USD",
    prices: Path | None = None,
    plan: Path | None = None,
    utilisation: str | None = None,
    daily_volume: float | None = None,
    traffic: Path | None = None,
    limit: Sequence[str] | None = None,
    peak: float | None = None,
    boot_time: str | None = None,
    wall_meter: Sequence[str] | None = None,
) -> Findings:
    """Compare the results at these paths. The arguments are the options of `genbench compare`."""
    given, share, boot_s = (
        _asked(daily_volume, traffic, limit, peak),
        _utilisation(utilisation),
        _boot_s(boot_time),
    )
    planned = demand.of_workloads([entry.workload for entry in read_plan(plan)]) if plan else None
    suites, offers = sources.suite_folders(paths), prices_file.read(prices) if prices else []
    rows = sources.read(paths, published)
    rows = rows if across else peers.without_worse(rows)
    offers += _hourly_offers(price_per_hour or (), currency, rows)
    rows = _metered(rows, wall_meter or ())
    types, needs, decided = machines.gather(suites, rows), list[Demand](), None
    if not types and (planned or given.keys() - {"daily_volume"}):
        raise InputError("--traffic, --limit, --peak and --plan need runs of your own. Name their folders.")
    if types and (suites or planned or given):
        plans = {
            one.name: demand.with_options(one.plan, given) for one in types if not (suites and one.points)
        }
        usual, others = demand.usual(plans)
        needs = _checked(demand.with_options(planned, given) if planned else plans[usual], given)
        types = _fitted(types, needs, keep_all=not suites)
        if across and not suites:  # the choice between quality and cost is the user's to make
            _size_each(types, needs, offers, share, boot_s)
        else:
            source = _source(plan or (suites and f"the plan of {usual}") or "", usual, needs, given)
            decided = decision.decide(
                types, rows, needs, offers, share, boot_s, source, [] if plan else others
            )
    _warn_of_unused(offers, rows, [machine.name for machine in decided.machines] if decided else [])
    is_even = not any(one.is_queued or one.traffic for one in needs)
    made = Comparison(rows, offers, daily_volume if is_even else None, share, across_models=bool(across))
    for machine in types if needs else ():
        _give_fleet(made.entries, machine, with_bills=not is_even)
    blocks = [*decision_report.report(decided)] if decided else []
    blocks += report.report(made, under_decision=bool(decided))
    lines = list(map(exports.line, made.entries))
    return Findings("genbench comparison", blocks, exports.fields(made, decided, daily_volume), lines)


def _asked(
    volume: float | None, traffic: Path | None, limit: Sequence[str] | None, peak: float | None
) -> dict[str, Any]:
    """Return the fields of a Demand that the options replace."""
    if volume is not None and not 0 < volume < 1e15:
        raise InputError(f"--daily-volume is {volume:g}. Give the outputs wanted in a day, above 0.")
    if peak is not None and not 1 <= peak <= MAX_PEAK:
        raise InputError(
            f"--peak is {peak:g}. Give the busiest hour over the mean hour, from 1 to {MAX_PEAK}."
        )
    if traffic and (volume or peak):
        raise InputError("--traffic has its own volume and peak. Leave out --daily-volume and --peak.")
    try:
        bounds = limits.parse(limit or ())
    except ValueError as error:
        raise InputError(f"--limit {' '.join(limit or ())} {error}.") from None
    given = {"daily_volume": volume, "traffic": traffic and str(traffic), "limits": bounds, "peak": peak}
    return {name: value for name, value in given.items() if value}


def _boot_s(text: str | None) -> float:
    try:
        return (
            machines.DEFAULT_BOOT_S
            if text is None
            else 0
            if text in ("0", "0s")
            else quantities.seconds(text)
        )
    except ValueError as error:
        raise InputError(f"--boot-time {text} {error}.") from None


def _checked(plan: Sequence[Demand], given: dict[str, Any]) -> list[Demand]:
    """Refuse options that do not fit the plan, and read its logs."""
    if "daily_volume" in given and plan[1:]:
        raise InputError("--daily-volume is for one workload. Give each its daily_volume in a --plan.")
    for name in given.get("limits", ()):
        if not any(name in one.limits for one in plan):
            tasks = " or ".join(dict.fromkeys(one.task for one in plan))
            raise InputError(
                f"--limit {name}: a run of {tasks} has no such figure. Set the limit on latency."
            )
    return demand.with_requests(plan)


def _fitted(types: Sequence[Machine], plan: Sequence[Demand], keep_all: bool) -> list[Machine]:
    """Let each run stand for a plan's only workload. Beside suites, runs that cannot do so are no machines."""
    for machine in (one for one in types if one.points and len(plan) == 1):
        machine.rows = {plan[0].name: machine.widest}
        machine.plan = [one.replace(name=plan[0].name) for one in machine.plan]
    tasks = [one.task for one in plan]
    return [one for one in types if keep_all or not one.points or tasks == [one.widest.workload]]


def _source(plan: object, usual: str, needs: Sequence[Demand], given: dict[str, Any]) -> str:
    """Say where the volumes and limits are from."""
    flags = ["--limit" if name == "limits" else f"--{name.replace('_', '-')}" for name in given]
    own = not plan and "limits" not in given and any(one.limits for one in needs) and f"the limits of {usual}"
    return report.joined(plan, own, *flags)


def _size_each(
    types: Sequence[Machine], plan: Sequence[Demand], offers: Sequence[Offer], share: float, boot_s: float
) -> None:
    """Size and price each run by itself, whether or not it met a limit on quality."""
    for machine in (one for one in types if one.widest.workload == plan[0].task):
        if (row := machine.widest).verdict == "fail" and row.raw.missed_checks <= ranking.LIMITS:
            machine.rows = {plan[0].name: row.replace(verdict="pass")}
        machines.size(machine, plan, share, boot_s)
        machines.match_offers(machine, offers)
        machines.price(machine, None)


def _give_fleet(entries: Sequence[Entry], machine: Machine, with_bills: bool) -> None:
    """Give the rows of a machine its count, so that there is only one. A run's rent for a day follows its bills."""
    for entry in entries:
        is_run = any(entry.row is row for row in machine.points)
        if (is_run and machine.load) or entry.row.suite == machine.name:
            entry.machines_needed = machine.machines_needed
        if is_run and with_bills:
            rents = {
                one.offer: one.monthly_cost
                for one in reversed(machine.bills)
                if one.way in ("on_demand", "always_on")
            }
            entry.flags += machine.reasons * (not machine.machines_needed and bool(machine.load))
            entry.costs = [
                quote.replace(per_day=rents[quote.offer] * cost.DAY_H / cost.MONTH_H)
                if quote.offer in rents
                else quote
                for quote in entry.costs
            ]


def compare_sweep(folders: Sequence[Path]) -> tuple[str | None, list[Block]]:
    """Return the name of a sweep's fastest point that passed, if one did, and the blocks of its report."""
    rows = peers.without_worse(sources.read(folders), free=["steps"])
    # Points of several models, sizes or other settings of the output are compared as `--across models` does.
    kinds = {repr((row.model, row.generation | {"steps": None})) for row in rows}
    made = Comparison(rows, is_sweep=True, across_models=len(kinds) > 1)
    # Points of several scenarios or inputs have only throughput in common.
    figure = made.tables[0].figure if len(made.tables) == 1 else speed.throughput(rows[0].task)
    passed = [row for row in rows if row.verdict == "pass" and not row.barred]
    fastest = min(passed, key=figure.time, default=None)
    return fastest.name if fastest else None, list(report.report(made))


def _utilisation(text: str | None) -> float:
    if text is None:
        return cost.DEFAULT_UTILISATION
    with suppress(ValueError):
        if MIN_UTILISATION <= (share := quantities.share(text) if "%" in text else float(text)) <= 1:
            return share
    raise InputError(f"--utilisation is {text!r}. Give a share from 1% to 100%, written as 80% or 0.8.")


def _assigned(values: Sequence[str], flag: str, rows: Sequence[Row]) -> list[tuple[list[Row], str]]:
    """Pair each value with the rows that it is for. A run's name may itself hold an equals sign."""
    assigned: list[tuple[list[Row], str]] = []
    for value in sorted(values, key=lambda one: "=" not in one):  # so that a bare value goes only to the rest
        splits = [(value[:at], value[at + 1 :]) for at in reversed(range(len(value))) if value[at] == "="]
        named = [([row for row in rows if row.answers_to(name)], rest) for name, rest in splits]
        others = [
            row for row in rows if row.kind != "published" and not any(row in one for one, _ in assigned)
        ]
        if match := next((pair for pair in named if pair[0]), None):
            assigned.append(match)
        elif splits and not Path(value).exists():
            raise InputError(f"{flag} {value}: no row is named {splits[0][0]!r}. {_some_names(rows)}")
        elif others:
            assigned.append((others, value))
        else:
            raise InputError(f"{flag} {value} does not say which row it is for. Write {flag} RUN={value}.")
    return assigned


def _some_names(rows: Sequence[Row]) -> str:
    names = dict.fromkeys(row.suite or row.sweep or row.name for row in rows)
    return f"Rows include: {'; '.join([*names][:MAX_NAMED])}."


def _hourly_offers(values: Sequence[str], currency: str, rows: Sequence[Row]) -> list[Offer]:
    offers = []
    for chosen, value in _assigned(values, "--price-per-hour", rows):
        try:
            offer = cost.whole_system(float(value), currency)
        except ValueError:
            raise InputError(f"--price-per-hour is {value!r}. Give a bare number, such as 12.50.") from None
        in_part = {row.suite for row in rows if row not in chosen}  # a price for all its runs is the suite's
        names = (row.suite if row.suite and row.suite not in in_part else row.name for row in chosen)
        offers += [replace(offer, system=name) for name in dict.fromkeys(names)]
    return offers


def _metered(rows: Sequence[Row], values: Sequence[str]) -> list[Row]:
    changed: dict[int, Row] = {}
    for chosen, value in _assigned(values, "--wall-meter", rows):
        measured = wall_meter.apply_to_all(chosen, wall_meter.read(Path(value)))
        changed |= dict(zip(map(id, chosen), measured, strict=True))
    return [changed.get(id(row), row) for row in rows]


def _warn_of_unused(offers: Sequence[Offer], rows: Sequence[Row], known: Sequence[str]) -> None:
    """Warn once, since a seller's catalogue lists hundreds of machines that were not run."""
    names = [name for name in dict.fromkeys(offer.system for offer in offers) if name not in known]
    if unused := [repr(name) for name in names if not any(row.answers_to(name) for row in rows)]:
        some = ", ".join(unused[:MAX_NAMED]) + f" and {len(unused) - MAX_NAMED} more" * (
            len(unused) > MAX_NAMED
        )
        log.warning("The offers for %s match no row, and are not used. %s", some, _some_names(rows))

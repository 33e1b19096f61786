"""A type of machine: how many a plan needs, and the bill for each way to pay for them.

A machine is a suite, or a run, which is a suite of one workload. The points of a sweep over the load are one run.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from genbench.core.queueing import Queue
from genbench.core.records import Record
from genbench.core.result import Interval
from genbench.core.store import RunFolder
from genbench.gate import speed
from genbench.studies.capacity import fleet, service
from genbench.studies.capacity.fleet import Figures, Fleet, Pool
from genbench.studies.comparison import demand
from genbench.studies.comparison.demand import Demand, Plan
from genbench.studies.comparison.rows import Row, tidy
from genbench.studies.cost import cost
from genbench.studies.cost.cost import DAY_H, HOUR_S, MONTH_H, Load, Offer, Option, Way
from genbench.studies.suite.plan import read_suite

ASSUMED_PEAK = 3  # for the other end of the range, where a plan gives none
DEFAULT_BOOT_S = 90
LOAD_IN_A_NAME = r"_?(concurrency|target-qps)-[^_]*"  # of a sweep's point


class Choice(Record):
    name: str  # of the machine
    way: Way
    is_spot: bool


class Bill(Record):
    """A month of one fleet that holds the limits, under one offer. A mix has a second offer."""

    way: Way
    base_way: Way  # the same, but in a mix that of the machines that are always on
    offer: Offer
    on_demand_offer: Offer | None = None  # in a mix, for the machines beyond those that are always on
    monthly_cost: float
    always_on: int
    most: int  # that run at once
    on_demand_hours_per_day: float
    idle_s: float | None  # the longest wait before a machine that started on demand stops
    shared: bool  # whether the workloads share their machines
    predicted: Figures

    @property
    def is_spot(self) -> bool:
        return any(one and one.is_spot for one in (self.offer, self.on_demand_offer))


class AtPeak(Record):
    peak: float = ASSUMED_PEAK
    machines_needed: int | None
    monthly_cost: float | None


@dataclass
class Machine:
    """A type of machine, and what the decision makes of it. The JSON leaves out the fields in PRIVATE."""

    name: str
    source: str  # its folder
    rows: dict[str, Row]  # by workload; one that was not begun has none
    plan: Plan = ()  # that it was run with
    points: Sequence[Row] = ()  # of a run, or of its sweep over the load; a suite has none
    published: bool = False  # a vendor's tuned result, standing in for a machine that was not tried
    eligible: bool = False
    reasons: list[str] = field(default_factory=list)  # why it is not
    is_reference: bool = False
    hardware: str | None = None
    load: Load | None = None
    work: list[fleet.Workload] = field(default_factory=list)  # as it is simulated
    arrangements: list[list[Pool]] = field(default_factory=list)  # the one with the fewest machines first
    busy_hours_per_day: float | None = None
    busy_hours_by_workload: dict[str, float] = field(default_factory=dict)
    machines_needed: int | None = None  # the smallest fixed fleet that holds every limit
    machines_interval: tuple[int | None, int | None] | None = None  # at the ends of the timings' interval
    predicted: Figures = field(default_factory=dict)  # with that fleet, or else with any number
    at_peak: AtPeak | None = None
    notes: list[str] = field(default_factory=list)  # why its runs may not speak for the traffic
    power: Literal["wall", "partial", "none"] | None = None  # how much of it was measured
    options: list[Option] = field(default_factory=list)  # the complete ones
    missing: list[str] = field(default_factory=list)  # what its other offers lack
    currency: str | None = None
    bills: list[Bill] = field(default_factory=list)  # the cheapest first
    monthly_cost: dict[Way, float | None] = field(default_factory=lambda: dict.fromkeys(cost.SINGLE_WAYS))
    offers: dict[Way, Offer] = field(default_factory=dict)  # those that the costs come from
    cheapest: Way | None = None
    interval: Interval | None = None  # 95%, of the cheapest way's cost
    rank: int | None = None  # by that cost, among the eligible machines in the decision's currency

    @property
    def cost(self) -> float:
        return self.bills[0].monthly_cost if self.bills else 0

    @property
    def pools(self) -> list[Pool]:
        return next(iter(self.arrangements), [])

    def best(self, scale: float = 1, among: Sequence[Option] = ()) -> tuple[float, Choice]:
        """Return the lowest cost of a month of even work at that multiple of the plan, and how it is paid."""
        assert self.load
        option = cost.cheapest(among or self.options, self.load, scale)
        paid = Choice(name=self.name, way=option.way, is_spot=option.offer.is_spot)
        return option.per_month(self.load, scale), paid

    def answers_to(self, name: str) -> bool:
        """Whether an offer for `name` is for this machine. One run of a suite is not the machine."""
        rows = self.points or [row for row in self.rows.values() if not row.suite]
        is_own = tidy(name) in (tidy(self.name), tidy(self.source))
        return is_own or any(row.answers_to(name) for row in rows) or self.widest.has_hardware(name)

    @property
    def widest(self) -> Row:
        """The run that used the most accelerators, which says what has to be paid for."""
        return max(self.rows.values(), key=lambda row: row.accelerators or 0)


PRIVATE = {"source", "rows", "plan", "points", "load", "work", "arrangements", "options"}


def gather(suites: Mapping[str, Path], rows: Sequence[Row]) -> list[Machine]:
    """Return a machine for each suite, given their folders by name, and for each of the user's other results."""
    machines = []
    for name, folder in suites.items():
        own = {row.raw.folder.name: row for row in rows if row.suite == name and row.raw.folder}
        plan = [
            one.replace(limits=own[one.name].limits) if one.name in own and not one.limits else one
            for one in demand.of_workloads(read_suite(folder).workloads, folder)
        ]
        machines.append(Machine(name, str(folder), own, plan))
    runs: dict[str, list[Row]] = defaultdict(list)
    for row in (row for row in rows if row.kind != "published" and not row.suite):
        if row.sweep and not row.samples and row.verdict != "incomplete":  # the baseline that it made
            continue
        rest, is_load = re.subn(LOAD_IN_A_NAME, "", Path(row.source).name)
        runs[f"{row.sweep}/{rest.strip('_')}".rstrip("/") if row.sweep and is_load else row.name].append(row)
    for name, points in runs.items():
        row = max(
            points, key=lambda one: (one.but_for_limits.verdict == "pass", one.but_for_limits.per_hour or 0)
        )
        plan = [Demand(name=row.workload, task=row.workload, limits=row.limits)]
        machines.append(Machine(name, row.source, {row.workload: row}, plan, points))
    return machines


def size(machine: Machine, plan: Plan, utilisation: float, boot_s: float) -> None:
    """Give the machine its load and its fleets, or the reason why no fleet holds the limits."""
    machine.hardware = machine.widest.hardware if machine.rows else None
    plan = [one for one in plan if one.has_work]
    if not plan or not all(one.name in machine.rows and machine.rows[one.name].per_hour for one in plan):
        return
    is_queued = any(one.is_queued for one in plan)
    # The throughput gives the busy hours, unless there is a queue to simulate or sizes of requests to allow for.
    modelled = [one for one in plan if is_queued or one.requests or not machine.rows[one.name].shows_capacity]
    hours = {one.name: (one.daily_volume or 0) / (machine.rows[one.name].per_hour or 1) for one in plan}
    if work := [_workload(machine, one) for one in modelled]:
        sizing = fleet.size(work, boot_s, utilisation, brief=machine.published or not is_queued)
        hours |= {name: busy for pool in sizing.apart for name, busy in pool.busy_hours_per_day.items()}
        for name, notes in sizing.notes.items():
            machine.notes += [
                f"For {name}: {note}" if plan[1:] else note for note in notes if not machine.published
            ]
    rows = [machine.rows[name] for name in hours]
    kwh = sum(busy * (row.mean_watts or 0) / 1000 for busy, row in zip(hours.values(), rows, strict=True))
    machine.load = load = Load(hours, utilisation, kwh)
    machine.busy_hours_per_day, machine.busy_hours_by_workload = load.busy_hours or None, hours
    at_wall = all(row.mean_watts and row.energy_is_whole_system for row in rows)
    machine.power = "wall" if at_wall else "partial" if kwh else "none"
    if is_queued:
        machine.work, machine.arrangements = work, sizing.arrangements
        machine.predicted = _figures([pool.fixed for pool in machine.pools])
        for pool in () if machine.pools else sizing.apart:
            machine.predicted |= pool.best
            machine.reasons += [pool.reason] if pool.reason else []
            machine.eligible = False
    else:  # even work, for which machines start and stop in no time
        count = load.machines_needed()
        fixed = Fleet(base=count, most=count, figures={}, holds=True)
        scaled = fixed.replace(base=0, on_demand_hours_per_day=load.busy_hours, starts_per_day=count)
        machine.arrangements = [[Pool(workloads=list(hours), machines=count, curve=[fixed], scaled=[scaled])]]
    machine.machines_needed = fleet.count(machine.pools) or None


def _workload(machine: Machine, one: Demand) -> fleet.Workload:
    row = machine.rows[one.name]
    sound = [each for each in machine.points if each.but_for_limits.verdict == "pass" and not each.barred]
    folders = dict.fromkeys(each.raw.folder for each in (row, *sound) if each.raw.folder)
    times = service.measure(list(map(RunFolder, folders))) or _listed_service(row)
    return fleet.Workload(one.name, times, one.limits, one.requests, one.daily_volume or 0, one.peak or 1)


def _listed_service(row: Row) -> service.Service:
    """Return the model of a result that lists only its rate, and perhaps a latency."""
    volume_per_s = (row.per_hour or 0) / HOUR_S
    per_s = row.samples_per_s or volume_per_s
    at_once = max(1, math.floor(per_s * (row.listed_latency_s or 0)))
    seconds = {"latency": np.array([at_once / per_s])}
    return service.Service(
        seconds, np.ones(1, int), queue=Queue(at_once), volume_per_request=volume_per_s / per_s
    )


def _figures(fleets: Sequence[Fleet | None]) -> Figures:
    return {name: own for one in fleets if one for name, own in one.figures.items()}


def match_offers(machine: Machine, offers: Sequence[Offer]) -> None:
    """Give a machine that has a fleet the ways to pay for it."""
    if machine.machines_needed:
        names = set(filter(machine.answers_to, {offer.system for offer in offers}))
        options = cost.options([one for one in offers if one.system in names], machine.widest.accelerators)
        machine.options = [option for option in options if not option.missing]
        machine.missing = list(dict.fromkeys(text for option in options for text in option.missing))


def price(machine: Machine, currency: str | None) -> None:
    """Give the machine its bills in that currency, or else in that of its first offer."""
    if not (own := [option.offer.currency for option in machine.options]):
        return
    machine.currency = currency if currency in own else own[0]
    machine.options = [option for option in machine.options if option.offer.currency == machine.currency]
    fixed = [option for option in machine.options if option.way != "on_demand"]
    scaled = [option for option in machine.options if option.way == "on_demand"]

    def cheapest(*pairs: tuple[Option | None, Option | None]) -> list[Bill]:
        return sorted((bill for pair in pairs for bill in _bills(machine, *pair)), key=_expense)[:1]

    bills = [bill for pair in (*product([None], scaled), *product(fixed, [None])) for bill in cheapest(pair)]
    mixes = list(product(fixed, scaled))
    bills += cheapest(*mixes)
    if bills[-1].way == "mixed" and bills[-1].is_spot:
        bills += cheapest(*(pair for pair in mixes if not any(one.offer.is_spot for one in pair)))
    machine.bills = sorted(bills, key=_expense)
    for bill in reversed(machine.bills):
        machine.monthly_cost[bill.way], machine.offers[bill.way] = bill.monthly_cost, bill.offer
    machine.cheapest = machine.bills[0].way


def _expense(bill: Bill) -> tuple[float, bool]:
    return round(bill.monthly_cost, 9), bill.is_spot


def _bills(machine: Machine, base: Option | None, extra: Option | None) -> Iterator[Bill]:
    """Yield each arrangement's bill, where `base` pays for machines that are always on and `extra` for the rest."""

    def per_day(one: Fleet) -> float:
        started = (
            extra.for_day(one.most - one.base, one.on_demand_hours_per_day, one.starts_per_day)
            if extra
            else 0
        )
        return started + (base.for_day(one.base) if base else 0)

    def fleets(pool: Pool) -> list[Fleet]:
        return [
            one
            for one in (pool.fixed, *pool.scaled)
            if one and (base if one.base else extra) and (extra or one is pool.fixed)
        ]

    first = base or extra
    assert first and machine.load
    for pools in (pools for pools in machine.arrangements if all(map(fleets, pools))):
        chosen = [min(fleets(pool), key=per_day) for pool in pools]
        always_on, most = sum(one.base for one in chosen), sum(one.most for one in chosen)
        if not (base and extra) or 0 < always_on < most:
            yield Bill(
                way="mixed" if base and extra else first.way,
                base_way=first.way,
                offer=first.offer,
                on_demand_offer=extra.offer if base and extra else None,
                monthly_cost=(sum(map(per_day, chosen)) + first.electricity(machine.load.kwh))
                * MONTH_H
                / DAY_H,
                always_on=always_on,
                most=most,
                on_demand_hours_per_day=sum(one.on_demand_hours_per_day for one in chosen),
                idle_s=max(one.idle_s or 0 for one in chosen) or None,
                shared=len(pools[0].workloads) > 1,
                predicted=_figures(chosen),
            )


def add_interval(machine: Machine) -> None:
    """Give a priced machine its cost at both ends of its timings' intervals."""
    assert machine.load
    rows = [machine.rows[name] for name in machine.load.hours]
    intervals = [row.interval(speed.figure(row.task, row.scenario)) for row in rows]
    if not any(intervals):
        return
    # An interval is symmetric in the logarithm, and a rate that has none is taken as exact.
    factors = np.array([math.sqrt(ends[1] / ends[0]) if ends else 1 for ends in intervals])
    low, high = (float(np.average(factors**sign, weights=[*machine.load.hours.values()])) for sign in (-1, 1))
    if not machine.work:
        machine.interval = machine.best(low)[0], machine.best(high)[0]
        return
    fewer, more = machine.machines_interval = _needed(machine, low), _needed(machine, high)
    if machine.bills[0].always_on == machine.bills[0].most and (count := machine.machines_needed):
        low, high = min(fewer or count, count) / count, max(more or count + 1, count) / count
    machine.interval = machine.cost * low, machine.cost * high


def _needed(machine: Machine, slower: float) -> int | None:
    assert machine.load
    work = [replace(one, service=one.service.slowed(slower)) for one in machine.work]
    near = {
        tuple(pool.workloads): slower * (pool.machines or 0) for way in machine.arrangements for pool in way
    }
    return fleet.size(work, utilisation=machine.load.utilisation, brief=True, near=near).machines


def add_peak(machine: Machine, plan: Plan, boot_s: float) -> None:
    """Give a simulated machine its fleet and its cost if the volumes that have no peak had the assumed one."""
    assert machine.load
    other = Machine(machine.name, "", machine.rows, (), machine.points, machine.published)
    peaked = [one.replace(peak=ASSUMED_PEAK) if one.lacks_peak else one for one in plan]
    size(other, peaked, machine.load.utilisation, boot_s)
    other.options = machine.options * bool(other.machines_needed)
    price(other, machine.currency)
    machine.at_peak = AtPeak(machines_needed=other.machines_needed, monthly_cost=other.cost or None)

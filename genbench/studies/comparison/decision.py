"""Which machine to rent or buy for a plan, how many, and what a month will cost."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from genbench.core import limits, threads
from genbench.core.records import Record
from genbench.studies.comparison import machines as types
from genbench.studies.comparison.demand import Demand, Plan
from genbench.studies.comparison.machines import Choice, Machine
from genbench.studies.comparison.ranking import gated_against, in_words, unequal
from genbench.studies.comparison.rows import Row
from genbench.studies.cost import cost
from genbench.studies.cost.cost import Offer

log = logging.getLogger(__name__)

MIN_TOP_SCALE = 3  # the multiple of the plan's volume up to which break-even points are sought, at least
GRID, MAX_STEPS, BISECTIONS = 120, 30, 40
IN_CONTENTION = 1.5  # of the lowest cost. Only such machines are simulated again, for their intervals
SIMULATIONS = 2  # at once. Each holds its own copy of the requests' times

Outcome = Literal["recommended", "tie", "none_eligible", "no_volume", "no_price", "mixed_currencies"]


class BreakEvenPoint(Record):
    scale: float  # the multiple of the plan's volumes
    monthly_cost: float
    below: Choice  # the cheapest on each side
    above: Choice


@dataclass(frozen=True)
class Decision:
    recommended: str | None
    outcome: Outcome
    tied: list[str]
    currency: str | None
    utilisation: float
    hours_per_month: int
    simulated: bool  # whether the fleets come from a simulated queue, and not from the busy hours alone
    boot_s: float
    plan_source: str
    other_plans: list[str]  # the suites that were run with other volumes or limits
    workloads: list[Demand]
    machines: list[Machine]  # the ranked ones first, then the team's own
    break_even: list[BreakEvenPoint]

    @property
    def tried(self) -> list[Machine]:
        """The ranked machines that the team ran itself. Only they can be recommended."""
        return [machine for machine in self.machines if machine.rank and not machine.published]


def decide(
    machines: Sequence[Machine],
    rows: Sequence[Row],
    plan: Plan,
    offers: Sequence[Offer] = (),
    utilisation: float = cost.DEFAULT_UTILISATION,
    boot_s: float = types.DEFAULT_BOOT_S,
    source: str = "the plan",
    other_plans: Sequence[str] = (),
) -> Decision:
    """Assess, size, price and rank the machines. `source` says where the plan is from."""
    yardstick, is_simulated = _assess(machines, plan, rows), any(one.is_queued for one in plan)
    stand_ins = _stand_ins(yardstick, plan, rows) if yardstick else []
    if not stand_ins and any(row.kind == "published" for row in rows):
        log.warning(
            "No published system can stand in for a machine. Every workload must have MLPerf's own model, inputs "
            "and settings, and one system needs a passing result for each, within its latency limit."
        )
    everyone = [*machines, *stand_ins]
    _side_by_side(lambda machine: types.size(machine, plan, utilisation, boot_s), everyone)
    for machine in everyone:
        types.match_offers(machine, offers)
    currencies = [[one.offer.currency for one in m.options] for m in machines if m.eligible and m.options]
    shared = (name for own in currencies[:1] for name in own if all(name in other for other in currencies))
    currency = next(shared, None)
    for machine in everyone:
        types.price(machine, currency)
        if machine.work and machine.machines_needed and any(one.lacks_peak for one in plan):
            types.add_peak(machine, plan, boot_s)
    ranked = [one for one in everyone if one.eligible and currency and one.currency == currency]
    for machine in ranked:  # equal costs share a rank
        machine.rank = 1 + sum(other.cost < machine.cost for other in ranked)
    everyone.sort(
        key=lambda one: (
            one.rank or math.inf,
            one.published,
            not one.eligible,
            one.machines_needed or math.inf,
        )
    )
    tried = [one for one in everyone if one.rank and not one.published]
    close = [one for one in tried if one.cost <= IN_CONTENTION * tried[0].cost]
    _side_by_side(types.add_interval, close if is_simulated else [one for one in everyone if one.bills])
    spans = {one.name: one.interval or (one.cost, one.cost) for one in tried}
    leaders = [name for name, (low, _) in spans.items() if low <= spans[tried[0].name][1] * (1 + 1e-9)]
    outcomes: dict[Outcome, bool] = {
        "none_eligible": not any(machine.eligible for machine in machines),
        "no_volume": not any(demand.has_work for demand in plan),
        "no_price": not currencies,
        "mixed_currencies": not currency,
        "tie": len(leaders) > 1,
        "recommended": True,
    }
    return Decision(
        recommended=leaders[0] if len(leaders) == 1 else None,
        outcome=next(name for name, holds in outcomes.items() if holds),
        tied=leaders if len(leaders) > 1 else [],
        currency=currency,
        utilisation=utilisation,
        hours_per_month=cost.MONTH_H,
        simulated=is_simulated,
        boot_s=boot_s,
        plan_source=source,
        other_plans=list(other_plans),
        workloads=list(plan),
        machines=everyone,
        break_even=_break_even_points(tried) if tried and not is_simulated else [],
    )


def _side_by_side(work: Callable[[Machine], None], machines: Sequence[Machine]) -> None:
    waiting = iter(machines)
    threads.finish([threads.start(lambda: list(map(work, waiting))) for _ in range(SIMULATIONS)])


def _assess(machines: Sequence[Machine], plan: Plan, rows: Sequence[Row]) -> Machine | None:
    """Give each machine its reasons for not being eligible, and return the one whose work all are held against."""
    for machine in machines:
        for demand in plan:
            machine.reasons += [
                f"{demand.name} {text.rstrip('.')}." for text in _faults(machine, demand, rows)
            ]
    sound = [machine for machine in machines if not machine.reasons]
    # The work that most of these did is the yardstick. Where two groups are as large, no order of naming decides.
    alike = [[one for one in sound if not _unlike(one, other, plan)] for other in sound]
    largest = max(alike, key=len, default=[])
    is_split = any(len(group) == len(largest) and group[0] is not largest[0] for group in alike)
    for machine in machines:
        unlike = (_unlike(machine, other, plan) for other in (sound if is_split else largest[:1]))
        machine.reasons += next(filter(None, unlike), [])
        machine.eligible = not machine.reasons
        machine.is_reference = machine.eligible and any(
            row.verdict == "ungated" for row in machine.rows.values()
        )
    tested = [machine for machine in machines if all(demand.name in machine.rows for demand in plan)]
    return None if is_split else next(iter(largest or tested), None)


def _faults(machine: Machine, demand: Demand, rows: Sequence[Row]) -> Iterator[str]:
    """Yield what is wrong with the machine's run of one workload, and keep that run as the plan sees it."""
    row = machine.rows.pop(demand.name, None)
    if row is None or row.workload != demand.task:
        yield f"was not run as a {demand.task} task" if row else "was not run"
        return
    if any(limits.on_times(one.limits) for one in (demand, *machine.plan) if one.name == demand.name):
        row = row.but_for_limits  # the plan's limits replace its own
    machine.rows[demand.name] = row
    if row.barred:
        yield f"cannot be used: {row.barred}"
    elif row.verdict == "incomplete":
        yield f"is incomplete. {row.reason}"
    elif row.verdict == "fail":
        yield f"failed. {row.reason}"
    elif row.verdict == "ungated" and all(other.source == row.source for other in gated_against(row, rows)):
        yield f"has not passed: its quality was not checked. {row.reason}".strip()
    elif not row.per_hour:
        yield "was not timed"
    # Where there is a queue, the simulation holds the run to its limits.
    for name, bound in demand.limits.items() if row.per_hour and not demand.is_queued else ():
        subject, figure = limits.subject(name), row.measured(name)
        if figure is None:
            yield f"did not measure its {subject}, to hold against its limit of {amount(name, bound)}"
        elif figure > bound:
            yield f"has a {subject} of {amount(name, figure)}, over its limit of {amount(name, bound)}"


def amount(limit: str, value: float) -> str:
    """Return a figure of that limit, with its unit."""
    return f"{100 * value:.3g}%" if limit == limits.ERROR_RATE else f"{float(f'{value:.4g}'):,g} s"


def _work(row: Row) -> dict[str, Any]:
    """Return what must be equal on two machines. The scenario need not be: each suite chooses its own."""
    return {"task": row.workload, "model": row.model, "inputs": row.inputs} | row.work


def _unlike(machine: Machine, other: Machine, plan: Plan) -> list[str]:
    return [
        f"{name} is not the same workload as on {other.name}: {in_words(changes)}."
        for name in (demand.name for demand in plan if demand.name in machine.rows)
        if (changes := unequal(_work(machine.rows[name]), _work(other.rows[name])))
    ]


def _stand_ins(yardstick: Machine, plan: Plan, rows: Sequence[Row]) -> list[Machine]:
    """Return the published systems that have a passing row, within the latency limit, for every workload."""
    systems: dict[tuple[str, ...], dict[str, Row]] = defaultdict(dict)
    usable = [row for row in rows if row.kind == "published" and row.verdict == "pass" and not row.barred]
    for row in sorted(usable, key=lambda row: row.per_hour or 0):  # so that the fastest is kept
        for demand in plan:
            bound_s = min(limits.on_times(demand.limits).values(), default=math.inf)
            holds = (row.listed_latency_s or math.inf) <= bound_s
            if row.per_hour and holds and _work(row) == _work(yardstick.rows[demand.name]):
                name = f"{row.name.partition(' (')[0]} ({row.mlperf_round})"
                systems[name, row.system, row.hardware][demand.name] = row
    complete = {key: own for key, own in systems.items() if len(own) == len(plan)}
    counts = Counter(name for name, *_ in complete)
    return [
        Machine(f"{name}, {system}" if counts[name] > 1 else name, system, own, published=True, eligible=True)
        for (name, system, _), own in reversed(complete.items())
    ]


def scales(machines: Sequence[Machine]) -> list[float]:
    """Return multiples of the plan's volume, until every machine is full and with both sides of each step."""
    fills = [machine.load.scale_to_fill for machine in machines if machine.load]
    top = max(MIN_TOP_SCALE, 1.2 * max(fills))
    steps = [fill * count for fill in fills for count in range(1, MAX_STEPS)]
    bottom = min(0.25, top / GRID)
    edges = [edge for step in steps if bottom < step < top for edge in (step, step * (1 + 1e-7))]
    return sorted({1.0, *edges, *map(float, np.geomspace(bottom, top, GRID))})


def _break_even_points(machines: Sequence[Machine]) -> list[BreakEvenPoint]:
    """Return the volumes at which the cheapest machine, or the cheapest way to pay for it, changes."""

    def best(scale: float) -> tuple[float, Choice]:
        return min((machine.best(scale) for machine in machines), key=lambda pair: round(pair[0], 9))

    points = []
    for (low, below), (high, above) in pairwise((scale, best(scale)[1]) for scale in scales(machines)):
        if below != above:
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                low, high = (middle, high) if best(middle)[1] == below else (low, middle)
            points.append(BreakEvenPoint(scale=low, monthly_cost=best(low)[0], below=below, above=above))
    return points

"""A decision's charts: the traffic, and how the latency and the cost move with the fleet, the limit or the volume."""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC

from genbench.core import limits
from genbench.report import blocks
from genbench.report.blocks import Axis, Block, Chart, Line, Point
from genbench.report.numbers import roughly
from genbench.studies.capacity.fleet import Pool
from genbench.studies.comparison.decision import BreakEvenPoint, Decision, amount, scales
from genbench.studies.comparison.demand import Demand
from genbench.studies.comparison.machines import Choice, Machine
from genbench.studies.cost.cost import HOUR_S, Way
from genbench.tasks import TASKS

PAID: dict[Way, str] = {"on_demand": "rented on demand", "always_on": "rented always on", "owned": "bought"}
MAX_POINTS = 4  # each further machine that is bought can make two more, so only those near the plan are told
MAX_CHARTED = 5  # as many as there are colours
MAX_LINEAR_SCALE = 10  # beyond it, the planned volume would be lost in a corner
MAX_OVER_LIMIT = 30  # times the limit: a queue that is longer still would flatten the rest of the chart


def charts(decision: Decision) -> Iterator[Block]:
    if logged := [one for one in decision.workloads if one.requests]:
        yield _traffic(logged)
    sized = [one for one in decision.machines if one.machines_needed]
    sized = [one for one in sized if one.eligible] or sized
    shown = sorted(sized, key=lambda one: one.published and one.rank != 1)[:MAX_CHARTED]
    if decision.simulated and shown:
        yield from _against_limit(decision, shown)
    elif decision.tried:
        yield blocks.Group(list(_break_even(decision, [one for one in shown if one.rank])), half=True)


def _traffic(plan: Sequence[Demand]) -> Chart:
    is_dated, lines = all(one.requests.start for one in plan), []
    for colour, one in enumerate(plan):
        start = one.requests.start  # shown on the log's own clock
        first_s = start.replace(minute=0, second=0, microsecond=0, tzinfo=UTC).timestamp() if is_dated else 0
        hour = HOUR_S if is_dated else 1
        counts = enumerate(one.requests.by_hour().tolist())
        steps = [(first_s + (at + side) * hour, count) for at, count in counts for side in (0, 1)]
        lines.append(Line(steps, one.name * (len(plan) > 1), colour))
    x = Axis("", "date") if is_dated else Axis("Hours from the start of the log", "zero")
    counts = plan[0].requests.by_hour()
    note = (
        f"The busiest hour has {counts.max():,} requests, {counts.max() / counts.mean():.1f} times the mean."
    )
    return Chart("Traffic by hour", x, Axis("Requests an hour", "zero"), note * (len(plan) == 1), lines)


def _against_limit(decision: Decision, shown: Sequence[Machine]) -> Iterator[Chart]:
    """Yield the fixed fleets' figures and costs, for the limit that the first machine comes nearest to."""
    bounds = {
        (one.name, name): bound
        for one in decision.workloads
        for name, bound in limits.on_times(one.limits).items()
        if one.has_work
    }
    workload, name = max(bounds, key=lambda key: shown[0].predicted[key[0]][key[1]] / bounds[key])
    bound, subject = (
        bounds.pop((workload, name)),
        limits.subject(name) + f" of {workload}" * (len(decision.workloads) > 1),
    )

    def curve(machine: Machine, pool: Pool) -> Iterator[tuple[int, float, bool]]:
        """Yield each fleet's size and figure, and whether it holds the other limits."""
        for one in pool.curve:
            value = one.figures[workload].get(name, math.inf)
            others = (
                one.figures[key].get(other, math.inf) <= most
                for (key, other), most in bounds.items()
                if key in one.figures
            )
            if value < MAX_OVER_LIMIT * bound:
                yield one.base + (machine.machines_needed or 0) - (pool.machines or 0), value, all(others)

    figures, costs, picked, paid = [], [], [], []
    for colour, machine in enumerate(shown):
        fleets = list(curve(machine, next(pool for pool in machine.pools if workload in pool.workloads)))
        needed, value = machine.machines_needed or 0, machine.predicted[workload][name]
        figures.append(Line([(size, figure) for size, figure, _ in fleets], machine.name, colour))
        picked.append(
            Point(
                needed, value, f"{needed:,}", f"{needed:,} \xd7 {machine.name}: {amount(name, value)}", "pass"
            )
        )
        if machine.rank:
            each = next(one.monthly_cost / one.most for one in machine.bills if one.always_on == one.most)
            held = [(figure, size * each) for size, figure, holds in reversed(fleets) if holds]
            edges = [*(figure for figure, _ in held[1:]), max(held[-1][0], bound) * 1.2]
            steps = [
                (at, cost) for (figure, cost), edge in zip(held, edges, strict=True) for at in (figure, edge)
            ]
            costs.append(Line(steps, machine.name, colour))
            paid.append(Point(bound, needed * each, "", f"{needed:,} \xd7 {machine.name}", "pass"))
    limit = [(f"limit {amount(name, bound)}", bound)]
    y = Axis(f"{subject} (s)", "zero-or-log", limit)
    yield Chart(
        "Latency against the number of machines",
        Axis("Machines"),
        y,
        "A point marks the fewest that hold every limit.",
        figures,
        picked,
    )
    if costs:
        x, y = (
            Axis(f"Limit on the {subject} (s)", "auto", limit),
            Axis(f"{decision.currency} a month", "zero"),
        )
        yield Chart("Cost against the limit", x, y, "For a fixed fleet, under its lowest offer.", costs, paid)


def _named(choice: Choice) -> str:
    return f"{choice.name}, {PAID[choice.way]}" + " at a spot price" * choice.is_spot


def _break_even(decision: Decision, shown: Sequence[Machine]) -> Iterator[Block]:
    """Yield the chart of monthly cost against volume, and the break-even points nearest to the plan."""
    only, *others = [demand for demand in decision.workloads if demand.has_work]
    unit, size = f"{TASKS[only.task].volume_unit} a day", only.daily_volume or 1
    if others or only.requests:
        unit, size = "times the planned volume", 1

    def sentence(point: BreakEvenPoint) -> str:
        volume = f"{roughly(point.scale * size)} {unit}"
        return f"Above {volume}, {_named(point.above)}, costs less than {_named(point.below)}."

    multiples, lines = scales(decision.tried), []
    for colour, machine in enumerate(shown):
        for way in PAID:  # always on is never below on demand, unless it is reserved
            if options := [
                one for one in machine.options if one.way == way and (way == "owned" or one.is_quoted)
            ]:
                pairs = [(at * size, machine.best(at, options)[0]) for at in multiples]
                label = _named(machine.best(1, options)[1]) + " (not tried)" * machine.published
                lines.append(Line(pairs, label, colour, "solid" if way == "on_demand" else "dashed"))
    nearest = sorted(decision.break_even, key=lambda point: abs(math.log(point.scale)))[:MAX_POINTS]
    nearest.sort(key=lambda point: point.scale)
    is_linear = multiples[-1] <= MAX_LINEAR_SCALE
    yield Chart(
        "Monthly cost against volume",
        Axis(unit.capitalize(), "zero" if is_linear else "auto", [("your plan", size)]),
        Axis(f"{decision.currency} a month", "zero" if is_linear else "auto"),
        f"The first {len(shown)} machines are drawn."
        * (len(shown) < sum(bool(one.rank) for one in decision.machines)),
        lines,
        [
            Point(point.scale * size, point.monthly_cost, str(number), sentence(point), "soft", hollow=True)
            for number, point in enumerate(nearest, 1)
        ],
    )
    yield blocks.Items(list(map(sentence, nearest)), "soft", numbered=True)
    yield blocks.Sentence("" if nearest else "There is no break-even point near the planned volume.", "soft")

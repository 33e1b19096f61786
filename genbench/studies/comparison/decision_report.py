"""The decision as blocks, in words that a manager can forward."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import date

from genbench.report import blocks
from genbench.report.blocks import Block, Cell, Column, Span
from genbench.report.numbers import figure, roughly
from genbench.studies.comparison.decision import BreakEvenPoint, Choice, Decision, Demand, Machine, scales
from genbench.studies.comparison.report import joined, terms
from genbench.studies.cost.cost import DAY_H, MONTH_H, Option, Way, money
from genbench.tasks import TASKS

TITLES: dict[Way, str] = {"on_demand": "On demand", "always_on": "Always on", "owned": "Owned"}
PAID: dict[Way, str] = {"on_demand": "rented on demand", "always_on": "rented always on", "owned": "bought"}
# For each outcome in which a machine is eligible and none is recommended: the cause, and the remedy.
OBSTACLES = {
    "no_volume": (
        "the plan has no daily volumes",
        "Give each workload a daily_volume in a plan, and pass it with --plan. No new run is needed.",
    ),
    "no_price": (
        "no eligible machine has a price",
        "Name each machine's folder in --prices or --price-per-hour.",
    ),
    "mixed_currencies": (
        "the prices are in different currencies",
        "Currencies are never converted: give every machine a price in the same one.",
    ),
}
VENDORS_RESULT = "a vendor's tuned result"
MAX_POINTS = 4  # each further machine that is bought can make two more, so only those near the plan are told
MAX_REASONS = 3  # in the answer, which must fit one sheet
MAX_CHARTED = 5  # as many as there are colours
MAX_LINEAR_SCALE = 10  # beyond it, the planned volume would be lost in a corner


def report(decision: Decision) -> Iterator[Block]:
    """Yield the answer, the table of machines, the break-even points and the assumptions."""
    yield blocks.on_page(blocks.Sentence(f"Which machine to rent or buy \xb7 {date.today()}", "soft"))
    tone: blocks.Tone = (
        "pass" if decision.recommended else "fail" if decision.outcome == "none_eligible" else "ungated"
    )
    headline, *lines = _answer(decision)
    cautions = [Span(text, "ungated") for text in _cautions(decision)]
    yield blocks.Verdict(headline, tone, lines=[*lines, *_others(decision), *cautions])
    yield blocks.Heading("The machines, and the cost of a month", level=3)
    columns = [Column("#", "number"), Column("Machine", "name"), Column("Verdict")]
    columns += [Column("Busy hours\na day", "number"), Column("By workload", page_only=True)]
    columns += [Column(title, "number") for title in ("Machines", *TITLES.values())]
    yield blocks.Table(columns, [_row(machine) for machine in decision.machines])
    if decision.tried:
        yield blocks.Group(list(_break_even(decision)), half=True)
    assumptions = blocks.Items(list(_assumptions(decision)), "soft")
    yield blocks.Group([blocks.Heading("Assumptions", level=3), assumptions], half=True)


def _rounded(amount: float) -> str:
    """Return an amount without its cents, where they are far below the noise of the timings."""
    return f"{amount:,.0f}" if amount >= 100 else money(amount)


def _listed(names: Sequence[str]) -> str:
    return joined(", ".join(names[:-1]), names[-1], by=" and ")


def _volume(demand: Demand) -> str:
    return f"{demand.daily_volume:,.10g} {TASKS[demand.task].volume_unit}"


def _paid(choice: Choice) -> str:
    return PAID[choice.way] + " at a spot price" * choice.is_spot


def _named(choice: Choice) -> str:
    return f"{choice.name}, {_paid(choice)}"


def _fleet(machine: Machine) -> str:
    return f"{machine.machines_needed:,} \xd7 {machine.name}"


def _a_month(machine: Machine) -> str:
    bound = "at least" if _uncounted(machine, machine.cheapest) else "about"
    return f"{bound} {_rounded(machine.cost)} {machine.currency} a month"


def _bill(machine: Machine) -> str:
    return f"{_paid(machine.choice())}, costs {_a_month(machine)}"


def _uncounted(machine: Machine, way: Way | None) -> str:
    """Say what the cost of paying that way leaves out, if anything."""
    if way != "owned" or way not in machine.offers:
        return ""
    if machine.power == "none":
        return "its power was not measured, so no electricity is counted"
    if machine.offers[way].electricity_per_kwh is None:
        return "its offer has no electricity price, so no electricity is counted"
    return "only part of its power was measured, so some electricity is not counted" * (
        machine.power == "partial"
    )


def _answer(decision: Decision) -> Iterator[str]:
    """Yield the headline, and the sentences that back it."""
    eligible = [one.name for one in decision.machines if one.eligible and not one.published]
    if decision.outcome == "none_eligible":
        yield "No machine is recommended: none is eligible."
        return
    if decision.outcome in OBSTACLES:
        cause, remedy = OBSTACLES[decision.outcome]
        yield f"No machine is recommended: {cause}."
        yield f"{_listed(eligible)} passed every workload. {remedy}"
        return
    volumes = _listed([f"{_volume(one)} ({one.name})" for one in decision.workloads if one.daily_volume])
    if decision.tied:
        each = "; ".join(
            f"{_fleet(one)}, {_bill(one)}" for one in decision.tried if one.name in decision.tied
        )
        yield f"It is a tie between {_listed(decision.tied)}."
        yield f"For {volumes} a day: {each}."
        yield "Their costs are equal or within the noise of the timings, so choose on other grounds."
        return
    best, *others = decision.tried
    how = " at a spot price" if best.choice().is_spot else " on demand" * (best.cheapest != "owned")
    yield f"{'Buy' if best.cheapest == 'owned' else 'Rent'} {_fleet(best)}{how}, for {_a_month(best)}."
    by_the_hour = best.cheapest == "on_demand" and not best.offers["on_demand"].minimum_s
    hours = (
        f"{figure(best.busy_hours_per_day)} machine-hours." + " You pay for those hours alone." * by_the_hour
    )
    yield f"That covers {volumes} a day, which takes {hours}"
    if others:
        extra = others[0].cost - best.cost
        margin = (
            f"{_rounded(extra)} {best.currency} ({extra / best.cost:,.{0 if extra > best.cost / 10 else 1}%})"
        )
        yield f"The next machine, {others[0].name}, {_bill(others[0])}: {margin} more."
    else:
        yield f"It is the only eligible machine{' with a price' * (len(eligible) > 1)} of those that you ran."
    rest = [
        "at least " * bool(_uncounted(best, way))
        + f"{_rounded(amount)} {best.currency} {_paid(best.choice(way))}"
        for way, amount in best.monthly_cost.items()
        if amount and way != best.cheapest
    ]
    if rest:
        yield f"A month of {best.name} would otherwise cost {', or '.join(rest)}."


def _others(decision: Decision) -> Iterator[str]:
    """Yield why machines are not eligible, and which published system is worth a run."""
    rejected = [one for one in decision.machines if not one.eligible]
    for one in rejected[:MAX_REASONS]:
        brief = " ".join(re.split(r"(?<=\.) ", one.reasons[0])[:2])  # the fault, and its first detail
        yield f"{one.name} is not eligible: {brief}" + " The table gives its other reasons." * (
            len(one.reasons) > 1
        )
    if rest := rejected[MAX_REASONS:]:
        yield f"Also not eligible: {_listed([one.name for one in rest])}."
    stand_ins = [one for one in decision.machines if one.published and one.cheapest]
    if stand_ins and not (decision.tried and decision.tried[0].rank == 1):
        best = min(stand_ins, key=lambda one: (one.currency != stand_ins[0].currency, one.cost))
        yield (
            f"Worth a run: {_fleet(best)}, {_bill(best)}. You have not tried it. "
            f"Its speed is {VENDORS_RESULT} in MLPerf, which your own stack may not reach."
        )


def _cautions(decision: Decision) -> Iterator[str]:
    """Yield what a reader must know before acting on the answer."""
    leaders = [one for one in decision.tried if one.name in (decision.recommended, *decision.tied)]
    if any(one.choice().is_spot for one in leaders):
        yield "The seller may take a spot machine back at any time, and lost work is not counted."
        firm = (
            (one, [option for option in one.options if not option.offer.is_spot]) for one in decision.tried
        )
        if costs := [one.best(among=options) for one, options in firm if options]:
            amount, choice = min(costs, key=lambda pair: pair[0])
            bill = f"{_rounded(amount)} {decision.currency} a month"
            yield f"Without spot prices, the lowest cost is {bill}, for {_named(choice)}."
    for one in leaders:
        if gap := _uncounted(one, one.cheapest):
            yield f"Owning {one.name} will cost more than is shown: {gap}."
    if decision.recommended and (rough := [one.name for one in decision.tried[:2] if not one.interval]):
        yield f"The timings of {_listed(rough)} have no interval, so a small margin may be noise."
    unpriced = [one.name for one in decision.machines if one.eligible and not (one.published or one.rank)]
    if decision.tried and unpriced:
        yield f"Eligible, but left out for want of a complete price: {_listed(unpriced)}."
    idle = [demand.name for demand in decision.workloads if not demand.daily_volume]
    if idle and len(idle) < len(decision.workloads):
        yield f"The costs leave out {_listed(idle)}, for which the plan has no daily volume."
    if decision.other_plans:
        yield (
            f"The workloads, volumes and latency limits are those of {decision.plan_source}. Another plan was "
            f"used for {_listed(decision.other_plans)}. Choose one with --plan."
        )


def _row(machine: Machine) -> blocks.Row:
    def amount(way: Way) -> Cell:
        if (value := machine.monthly_cost[way]) is None:
            return Cell()
        ends = list(dict.fromkeys(map(_rounded, machine.interval or ()))) if way == machine.cheapest else []
        marks = ["spot price" * machine.offers[way].is_spot, "or more" * bool(_uncounted(machine, way))]
        is_best = machine.rank and way == machine.cheapest
        text = Span(f"{_rounded(value)} {machine.currency}", style="bold" if is_best else "")
        return Cell(text, [" to ".join(ends) * (len(ends) > 1), *marks])

    standing = Span("reference" if machine.is_reference else "passed", "pass", "badge")
    if machine.published or not machine.eligible:
        standing = (
            Span("not tried", "ungated", "badge")
            if machine.published
            else Span("not eligible", "fail", "badge")
        )
    parts = [f"{name} {figure(hours)}" for name, hours in machine.busy_hours_by_workload.items()]
    hours = [Cell(figure(machine.busy_hours_per_day) if parts else ""), Cell(under=parts * (len(parts) > 1))]
    name, count = Cell(machine.name, [machine.hardware or ""]), str(machine.machines_needed or "")
    remarks = [*machine.reasons, f"Its speed is {VENDORS_RESULT}, published by MLPerf." * machine.published]
    if gap := _uncounted(machine, "owned"):
        remarks.append(f"Owning it costs more than is shown: {gap}.")
    if machine.missing:
        remarks.append(f"An incomplete offer is not used: {'; '.join(machine.missing)}.")
    cells: list[blocks.Text | Cell] = [
        str(machine.rank or "-"),
        name,
        standing,
        *hours,
        count,
        *map(amount, TITLES),
    ]
    return blocks.Row(cells, list(filter(None, remarks)))


def _break_even(decision: Decision) -> Iterator[Block]:
    """Yield the chart of monthly cost against volume, and the break-even points nearest to the plan."""
    only, *others = [demand for demand in decision.workloads if demand.daily_volume]
    unit, size = f"{TASKS[only.task].volume_unit} a day", only.daily_volume or 1
    if others:
        unit, size = "times the planned volume", 1

    def sentence(point: BreakEvenPoint) -> str:
        volume = f"{roughly(point.scale * size)} {unit}"
        return f"Above {volume}, {_named(point.above)}, is cheaper than {_named(point.below)}."

    ranked = [one for one in decision.machines if one.rank]
    shown = sorted(ranked, key=lambda one: one.published and one.rank != 1)[:MAX_CHARTED]
    multiples, lines = scales(decision.tried), []
    for colour, machine in enumerate(shown):
        for way in (way for way in machine.offers if way != "always_on"):  # which is never below on demand
            options = [option for option in machine.options if option.way == way]
            pairs = [(at * size, machine.best(at, options)[0]) for at in multiples]
            label = _named(machine.choice(way)) + f" ({VENDORS_RESULT})" * machine.published
            lines.append(blocks.Line(pairs, label, colour, "dashed" if way == "owned" else "solid"))
    nearest = sorted(decision.break_even, key=lambda point: abs(math.log(point.scale)))[:MAX_POINTS]
    nearest.sort(key=lambda point: point.scale)
    is_linear = multiples[-1] <= MAX_LINEAR_SCALE
    yield blocks.Chart(
        "Monthly cost against volume",
        blocks.Axis(unit.capitalize(), "zero" if is_linear else "auto", [("your plan", size)]),
        blocks.Axis(f"{decision.currency} a month", "zero" if is_linear else "auto"),
        f"The cheapest {len(shown)} machines are drawn." * (len(shown) < len(ranked)),
        lines,
        [
            blocks.Point(
                point.scale * size, point.monthly_cost, str(number), sentence(point), "soft", hollow=True
            )
            for number, point in enumerate(nearest, 1)
        ],
    )
    yield blocks.Items(list(map(sentence, nearest)), "soft", numbered=True)
    yield blocks.Sentence("" if nearest else "There is no break-even point near the planned volume.", "soft")


def _assumptions(decision: Decision) -> Iterator[str]:
    needs = [
        joined(
            demand.name,
            f"{_volume(demand)} a day" if demand.daily_volume else "no volume",
            demand.latency_bound_s and f"p99 latency within {demand.latency_bound_s:g} s",
        )
        for demand in decision.workloads
    ]
    yield f"Volumes and latency limits are from {decision.plan_source}: {'; '.join(needs)}."
    yield (
        "A machine is eligible if it passed every workload within its latency limit, with the same models, inputs "
        "and settings as the others, and still has its outputs. The others' baseline counts as passed."
    )
    yield (
        "Busy hours are each volume over the measured throughput, summed. Machines are those hours over "
        f"{DAY_H}, over a utilisation of {100 * decision.utilisation:g}%, rounded up. The work is spread "
        "evenly over every day, and the workloads take turns. Waiting in a queue is not in the latencies."
    )
    yield (
        f"A month is {MONTH_H} hours. On demand pays for the busy hours, and always on for every hour of "
        "whole machines. Owned is the purchase over its lifetime, plus electricity for the busy hours. Start-up, "
        "idle power, cooling, storage, network, interest, tax and staff are not counted."
    )
    yield (
        "Ranges are 95% intervals of the timings within each run. Costs whose ranges overlap are a tie. Prices are "
        "taken as exact, and currencies are never converted."
    )
    if any(machine.published for machine in decision.machines):
        yield (
            "A published system is never recommended, since you have not run it. Its latency is the one figure "
            "that MLPerf lists, which in SingleStream is lower than a p99."
        )
    for machine in (one for one in decision.machines if one.offers):
        prices = [_price(Option(way, offer)) for way, offer in machine.offers.items() if way != "always_on"]
        if (offer := machine.offers.get("always_on")) and offer != machine.offers.get("on_demand"):
            prices.append(terms(offer))
        yield f"Prices of {machine.name}: {'; '.join(prices)}."


def _price(option: Option) -> str:
    offer, least = option.offer, option.least_hours
    if option.way != "owned":
        return terms(offer) + f" (each machine is billed {least:g} h a day or more)" * bool(least)
    purchase = f"{money(offer.purchase_price or 0)} {offer.currency} over {offer.lifetime_years:g} years"
    rate = offer.electricity_per_kwh
    return joined(
        offer.seller, purchase, rate is not None and f"{rate:g} {offer.currency} per kWh", offer.date
    )

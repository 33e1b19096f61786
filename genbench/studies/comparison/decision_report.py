"""The decision as blocks, in words that a manager can forward."""

import re
from collections.abc import Iterator, Sequence
from datetime import date

from genbench.core import limits
from genbench.report import blocks
from genbench.report.blocks import Block, Cell, Column, Span
from genbench.report.numbers import count, figure, roughly
from genbench.studies.capacity.fleet import DAY_S, Figures
from genbench.studies.comparison import decision_charts
from genbench.studies.comparison.decision import Decision, amount
from genbench.studies.comparison.demand import Demand
from genbench.studies.comparison.machines import Bill, Machine
from genbench.studies.comparison.report import commitment, joined, terms
from genbench.studies.cost.cost import DAY_H, HOUR_S, MONTH_H, Offer, money
from genbench.tasks import TASKS

# For each outcome in which a machine is eligible and none is recommended: the cause, and the remedy.
OBSTACLES = {
    "no_volume": (
        "there is no volume or traffic to size it for",
        "Give --traffic or --daily-volume, or a --plan that has them. No new run is needed.",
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
MAX_REASONS = 3  # in the answer, which must fit one sheet
MAX_OFFERS = 8  # of one machine, in the table


def report(decision: Decision) -> Iterator[Block]:
    """Yield the answer, the tables of offers and machines, the charts and the assumptions."""
    yield blocks.on_page(blocks.Sentence(f"Which machine, and how many \xb7 {date.today()}", "soft"))
    tone: blocks.Tone = (
        "pass" if decision.recommended else "fail" if decision.outcome == "none_eligible" else "ungated"
    )
    headline, *lines = _answer(decision)
    cautions = [Span(text, "ungated") for text in _cautions(decision)]
    yield blocks.Verdict(headline, tone, lines=[*lines, *_others(decision), *cautions])
    yield from _offers(decision)
    yield from _machines(decision)
    yield from decision_charts.charts(decision)
    assumptions = blocks.Items(list(_assumptions(decision)), "soft")
    yield blocks.Group([blocks.Heading("Assumptions", level=3), assumptions], half=True)


def _rounded(amount: float) -> str:
    """Return an amount without its cents, where they are far below the noise of the timings."""
    return f"{amount:,.0f}" if amount >= 100 else money(amount)


def _listed(names: Sequence[str], last: str = " and ") -> str:
    return joined(", ".join(names[:-1]), names[-1], by=last)


def _work(demand: Demand) -> str:
    if log := demand.requests:
        span = (
            f"{log.span_s / DAY_S:.3g} days" if log.span_s > 2 * DAY_S else f"{log.span_s / HOUR_S:.3g} hours"
        )
        return f"the {count(len(log), 'request')} of {log.name}, over {span}"
    peak = f" with a peak of {demand.peak:g}" if demand.peak and demand.is_queued else ""
    return f"{demand.daily_volume:,.10g} {TASKS[demand.task].volume_unit} a day{peak}"


def _covered(decision: Decision) -> str:
    several = len(decision.workloads) > 1
    return _listed([_work(one) + f" ({one.name})" * several for one in decision.workloads if one.has_work])


def _limited(decision: Decision) -> list[tuple[Demand, str, float]]:
    """Return each limit that was simulated, with its workload."""
    simulated = [one for one in decision.workloads if decision.simulated and one.has_work]
    return [(one, name, bound) for one in simulated for name, bound in one.limits.items()]


def _holds(decision: Decision, figures: Figures) -> str:
    several = len(decision.workloads) > 1
    each = [
        f"{limits.subject(name)}{f' of {one.name}' * several} is {amount(name, figures[one.name][name])} "
        f"(limit {amount(name, bound)})"
        for one, name, bound in _limited(decision)
    ]
    return f"the predicted {_listed(each)}"


def _paid(offer: Offer, way: str) -> str:
    """Return such words as "on demand" or "reserved for 1 year"."""
    if way == "owned":
        return "bought"
    how = "on demand" if way == "on_demand" else commitment(offer) if offer.is_reserved else "always on"
    return f"{how} at a spot price".removeprefix("on demand ") if offer.is_spot else how


def _deal(machine: Machine, bill: Bill) -> str:
    """Return what to take, such as "2 x h200 always on from Cloud A, and up to 3 more on demand from Cloud B"."""

    def bought(offer: Offer, way: str) -> str:
        return joined(_paid(offer, way), offer.seller and f"from {offer.seller}", by=" ")

    scales = "up to " * (bool(machine.work) and not bill.always_on)
    deal = f"{scales}{bill.always_on or bill.most:,} \xd7 {machine.name} {bought(bill.offer, bill.base_way)}"
    if extra := bill.on_demand_offer:
        deal += f", and up to {bill.most - bill.always_on:,} more {bought(extra, 'on_demand')}"
    return deal


def _a_month(machine: Machine, bill: Bill) -> str:
    bound = "at least" if _uncounted(machine, bill) else "about"
    return f"{bound} {_rounded(bill.monthly_cost)} {machine.currency} a month"


def _costs(machine: Machine, bill: Bill | None = None) -> str:
    bill = bill or machine.bills[0]
    return f"{_deal(machine, bill)}, for {_a_month(machine, bill)}"


def _uncounted(machine: Machine, bill: Bill) -> str:
    """Say what the bill leaves out, if anything."""
    if bill.base_way != "owned" or (machine.power == "wall" and bill.offer.electricity_per_kwh is not None):
        return ""
    if machine.power == "none":
        return "its power was not measured, so no electricity is counted"
    if bill.offer.electricity_per_kwh is None:
        return "its offer has no electricity price, so no electricity is counted"
    return "only part of its power was measured, so some electricity is not counted"


def _need(machines: Sequence[Machine]) -> str:
    """Return the sentence that says how many of each are needed: a range, where the plan has no peak."""
    sellers = [
        f" from {one.bills[0].offer.seller}" if one.rank and one.bills[0].offer.seller else ""
        for one in machines
    ]
    fleets = [
        f"{one.machines_needed:,} \xd7 {one.name}{seller}"
        for one, seller in zip(machines, sellers, strict=True)
    ]
    peaks = [f"{one.at_peak.machines_needed or 0:,}" for one in machines if one.at_peak]
    span = f" if the work is even, and {_listed(peaks, ' or ')} with a peak of three" if peaks else ""
    return f"You need {_listed(fleets, ' or ')}{span}."


def _answer(decision: Decision) -> Iterator[str]:
    """Yield the headline, and the sentences that back it."""
    eligible = [one for one in decision.machines if one.eligible and not one.published]
    if decision.outcome == "none_eligible":
        yield "No machine is recommended: none is eligible."
    elif decision.outcome in OBSTACLES:
        cause, remedy = OBSTACLES[decision.outcome]
        if eligible[0].machines_needed:
            yield _need(eligible[:MAX_REASONS])
            holds = (
                f" With {eligible[0].name}, {_holds(decision, eligible[0].predicted)}."
                if decision.simulated
                else ""
            )
            yield f"That covers {_covered(decision)}.{holds}"
        yield f"No machine is recommended: {cause}."
        yield remedy
    elif tied := [one for one in decision.tried if one.name in decision.tied]:
        yield from [_need(tied)] * bool(tied[0].at_peak)
        yield f"It is a tie between {_listed(decision.tied)}."
        yield f"For {_covered(decision)}: {'; or '.join(map(_costs, tied))}."
        yield "Their costs are equal or within the noise of the timings, so choose on other grounds."
    else:
        yield from _recommendation(decision, is_alone=len(eligible) == 1)


def _recommendation(decision: Decision, is_alone: bool) -> Iterator[str]:
    best, *others = decision.tried
    bill, currency = best.bills[0], best.currency
    order = (
        f"Buy {_costs(best).replace(' bought', '', 1)}"
        if bill.base_way == "owned"
        else f"Rent {_costs(best)}"
    )
    if peak := best.at_peak:
        yield _need([best])
        order += f" if the work is even, or {_rounded(peak.monthly_cost or 0)} {currency} with that peak"
    yield f"{order}."
    if decision.simulated:
        yield f"For {_covered(decision)}, {_holds(decision, bill.predicted)}."
    else:
        by_the_hour = " You pay for those hours alone." * (
            bill.way == "on_demand" and not bill.offer.minimum_s
        )
        hours = f"{figure(best.busy_hours_per_day)} machine-hours a day"
        yield f"That covers {_covered(decision)}, which takes {hours}.{by_the_hour}"
    if decision.simulated and len(bill.predicted) > 1:
        yield f"The workloads {'share these machines' if bill.shared else 'are kept on machines of their own'}."
    if decision.simulated and bill.always_on < bill.most:
        fixed = next(one for one in best.bills if one.always_on == one.most)
        yield f"A fixed fleet would be {_costs(best, fixed)}."
    if others:
        extra = others[0].cost - best.cost
        share = f"{extra / best.cost:,.{0 if extra > best.cost / 10 else 1}%}"
        yield f"The next machine is {_costs(others[0])}: {_rounded(extra)} {currency} ({share}) more."
    else:
        yield f"It is the only eligible machine{' with a price' * (not is_alone)} of those that you ran."


def _others(decision: Decision) -> Iterator[str]:
    """Yield why machines are not eligible, and which published system is worth a run."""
    rejected = [one for one in decision.machines if not (one.eligible or one.published)]
    for one in rejected[:MAX_REASONS]:
        brief = " ".join(re.split(r"(?<=\.) ", one.reasons[0])[:2])  # the fault, and its first detail
        more = " The table gives its other reasons." * (len(one.reasons) > 1)
        yield f"{one.name} is not eligible: {brief}{more}"
    if rest := rejected[MAX_REASONS:]:
        yield f"Also not eligible: {_listed([one.name for one in rest])}."
    stand_ins = [one for one in decision.machines if one.published and one.bills]
    if stand_ins and not (decision.tried and decision.tried[0].rank == 1):
        best = min(stand_ins, key=lambda one: (one.currency != stand_ins[0].currency, one.cost))
        yield (
            f"Worth a run: {_costs(best)}. You have not tried it. "
            f"Its speed is {VENDORS_RESULT} in MLPerf, which your own stack may not reach."
        )


def _cautions(decision: Decision) -> Iterator[str]:
    """Yield what a reader must know before acting on the answer."""
    leaders = [one for one in decision.tried if one.name in (decision.recommended, *decision.tied)]
    bills = sorted(
        ((one, bill) for one in decision.tried for bill in one.bills), key=lambda pair: pair[1].monthly_cost
    )
    if any(one.bills[0].is_spot for one in leaders):
        yield "The seller may take a spot machine back at any time, and lost work is not counted."
        for pair in [pair for pair in bills if not pair[1].is_spot][:1]:
            yield f"Without spot prices, the lowest cost is {_costs(*pair)}."
    if any(one.bills[0].offer.is_reserved for one in leaders):
        free = [
            pair
            for pair in bills
            if not (pair[1].offer.is_reserved or pair[1].is_spot or pair[1].base_way == "owned")
        ]
        otherwise = f" Without a commitment, the lowest cost is {_costs(*free[0])}." if free else ""
        yield f"A reserved machine is billed for its whole term, busy or not.{otherwise}"
    for one in leaders or [one for one in decision.machines if one.eligible and one.machines_needed][:1]:
        if one.bills and (gap := _uncounted(one, one.bills[0])):
            yield f"Owning {one.name} will cost more than is shown: {gap}."
        if one.machines_interval and (more := one.machines_interval[1]) != one.machines_needed:
            worst = f"need {more}" if more else "miss a limit with any number of machines"
            yield f"Within the noise of its timings, {one.name} may {worst}. A longer run would tell."
        yield from (f"{one.name}: {note}" for note in one.notes)
    if decision.recommended and not decision.tried[0].interval:
        yield f"The timings of {decision.recommended} have no interval, so a small margin may be noise."
    unpriced = [one.name for one in decision.machines if one.eligible and not (one.published or one.rank)]
    if decision.tried and unpriced:
        yield f"Eligible, but left out for want of a complete price: {_listed(unpriced)}."
    plan = decision.workloads
    if (idle := [one.name for one in plan if not one.has_work]) and len(idle) < len(plan):
        yield f"The costs leave out {_listed(idle)}, for which the plan has no daily volume or traffic."
    if not decision.simulated and any(one.traffic or one.peak for one in plan):
        yield "With no limit, bursts are not counted. To size for them, add one such as --limit latency.p95=90s."
    if any(one.requests and one.requests.span_s < 0.9 * DAY_S for one in plan):
        yield "The log covers less than a day, and a month is priced as if such traffic never stopped."
    if decision.other_plans:
        yield (
            f"The workloads, volumes and limits are from {decision.plan_source}. Others were given to "
            f"{_listed(decision.other_plans)}. Choose with --plan or --limit."
        )


def _limit_columns(decision: Decision) -> Iterator[Column]:
    for place, (one, name, bound) in enumerate(_limited(decision)):
        title = joined(
            len(decision.workloads) > 1 and f"{one.name}:",
            limits.subject(name),
            f"(limit {amount(name, bound)})",
            by="\n",
        )
        yield Column(title, "number", optional=place > 0)


def _limit_cells(decision: Decision, figures: Figures) -> Iterator[blocks.Text]:
    for one, name, bound in _limited(decision):
        value = figures.get(one.name, {}).get(name)
        yield "" if value is None else Span(amount(name, value), "fail" if value > bound else "")


def _offers(decision: Decision) -> Iterator[Block]:
    """Yield the table of the eligible machines' bills, from the lowest."""
    priced = [one for one in decision.machines if one.eligible and one.bills]
    pairs = [(one, bill) for one in priced for bill in one.bills[: 1 if one.published else MAX_OFFERS]]
    pairs.sort(
        key=lambda pair: (
            pair[0].published,
            pair[0].currency != decision.currency,
            pair[0].currency,
            pair[1].monthly_cost,
        )
    )
    rows = []
    for one, bill in pairs:
        extra, is_first = bill.on_demand_offer, bill is one.bills[0]
        ends = dict.fromkeys(map(_rounded, one.interval or ()))
        total = Span(f"{_rounded(bill.monthly_cost)} {one.currency}", style="bold" if is_first else "")
        marks = [" to ".join(ends) * (is_first and len(ends) > 1), "or more" * bool(_uncounted(one, bill))]
        how = joined(bill.offer.seller, _paid(bill.offer, bill.base_way))
        more = f", and {joined(extra.seller, _paid(extra, 'on_demand'))}" if extra else ""
        scales = decision.simulated and bill.always_on < bill.most
        fleet = f"{bill.always_on:,} to {bill.most:,}" if scales else f"{bill.most:,}"
        hours = f"{roughly(bill.on_demand_hours_per_day)} h a day" * bool(bill.on_demand_hours_per_day)
        cells: list[blocks.Text | Cell] = [
            Cell(one.name, ["not tried" * one.published]),
            how + more,
            _price(bill),
            Cell(fleet, [hours]),
        ]
        rows.append(blocks.Row([*cells, *_limit_cells(decision, bill.predicted), Cell(total, marks)]))
    if rows:
        yield blocks.Heading("The offers, and the cost of a month", level=3)
        columns = [
            Column("Machine", "name"),
            Column("Offer"),
            Column("Price", optional=True),
            Column("Machines", "number"),
        ]
        yield blocks.Table([*columns, *_limit_columns(decision), Column("A month", "number")], rows)
    if rest := sum(len(one.bills) for one in priced) - len(rows):
        yield blocks.Sentence(f"The JSON has {count(rest, 'dearer bill')} more.", "soft")


def _price(bill: Bill) -> Cell:
    offer, rate = bill.offer, bill.offer.electricity_per_kwh
    text = terms(offer, with_seller=False)
    if bill.base_way == "owned":
        purchase = f"{money(offer.purchase_price or 0)} {offer.currency} over {offer.lifetime_years:g} years"
        text = joined(purchase, rate is not None and f"{rate:g} {offer.currency} per kWh", offer.date)
    extra = terms(bill.on_demand_offer, with_seller=False) if bill.on_demand_offer else ""
    return Cell(under=[text, extra * (extra != text)])


def _machines(decision: Decision) -> Iterator[Block]:
    yield blocks.Heading("The machines", level=3)
    columns = [Column("#", "number"), Column("Machine", "name"), Column("Verdict")]
    columns += [Column("Busy hours\na day", "number", optional=True), Column("By workload", page_only=True)]
    columns += [Column("Machines\nneeded", "number"), Column("With a\npeak of 3", "number")]
    rows = []
    for one in decision.machines:
        standing = Span("reference" if one.is_reference else "passed", "pass", "badge")
        if not one.eligible:
            standing = Span("not eligible", "fail", "badge")
        elif one.published:
            standing = Span("not tried", "ungated", "badge")
        parts = [f"{name} {figure(hours)}" for name, hours in one.busy_hours_by_workload.items()]
        counts = (one.machines_needed, one.at_peak and one.at_peak.machines_needed)
        cells: list[blocks.Text | Cell] = [
            str(one.rank or "-"),
            Cell(one.name, [one.hardware or ""]),
            standing,
        ]
        cells += [figure(one.busy_hours_per_day) if parts else "", Cell(under=parts * (len(parts) > 1))]
        cells += [*(f"{each:,}" if each else "" for each in counts), *_limit_cells(decision, one.predicted)]
        rows.append(blocks.Row(cells, list(dict.fromkeys(_remarks(one)))))
    yield blocks.Table([*columns, *_limit_columns(decision)], rows)


def _remarks(machine: Machine) -> Iterator[str]:
    yield from (*machine.reasons, *machine.notes)
    if machine.published:
        yield f"Its speed is {VENDORS_RESULT}, published by MLPerf."
    if any(option.way == "on_demand" for option in machine.options) and not machine.monthly_cost["on_demand"]:
        yield from (pool.unscaled for pool in machine.pools if pool.unscaled)
    for gap in filter(None, (_uncounted(machine, bill) for bill in machine.bills)):
        yield f"Owning it costs more than is shown: {gap}."
    if machine.missing:
        yield f"An incomplete offer is not used: {'; '.join(machine.missing)}."


def _assumptions(decision: Decision) -> Iterator[str]:
    needs = [
        joined(
            one.name,
            _work(one) if one.has_work else "no volume",
            *(limits.written(*pair) for pair in one.limits.items()),
        )
        for one in decision.workloads
    ]
    yield f"Volumes and limits are from {decision.plan_source}: {'; '.join(needs)}."
    yield (
        "A machine is eligible if it passed every workload, with the same models, inputs and settings as the "
        "others, can hold the limits, and still has its outputs. The others' baseline counts as passed."
    )
    if decision.simulated:
        yield (
            "Machines needed are the smallest fixed fleet that holds every limit, in a simulation of one first-come "
            "queue with the runs' own times. Without a log, requests arrive at random. No spare machine is counted."
        )
        idle = {one.bills[0].idle_s for one in decision.tried[:1]} - {None}
        stops = "".join(
            f" In the answer, it stops after {(seconds or 0) / 60:g} idle min." for seconds in idle
        )
        yield (
            f"A machine on demand takes {decision.boot_s:g} s to boot (--boot-time), then the run's cold start, and "
            f"is billed while it starts and idles. The seller is taken to have one free.{stops}"
        )
    else:
        yield (
            "Busy hours are each volume over the measured throughput, summed. Machines are those hours over "
            f"{DAY_H}, over a utilisation of {100 * decision.utilisation:g}%, rounded up. The work is spread "
            "evenly over every day, and on demand pays for the busy hours alone."
        )
    yield (
        f"A month is {MONTH_H} hours, and a machine that is always on or reserved pays for all of them. An upfront "
        "price is spread over its term, and a purchase over its lifetime, plus electricity for the busy hours. "
        "Idle power, cooling, storage, network, interest, tax and staff are not counted."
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

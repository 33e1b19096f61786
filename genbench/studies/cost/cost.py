"""The cost model: what machines cost under an offer, and how many an even load needs. prices.py reads the offers."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field

from genbench.core.errors import InputError
from genbench.core.records import Record

HOUR_S = 3600
DAY_H, MONTH_H = 24, 730
YEAR_H = 12 * MONTH_H
DEFAULT_UTILISATION = 0.8  # the most of each day that a machine may be busy

BilledUnit = Literal["system-hour", "accelerator-hour"]
Way = Literal["on_demand", "always_on", "owned", "mixed"]  # a mix adds machines on demand to a fixed fleet
SINGLE_WAYS: tuple[Way, ...] = ("on_demand", "always_on", "owned")


@dataclass(frozen=True)
class Offer:
    """What a seller asks for one system. What the seller did not state is None."""

    system: str = ""  # the run or published result that it is for
    seller: str = ""
    price_per_hour: float | None = None
    unit: BilledUnit | None = None
    count: int | None = None  # the accelerators that are paid for
    currency: str | None = None
    date: str | None = None
    minimum_s: float = 0  # a shorter job is billed as this long
    purchase_price: float | None = None
    lifetime_years: float | None = None
    electricity_per_kwh: float | None = None
    is_spot: bool = False  # the seller may take the machine back
    is_reserved: bool = False  # every hour of the term is billed, busy or not
    term_months: float | None = None
    upfront_price: float | None = None  # of the whole system, for the whole term

    @property
    def ways(self) -> list[Way]:
        """The ways to pay that it speaks of. One with no price at all counts as an incomplete rental."""
        rents: list[Way] = ["always_on"] if self.is_reserved else ["on_demand", "always_on"]
        if not self.purchase_price:
            return rents
        return [*rents, "owned"] if self.price_per_hour or self.upfront_price else ["owned"]


@dataclass(frozen=True)
class Load:
    """A day's work for one type of machine."""

    hours: dict[str, float]  # busy, by workload
    utilisation: float
    kwh: float = 0  # as far as the power was measured

    @property
    def busy_hours(self) -> float:
        return sum(self.hours.values())

    @property
    def scale_to_fill(self) -> float:
        """The multiple of this load that one machine can take."""
        return DAY_H * self.utilisation / self.busy_hours

    def machines_needed(self, scale: float = 1) -> int:
        """Return the size of the fleet for that multiple of this load, if the work is spread evenly over the day."""
        return max(1, math.ceil(round(scale / self.scale_to_fill, 9)))


@dataclass(frozen=True)
class Option:
    """One way to pay for one type of machine. It has no price if the offer is incomplete."""

    way: Way
    offer: Offer
    accelerators: int | None = None  # those that the work uses, if that is known

    @property
    def is_quoted(self) -> bool:
        """Whether it is the way in which the offer quotes its rent."""
        return self.way == ("always_on" if self.offer.is_reserved else "on_demand")

    @property
    def missing(self) -> list[str]:
        """What the offer lacks for this way, or how it does not fit the machine."""
        offer, used = self.offer, self.accelerators
        needed: dict[str, object] = {"currency": offer.currency, "lifetime": offer.lifetime_years}
        kind, is_per_accelerator = "purchase", False
        if self.way != "owned":
            kind, is_per_accelerator = "offer", offer.unit == "accelerator-hour"
            needed = {"hourly price": offer.price_per_hour or offer.upfront_price, "billed unit": offer.unit}
            needed |= {"currency": offer.currency, "date": offer.date}
        missing = [f"the {kind} has no {name}" for name, value in needed.items() if not value]
        if is_per_accelerator and not offer.count:
            missing.append("the offer is per accelerator-hour but has no count")
        elif is_per_accelerator and used == 0:
            missing.append("the offer is per accelerator-hour, and the run used no accelerator")
        elif offer.count is not None and offer.count < (used or 0):
            missing.append(f"the {kind} pays for {offer.count} of the {used} accelerators used")
        return missing

    @property
    def per_hour(self) -> float:
        """The price of an hour of the whole machine. A purchase or an upfront price is spread over all its hours."""
        offer = self.offer
        if self.way == "owned":
            return (offer.purchase_price or 0) / (offer.lifetime_years or math.inf) / YEAR_H
        billed = (offer.count or 0) if offer.unit == "accelerator-hour" else 1
        upfront = (offer.upfront_price or 0) / (offer.term_months or math.inf) / MONTH_H
        return (offer.price_per_hour or 0) * billed + upfront

    def for_day(self, machines: int, hours: float = 0, starts: float = 0) -> float:
        """Return a day's price of that many machines. On demand, they run for `hours` in all, after `starts`."""
        billed = max(hours, starts * self.offer.minimum_s / HOUR_S) if self.way == "on_demand" else math.inf
        return min(billed, machines * DAY_H) * self.per_hour

    def electricity(self, kwh: float) -> float:
        """Return what is paid for that energy. A rent includes it."""
        return kwh * (self.offer.electricity_per_kwh or 0) if self.way == "owned" else 0

    def per_day(self, load: Load, scale: float = 1) -> float:
        """Return the cost of a day of even work at that multiple of the load."""
        machines = load.machines_needed(scale)
        return self.for_day(machines, load.busy_hours * scale, machines) + self.electricity(load.kwh * scale)

    def per_month(self, load: Load, scale: float = 1) -> float:
        return self.per_day(load, scale) * MONTH_H / DAY_H


def options(offers: Sequence[Offer], accelerators: int | None) -> list[Option]:
    """Return every way to pay that these offers speak of, complete or not."""
    return [Option(way, offer, accelerators) for offer in offers for way in offer.ways]


def cheapest(choices: Sequence[Option], load: Load, scale: float = 1) -> Option:
    """Return the cheapest choice. Of equal costs it is the first, and a firm price before a spot price."""
    return min(choices, key=lambda option: (option.per_day(load, scale), option.offer.is_spot))


class Bill(NamedTuple):
    amount: float
    currency: str | None


def of_seconds(offer: Offer, seconds: float) -> Bill:
    """Return the rent for one job of that length, under a complete offer."""
    return Bill(Option("on_demand", offer).per_hour * max(seconds, offer.minimum_s) / HOUR_S, offer.currency)


def whole_system(price_per_hour: float, currency: str = "USD") -> Offer:
    """Return the offer that --price-per-hour states: the whole system, today."""
    if not (math.isfinite(price_per_hour) and price_per_hour > 0):
        raise InputError(f"--price-per-hour is {price_per_hour:g}. Give the whole system's price, above 0.")
    if not currency.strip():
        raise InputError("--currency is empty. Give a code such as USD or EUR.")
    today = datetime.date.today().isoformat()
    return Offer(
        price_per_hour=price_per_hour, unit="system-hour", currency=currency.strip().upper(), date=today
    )


class BreakEven(Record):
    utilisation: float | None = None  # the share of the time above which buying is cheaper
    never: bool = False  # a machine may not be that busy
    is_lower_bound: bool = False  # not all of the electricity is counted
    against_spot: bool = False  # the cheapest rent is a spot price
    missing: list[str] = Field(default_factory=list)


def break_even(
    choices: Sequence[Option], watts: float, at_wall: bool, utilisation: float
) -> BreakEven | None:
    """Return how busy the best purchase must be to cost less than renting on demand, if there is a purchase."""
    points = []
    for purchase in (option for option in choices if option.way == "owned"):
        offer = purchase.offer
        rents = [one for one in choices if one.way == "on_demand" and not one.missing]
        rents = [one for one in rents if one.offer.currency == offer.currency]
        if purchase.missing or not rents:
            missing = purchase.missing or ["there is no complete rental offer in the same currency"]
            points.append(BreakEven(missing=missing))
            continue
        rent = min(rents, key=lambda one: (one.per_hour, one.offer.is_spot))
        saved_per_hour = rent.per_hour - watts / 1000 * (offer.electricity_per_kwh or 0)
        share = purchase.per_hour / saved_per_hour if saved_per_hour > 0 else None
        reserved = [one for one in choices if one.offer.is_reserved and one.is_quoted and not one.missing]
        is_undercut = any(
            one.offer.currency == offer.currency and one.per_hour <= purchase.per_hour for one in reserved
        )
        points.append(
            BreakEven(
                utilisation=share,
                never=share is None or share > utilisation or is_undercut,
                is_lower_bound=not (watts and at_wall) or offer.electricity_per_kwh is None,
                against_spot=rent.offer.is_spot,
            )
        )
    return min(points, key=lambda one: (bool(one.missing), one.never, one.utilisation or 0), default=None)


def money(amount: float) -> str:
    """Return cents, or three significant digits where cents would hide the amount."""
    decimals = (
        0 if amount >= 10_000 else 2 if amount >= 1 or amount <= 0 else 2 - math.floor(math.log10(amount))
    )
    return f"{amount:,.{decimals}f}"

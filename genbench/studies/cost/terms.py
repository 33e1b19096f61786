"""An offer's term, in the words that sellers use: on-demand, spot, "1yr reserved, all upfront" and the like."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from genbench.studies.cost.cost import MONTH_H, Offer

COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "twelve": 12}
MONTHS_IN = {"y": 12, "m": 1, "w": 7 * 12 / 365, "d": 12 / 365}
LENGTH = rf"(\d+(?:\.\d+)?|{'|'.join(COUNTS)}) ?(y(?:ea)?rs?|y|months?|mos?|mths?|weeks?|wks?|days?)"
PERIODS = {"monthly": 1, "month to month": 1, "quarterly": 3, "annual": 12, "annually": 12, "yearly": 12}
# What each phrase says. They are taken out in this order, so that "no commitment" is not a commitment.
PHRASES = {
    "billing": r"(billed|paid|invoiced|charged) (hourly|monthly|by the \w+|per \w+)",
    "on-demand": r"on ?demand|pay as you go|payg|(no|without) (commit(ment)?|contract|term)|uncommitted",
    "spot": r"spot|pre ?emptible|interruptible|low priority",
    "no upfront": r"no ?(up ?front|prepayment)",
    "partial upfront": r"partial(ly)? ?(up ?front|prepaid)",
    "all upfront": r"((all|full|fully) ?)?(up ?front|pre ?paid|prepay(ment)?)",
    "reserved": r"reserv(ed?|ation)|commit(ted|ment)?|savings? ?plans?|cud|ri|contract|subscription|lease"
    r"|capacity blocks?",
}
FILLER = (
    r"hourly|per (hour|minute|second)|standard|convertible|compute|ec2|instances?|vms?|use|usage|discounts?|term"
    r"|plan|capacity|pricing|price|rate|paid|payment|billing|minimum|min|for|with|of|an?|and"
)
SAME_PRICE = 0.03  # sellers count from 720 to 744 hours in a month


class Rent(NamedTuple):
    """A column of rents, with what its name says of them: `price`, `spot_price`, `1yr_price_per_month`."""

    column: str
    term: str
    period: str | None


@dataclass(frozen=True)
class Term:
    says: frozenset[str] = frozenset()  # keys of PHRASES
    lengths: frozenset[float] = frozenset()  # in months
    period: float | None = None  # "monthly" is the length only if no other is given
    rest: str = ""  # the words that were not understood

    @property
    def months(self) -> float | None:
        return max(self.lengths, default=self.period)

    @property
    def is_reserved(self) -> bool:
        return bool(self.months or self.says - {"on-demand", "spot", "no upfront"})

    @property
    def is_stated(self) -> bool:
        return bool(self.says or self.months)

    @property
    def is_contradictory(self) -> bool:
        kinds = len(self.says & {"on-demand", "spot"}) + self.is_reserved
        return max(kinds, len(self.lengths), sum("upfront" in one for one in self.says)) > 1


def parse(written: str) -> Term:
    """Return what the words say."""
    text = re.sub(r"(?:[^\w.]|_|\.(?!\d))+", " ", written.casefold())
    says = set()
    for meaning, pattern in PHRASES.items():
        text, found = re.subn(rf"\b({pattern})\b", " ", text)
        says |= {meaning} if found else set()
    lengths = {
        float(COUNTS.get(count, count)) * MONTHS_IN[unit[0]]
        for count, unit in re.findall(rf"\bp?{LENGTH}\b", text)  # Azure writes P1Y
    }
    periods = [months for word, months in PERIODS.items() if re.search(rf"\b{word}\b", text)]
    rest = re.sub(rf"\b(p?{LENGTH}|{'|'.join(PERIODS)}|{FILLER})\b", " ", text)
    return Term(
        frozenset(says - {"billing"}), frozenset(lengths - {0}), max(periods, default=None), rest.strip()
    )


def rentals(offer: Offer, hourly: Mapping[Rent, float], words: str, upfront: float | None) -> Iterator[Offer]:
    """Yield an offer for each of a row's rents, given its term's `words`. A ValueError says what is ambiguous."""
    # Beside a `reserved_price`, a row's commitment is that price's, and the plain price is on demand.
    owners = [rent for rent in hourly if parse(rent.term).is_reserved and parse(words).is_reserved]
    owners = owners or [rent for rent in hourly if not rent.term]
    priced = [
        (price, parse(f"{rent.term} {words * (rent in owners)} {'monthly' * (rent.period == 'month')}"), rent)
        for rent, price in hourly.items()
    ]
    if upfront and not owners:
        priced.append((0, parse(f"{words} reserved"), Rent("upfront_price", "", None)))
        offer = replace(offer, unit=offer.unit or "system-hour")
    reserved = [price for price, term, _ in priced if term.is_reserved]
    if upfront and not reserved:
        raise ValueError("it has an upfront price but no commitment. Give a `term`, such as 1 year.")
    is_one_term = reserved and (upfront or (len(owners) > 1 and parse(words).is_reserved))
    if is_one_term and not math.isclose(min(reserved), max(reserved), rel_tol=SAME_PRICE):
        raise ValueError("it has two prices for one commitment. Give each offer a row of its own.")
    for price, term, rent in priced:
        if term.is_contradictory:
            raise ValueError(f"{words!r} gives `{rent.column}` two terms. Give each offer a row of its own.")
        if term.is_reserved:
            yield _committed(offer, price, term, upfront)
        else:
            is_spot = "spot" in term.says
            seller = f"{offer.seller} (spot)".strip() if is_spot and rent.term else offer.seller
            yield replace(offer, seller=seller, price_per_hour=price, is_spot=is_spot)


def _committed(offer: Offer, price: float, term: Term, upfront: float | None) -> Offer:
    """Return an offer that is billed for every hour of its term."""
    if not upfront and "partial upfront" in term.says:
        raise ValueError("it is partly paid upfront, but has no `upfront_price`. Give that amount.")
    if upfront and "no upfront" in term.says:
        raise ValueError("its term says no upfront, but it has an upfront price. Remove one of them.")
    if upfront and not term.lengths and (term.period or 1) == 1:
        raise ValueError("its upfront price has no length to be spread over. Give a `term`, such as 1 year.")
    if upfront and offer.unit == "accelerator-hour" and offer.count != 1:
        raise ValueError(
            "its upfront price could be for one accelerator or for all. Price it by system-hour."
        )
    if upfront and price and "all upfront" in term.says:  # sellers list the hourly price that it amounts to
        if not math.isclose(price * MONTH_H * (term.months or 0), upfront, rel_tol=SAME_PRICE):
            raise ValueError("it is all upfront, yet has a rent too. If both are due, write partial upfront.")
        price = 0
    return replace(
        offer, is_reserved=True, term_months=term.months, price_per_hour=price or None, upfront_price=upfront
    )

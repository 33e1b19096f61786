"""A prices file: one offer to a row, as CSV, TSV or JSON."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from babel.numbers import get_currency_precision

from genbench.core import cells
from genbench.core.errors import InputError
from genbench.core.tables import Row, choose_column, column_name, read_rows, unused_columns
from genbench.studies.cost import hardware, terms
from genbench.studies.cost.cost import HOUR_S, MONTH_H, BilledUnit, Offer
from genbench.studies.cost.terms import Rent

log = logging.getLogger(__name__)

# Each column's name, then others that mean the same.
COLUMNS = {
    "system": ("run", "name", "machine"),
    "seller": ("provider", "vendor"),
    "unit": ("billed_unit", "billing_unit"),
    "count": ("accelerators", "accelerator_count", "gpus"),
    "currency": (),
    "date": (),
    "minimum_hours": ("minimum_billed_hours", "min_hours"),
    "upfront_price": ("upfront", "up_front", "upfront_fee", "upfront_cost", "upfront_payment", "prepayment"),
    "purchase_price": (),
    "lifetime_years": (),
    "electricity_per_kwh": ("electricity_per_k_wh", "electricity_price"),
}
TEXT_COLUMNS = ("system", "seller", "unit", "currency", "date")
MONEY_COLUMNS = ("upfront_price", "purchase_price", "electricity_per_kwh")
# A column of any other name is read as the term too, if it holds nothing else.
TERM_COLUMN = re.compile(
    r"(?:(?:min|minimum)_)?(?:term|commitment|contract|reservation)(?:_length)?(?:_(months|years))?"
)
PERIODS = {"hour": r"hourly|(/ ?|per |a )?\bh(ou)?r?s?", "month": r"monthly|(/ ?|per |a )?\bmo(nth)?s?"}
UNITS: dict[str, BilledUnit] = {
    **dict.fromkeys(("system", "machine", "node", "instance", "server"), "system-hour"),
    **dict.fromkeys(("accelerator", "gpu"), "accelerator-hour"),
}
# What may be written beside a number, besides a currency.
SUFFIXES = {
    "electricity_per_kwh": r"(/|per )kwh",
    "minimum_hours": r"h(ou)?r?s?",
    "lifetime_years": r"y(ea)?r?s?",
    "count": r"x|gpus?",
}
SIGNS = {"\u20ac": "EUR", "\xa3": "GBP", "\u20b9": "INR", "US$": "USD"}
CATALOGUE_SELLER = ("instance_type", "region", "availability_zone")  # what tells its offers apart
# In capitals or in lower case, the catalogue's column names do not show where their words end.
CATALOGUE_COLUMNS = {
    name.replace("_", ""): name
    for name in (*CATALOGUE_SELLER, "accelerator_name", "accelerator_count", "spot_price")
}
CATALOGUE_NAMES = {"A100": "A100-40GB", "V100": "V100-16GB"}  # it gives only the larger versions a size
HEADER_CURRENCIES = ("usd", "eur", "gbp", "jpy", "cny", "inr", "cad", "aud", "chf")
SHARED_SIGNS = {"$": r"..D|MXN|ARS|CLP|COP|\$", "\xa5": "JPY|CNY|\xa5"}


def read(path: Path) -> list[Offer]:
    """Return the file's offers. A row gives one for each of its prices to rent."""
    rows = read_rows(path, ("system", *COLUMNS["system"], "accelerator_name", "acceleratorname"))
    if not choose_column(rows, *([name] for name in ("system", *COLUMNS["system"]))):
        rows = _from_catalogue(path, rows)
    rows = [_currency_out_of_headers(row) for row in rows]
    columns = {
        name: choose_column(rows, *((one,) for one in (name, *others))) for name, others in COLUMNS.items()
    }
    others = [
        name
        for name in dict.fromkeys(name for row in rows for name in row.cells)
        if name not in columns.values()
    ]
    rents = _rents(others)
    if not columns["system"] or not (rents or columns["upfront_price"] or columns["purchase_price"]):
        raise InputError(
            f"{path} needs a `system` and a `price_per_hour` column. Begin it with the line "
            "system,price_per_hour,unit,count,currency,date"
        )
    rows = [row for row in rows if not _is_sum(row, columns)]
    numeric = [column for name, column in columns.items() if name not in TEXT_COLUMNS]
    numeric += [rent.column for rent in rents]
    others = [name for name in others if name not in numeric]
    of_terms = [name for name in others if _holds_terms(rows, name)]
    for warning in unused_columns(path, rows, [*columns.values(), *numeric, *of_terms, "notes", "note"]):
        log.warning(
            "%s The columns are price_per_hour, price_per_month, spot_price, term, %s.",
            warning,
            ", ".join(COLUMNS),
        )
    mark = cells.decimal_mark(cells.text(row, column) for row in rows for column in numeric)
    offers = []
    for row in rows:
        remarks = others * any(cells.text(row, rent.column) for rent in rents)
        term = _term(row, of_terms, [columns["seller"], columns["system"]], remarks)
        offers += _offers(row, columns, rents, term, mark)
    return offers


def _period(text: str) -> tuple[str | None, str]:
    """Return the period that the text says a price is for, and the rest of the text."""
    for period, pattern in PERIODS.items():
        if (rest := re.sub(rf"(?<!\d )(?<!\d)({pattern})\b", "", text, flags=re.IGNORECASE)) != text:
            return period, rest.strip()
    return None, text


def _rents(names: Sequence[str]) -> list[Rent]:
    """Return the columns of rents, the plainest first. A bare `price` gives way to `price_per_hour`."""
    rents: dict[tuple[terms.Term, bool], Rent] = {}
    for name in sorted(
        (name for name in names if "price" in name.split("_")), key=lambda name: name == "price"
    ):
        period, words = _period(name.replace("_", " "))
        if not (term := terms.parse(words)).rest:
            rents.setdefault((term, period == "month"), Rent(name, words * term.is_stated, period))
    return sorted(rents.values(), key=lambda rent: (bool(rent.term), rent.period == "month"))


def _term_words(row: Row, column: str) -> str:
    """Return a cell's words. Those of the header complete a bare number, or stand for a bare yes."""
    cell, header = cells.text(row, column), TERM_COLUMN.fullmatch(column)
    if header and header[1] and re.fullmatch(r"[\d.,]+", cell):
        return f"{cell.replace(',', '.')} {header[1]}"
    if terms.parse(column).is_stated and cell.casefold() in ("yes", "y", "true", "x"):
        return column
    return "" if cell.casefold() in ("no", "n", "false", "0") else cell


def _holds_terms(rows: Sequence[Row], column: str) -> bool:
    """Whether the column is the term's. A length alone does not show that: it may be a warranty's."""
    found = [terms.parse(words) for words in {_term_words(row, column) for row in rows}]
    is_named = re.search("term|commit|contract|lease|duration|plan|pricing|billing|notes?$", column)
    is_plain = any(one.says or (is_named and one.months) for one in found) and not any(
        one.rest for one in found
    )
    return is_plain or bool(TERM_COLUMN.fullmatch(column))


def _term(row: Row, of_terms: Sequence[str], names: Sequence[str | None], remarks: Sequence[str]) -> str:
    """Return the words in which a row states its term. Failing a column for it, they may stand in any text."""
    for column in of_terms:
        if terms.parse(_term_words(row, column)).rest:
            raise InputError(
                f"{row.where}: `{column}` is {row.text(column)[:60]!r}, which is not a term. Write on-demand, spot, "
                "reserved, or a length with its unit, such as 1 year."
            )
    words = [_term_words(row, column) for column in of_terms]
    for column in () if any(words) else filter(None, (*names, *remarks)):
        term = terms.parse(text := cells.text(row, column))
        if column in remarks and term.says and term.is_reserved and term.rest:
            raise InputError(
                f"{row.where}: `{column}` is {text[:60]!r}, which may mean that idle hours are billed. "
                "Add a `term` column, and write on-demand or reserved there."
            )
        words += [text] * bool(term.says or (term.months and column == names[0]))
    return " ".join(filter(None, words))


def _is_sum(row: Row, columns: dict[str, str | None]) -> bool:
    """Whether the row adds up the others. One with a unit or a date is an offer for a system named "total"."""
    if not cells.is_total(row) or cells.text(row, columns["unit"]) or cells.text(row, columns["date"]):
        return False
    log.warning(
        "%s is skipped as the sum of the other rows. If it is an offer, give its unit or date.", row.where
    )
    return True


def _from_catalogue(path: Path, rows: list[Row]) -> list[Row]:
    """Return SkyPilot's catalogue in the usual columns: a row for each machine with whole accelerators."""
    saved = date.fromtimestamp(path.stat().st_mtime).isoformat()
    machines = []
    for written in rows:
        row = Row(
            written.where, {CATALOGUE_COLUMNS.get(key, key): cell for key, cell in written.cells.items()}
        )
        name, count = row.text("accelerator_name"), row.text("accelerator_count")
        if name and row.text("instance_type") and (whole := re.fullmatch(r"([1-9]\d*)([.,]0+)?", count)):
            implied = {"unit": "system-hour", "currency": "USD", "date": saved}
            own = {
                key: cell
                for key, cell in row.cells.items()
                if key not in (*CATALOGUE_SELLER, "accelerator_name")
            }
            own["system"] = f"{whole[1]} x {CATALOGUE_NAMES.get(name, name)}"
            own["seller"] = ", ".join(filter(None, map(row.text, CATALOGUE_SELLER)))
            machines.append(Row(row.where, implied | own))
    if machines:
        log.info("%s is read as SkyPilot's catalogue. Offers with no date get the file's, %s.", path, saved)
    if machines and (skipped := len(rows) - len(machines)):
        log.warning("%s: skipped %d row(s) that are not a machine with whole accelerators.", path, skipped)
    return machines


def _currency_out_of_headers(row: Row) -> Row:
    """Under "Price (EUR)", 12 is read as 12 EUR."""
    moved = dict(row.cells)
    for name in row.cells:
        stem, _, code = name.rpartition("_")
        is_money = "price" in stem or any(stem in (column, *COLUMNS[column]) for column in MONEY_COLUMNS)
        if is_money and code in HEADER_CURRENCIES and stem not in moved:
            cell = cells.text(row, name)
            moved[stem] = f"{cell} {code}" if cell[-1:].isdigit() and cell[0].isdigit() else cell
            del moved[name]
    return Row(row.where, moved)


def _offers(
    row: Row, columns: Mapping[str, str | None], rents: Sequence[Rent], term: str, mark: str | None
) -> list[Offer]:
    if not (system := row.text(columns["system"])):
        raise InputError(f"{row.where} has no `system`. Give the name of the run that the offer is for.")
    currency = cells.text(row, columns["currency"]).upper().rstrip(".")
    currency = SIGNS.get(currency, currency)

    def number(name: str, column: str | None, is_money: bool, large: bool) -> tuple[float | None, str | None]:
        """Return a cell's number, and the period that is written beside a rent."""
        nonlocal currency
        large = large or _has_no_cents(f"{currency} {cells.text(row, column)}")
        value, beside = cells.number(row, column, mark, large)
        period, sign = (None, beside) if name in COLUMNS else _period(beside)
        sign = re.sub(rf"({SUFFIXES.get(name, '')})$", "", sign, flags=re.IGNORECASE).strip().upper()
        sign = SIGNS.get(sign, sign)
        if sign and is_money and not currency and re.fullmatch("[A-Z]{3}|[$\xa5]", sign):
            currency = sign
        if sign and not (is_money and re.fullmatch(SHARED_SIGNS.get(sign, re.escape(sign)), currency)):
            raise InputError(
                f"{row.where}: `{name}` is {row.text(column)!r}, and {beside!r} does not fit that column"
                f"{f' or the currency {currency}' if currency and is_money else ''}. Write the bare number."
            )
        return value, period

    unit, unit_period = _unit(row, columns["unit"])
    hourly: dict[Rent, float] = {}
    for rent in rents:
        is_large = "month" in (
            rent.period or unit_period,
            _period(cells.text(row, rent.column).lstrip("0123456789., "))[0],
        )
        price, period = number(rent.column, rent.column, True, is_large)
        if price:  # a spreadsheet's 0 is a price not yet filled in
            # One unit serves all of a row's prices, so system-hour does not contradict `price_per_month`.
            periods = {rent.period, period, None if rent.period == "month" else unit_period} - {None}
            if len(periods) > 1:
                raise InputError(
                    f"{row.where}: `{rent.column}` could be for an hour or for a month. Put an hour's price under "
                    "`price_per_hour` and a month's under `price_per_month`."
                )
            is_monthly = "month" in periods
            hourly[rent._replace(period="month" if is_monthly else "hour")] = price / (
                MONTH_H if is_monthly else 1
            )
    values = {
        name: number(name, column, name in MONEY_COLUMNS, name.endswith("price"))[0]
        for name, column in columns.items()
        if name not in TEXT_COLUMNS
    }
    count = values["count"]
    if count is not None and not count.is_integer():
        raise InputError(f"{row.where}: `count` is {count:g}. Give the whole number of accelerators billed.")
    dated = cells.text(row, columns["date"])
    offer = Offer(
        system=hardware.with_count(system, int(count or 0)),
        seller=row.text(columns["seller"]),
        unit=unit,
        count=None if count is None else int(count),
        currency=currency or None,
        date=f"{day:%Y-%m-%d}" if (day := cells.serial_date(dated)) else dated or None,
        minimum_s=(values["minimum_hours"] or 0) * HOUR_S,
        purchase_price=values["purchase_price"] or None,
        lifetime_years=values["lifetime_years"] or None,
        electricity_per_kwh=values["electricity_per_kwh"],
    )
    try:
        first, *rest = list(terms.rentals(offer, hourly, term, values["upfront_price"] or None)) or [offer]
    except ValueError as doubt:
        raise InputError(f"{row.where}: {doubt}") from None
    return [first, *(replace(one, purchase_price=None) for one in rest)]


def _has_no_cents(text: str) -> bool:
    """Whether the text names a currency such as the yen, in which 1.200 is likely to be over a thousand."""
    return "\xa5" in text or any(
        get_currency_precision(code) == 0 for code in re.findall("[A-Z]{3}", text.upper())
    )


def _unit(row: Row, column: str | None) -> tuple[BilledUnit | None, str | None]:
    """Return what a price is for, and for which period if the cell says so."""
    if not (written := cells.text(row, column)):
        return None, None
    period, words = _period(column_name(written).replace("_", " "))
    if unit := UNITS.get(words.removeprefix("per ")):
        return unit, period
    raise InputError(
        f"{row.where}: `unit` is {written!r}. Write system-hour or accelerator-hour, or the same with month."
    )

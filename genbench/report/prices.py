"""A prices file: one offer to a row, as CSV, TSV or JSON."""

import logging
import re
from pathlib import Path

from genbench.errors import InputError
from genbench.inputs import cells
from genbench.inputs.tables import Row, choose_column, column_name, read_rows
from genbench.report.cost import BilledUnit, Offer

log = logging.getLogger(__name__)

# Each column's name, then others that mean the same.
COLUMNS = {
    "system": ("run", "name", "machine"),
    "seller": ("provider", "vendor"),
    "price_per_hour": ("hourly_price", "price_hour", "price"),
    "unit": ("billed_unit", "billing_unit"),
    "count": ("accelerators", "accelerator_count", "gpus"),
    "currency": (),
    "date": (),
    "minimum_hours": ("minimum_billed_hours", "min_hours"),
    "purchase_price": (),
    "lifetime_years": (),
    "electricity_per_kwh": ("electricity_per_k_wh", "electricity_price"),
}
TEXT_COLUMNS = ("system", "seller", "unit", "currency", "date")
MONEY_COLUMNS = ("price_per_hour", "purchase_price", "electricity_per_kwh")
UNITS: dict[str, BilledUnit] = {
    **dict.fromkeys(("system", "machine", "node", "instance", "server"), "system-hour"),
    **dict.fromkeys(("accelerator", "gpu"), "accelerator-hour"),
}
# What may be written beside a number, besides a currency.
SUFFIXES = {
    "price_per_hour": r"(/|per )h(ou)?r?",
    "electricity_per_kwh": r"(/|per )kwh",
    "minimum_hours": r"h(ou)?r?s?",
    "lifetime_years": r"y(ea)?r?s?",
    "count": r"x|gpus?",
}
SIGNS = {"\u20ac": "EUR", "\xa3": "GBP", "\u20b9": "INR", "US$": "USD"}
HEADER_CURRENCIES = ("usd", "eur", "gbp", "jpy", "cny", "inr", "cad", "aud", "chf")
SHARED_SIGNS = {"$": r"..D|MXN|ARS|CLP|COP|\$", "\xa5": "JPY|CNY|\xa5"}


def read(path: Path) -> list[Offer]:
    rows = read_rows(path, ("system", *COLUMNS["system"]))
    rows = [_currency_out_of_headers(row) for row in rows if not cells.is_total(row)]
    columns = {
        name: choose_column(rows, *((one,) for one in (name, *others))) for name, others in COLUMNS.items()
    }
    if not columns["system"] or not (columns["price_per_hour"] or columns["purchase_price"]):
        raise InputError(
            f"{path} needs a `system` and a `price_per_hour` column. Begin it with the line "
            "system,price_per_hour,unit,count,currency,date"
        )
    if unused := sorted({name for row in rows for name in row.cells} - {*columns.values(), "notes", "note"}):
        log.warning("%s: not using %s. The columns are %s.", path, ", ".join(unused), ", ".join(COLUMNS))
    numeric = [column for name, column in columns.items() if name not in TEXT_COLUMNS]
    mark = cells.decimal_mark(cells.text(row, column) for row in rows for column in numeric)
    return [_offer(row, columns, mark) for row in rows]


def _currency_out_of_headers(row: Row) -> Row:
    """Under "Price (EUR)", 12 is read as 12 EUR."""
    moved = dict(row.cells)
    for name in row.cells:
        stem, _, code = name.rpartition("_")
        is_money = any(stem in (column, *COLUMNS[column]) for column in MONEY_COLUMNS)
        if is_money and code in HEADER_CURRENCIES and stem not in moved:
            cell = cells.text(row, name)
            moved[stem] = f"{cell} {code}" if cell[-1:].isdigit() and cell[0].isdigit() else cell
            del moved[name]
    return Row(row.where, moved)


def _offer(row: Row, columns: dict[str, str | None], mark: str | None) -> Offer:
    if not (system := row.text(columns["system"])):
        raise InputError(f"{row.where} has no `system`. Give the name of the run that the offer is for.")
    currency = cells.text(row, columns["currency"]).upper().rstrip(".")
    currency = SIGNS.get(currency, currency)
    values: dict[str, float | None] = {}
    for name in (name for name in COLUMNS if name not in TEXT_COLUMNS):
        values[name], beside = cells.number(row, columns[name], mark, large=name == "purchase_price")
        sign = re.sub(rf"({SUFFIXES.get(name, '')})$", "", beside, flags=re.IGNORECASE).strip().upper()
        sign = SIGNS.get(sign, sign)
        if sign and name in MONEY_COLUMNS and not currency and re.fullmatch("[A-Z]{3}|[$\xa5]", sign):
            currency = sign
        if sign and not (
            name in MONEY_COLUMNS and re.fullmatch(SHARED_SIGNS.get(sign, re.escape(sign)), currency)
        ):
            raise InputError(
                f"{row.where}: `{name}` is {row.text(columns[name])!r}, and {beside!r} does not fit that column"
                f"{f' or the currency {currency}' if currency and name in MONEY_COLUMNS else ''}. "
                "Write the bare number."
            )
    count = values["count"]
    if count is not None and not count.is_integer():
        raise InputError(f"{row.where}: `count` is {count:g}. Give the whole number of accelerators billed.")
    date = cells.text(row, columns["date"])
    return Offer(
        system=system,
        seller=row.text(columns["seller"]),
        price_per_hour=values["price_per_hour"] or None,  # a spreadsheet's 0 is a price not yet filled in
        unit=_unit(row, columns["unit"]),
        count=None if count is None else int(count),
        currency=currency or None,
        date=f"{day:%Y-%m-%d}" if (day := cells.serial_date(date)) else date or None,
        minimum_s=(values["minimum_hours"] or 0) * 3600,
        purchase_price=values["purchase_price"] or None,
        lifetime_years=values["lifetime_years"] or None,
        electricity_per_kwh=values["electricity_per_kwh"],
    )


def _unit(row: Row, column: str | None) -> BilledUnit | None:
    if not (written := cells.text(row, column)):
        return None
    if unit := UNITS.get(re.sub(r"^per_|(_per)?_(hours?|hrs?|h)$", "", column_name(written))):
        return unit
    raise InputError(f"{row.where}: `unit` is {written!r}. Write system-hour or accelerator-hour.")

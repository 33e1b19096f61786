"""Numbers as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime, timedelta

from genbench.errors import InputError
from genbench.inputs.tables import Row

BLANKS = {"", "-", "--", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "null", "none", "\\n"}
FIGURE = re.compile(r"([^\d.,+(#-]*)([+-]?[\d.,][\d.,' ]*(?:e[+-]?\d+)?)([^\d]*)", re.IGNORECASE)
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def text(row: Row, column: str | None) -> str:
    found = unicodedata.normalize("NFKC", row.text(column)).replace("\u2212", "-").replace("\u2019", "'")
    found = re.sub(r'^="(.*)"$|^\'', lambda match: match[1] or "", found)  # a spreadsheet's marks for text
    return "" if found.lower() in BLANKS else found


def is_total(row: Row) -> bool:
    """The sum that a spreadsheet's user adds under the last row."""
    return str(next(iter(row.cells.values()), "")).lower().rstrip(": ") in ("total", "sum", "grand total")


def serial_date(cell: str) -> datetime | None:
    """A date that a spreadsheet saved as its count of days, if it falls in this century."""
    if re.fullmatch(r"[4-6]\d{4}([.,]\d+)?", cell):
        return datetime(1899, 12, 30) + timedelta(seconds=round(float(cell.replace(",", ".")) * 86400, 2))
    return None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the file's unambiguous numbers use, if they agree."""
    marks = set()
    for cell in cells:
        digits = match[2].strip() if (match := FIGURE.fullmatch(cell)) else ""
        if not EITHER_WAY.fullmatch(digits) and (mark := _own_mark(digits)):
            marks.add(mark)
    return marks.pop() if len(marks) == 1 else None


def number(row: Row, column: str | None, mark: str | None, large: bool = False) -> tuple[float | None, str]:
    """The cell's number, which cannot be negative, and the unit or sign written beside it.

    Where the file does not show its mark, 2.490 has decimals, unless the column holds `large` amounts.
    """
    if not (cell := text(row, column)):
        return None, ""
    match = FIGURE.fullmatch(cell)
    digits = match[2].strip() if match else ""
    if isinstance(row.cells[column or ""], int | float):
        mark = "."
    elif not EITHER_WAY.fullmatch(digits):
        mark = _own_mark(digits) or "."
    elif mark is None and (large or "," in digits):
        raise InputError(
            f"{row.where}: `{column}` is {cell}, which could be thousands or decimals. Write it as "
            f"{re.sub('[.,]', '', digits)} or {digits.replace(',', '.')}0."
        )
    whole, _, fraction = digits.partition(mark or ".")
    try:
        if not re.fullmatch(r"[+-]?(\d*([eE].*)?|\d{1,3}([.,' ]\d{2,3})*[.,' ]\d{3})", whole):
            raise ValueError
        value = float(re.sub(r"[.,' ]", "", whole) + (f".{fraction}" if fraction else ""))
    except ValueError:
        value = math.nan
    if not match or not 0 <= value < 1e15:
        raise InputError(f"{row.where}: `{column}` is {cell[:40]!r}. Write a number that is not negative.")
    return value, f"{match[1].strip()} {match[3].strip()}".strip()


def _own_mark(digits: str) -> str | None:
    marks = re.findall("[.,]", digits)
    if len(marks) > 1 and len(set(marks)) == 1:  # only thousands repeat
        return "." if marks[0] == "," else ","
    return marks[-1] if marks else None

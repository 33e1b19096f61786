"""The times in a request log: dates as any program writes them, and numbers in any unit."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from genbench.core import cells
from genbench.core.errors import InputError
from genbench.core.tables import Row
from genbench.core.traffic_columns import Table

Floats = NDArray[np.float64]

HOUR_S, DAY_S = 3600, 86400
MAX_SPAN_S = 3 * 366 * DAY_S
EPOCH, SPREADSHEET_EPOCH = datetime(1970, 1, 1), datetime(1899, 12, 30)
UNITS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "millis": 1e-3, "us": 1e-6, "ns": 1e-9}
# The likeliest first: where a log has several times, the one that counts is when the request came.
NAMES = (
    *("timestamp", "arrival", "arrival_time", "arrived_at", "received_at", "submitted_at", "created_at"),
    *("created", "gmt_create", "datetime", "date_time", "time", "time_stamp", "time_local", "ts", "t"),
    *("start_time", "started_at", "start", "offset", "epoch", "unix_time", "hour", "date", "day"),
)
COLUMNS = tuple(f"{name}_{end}".strip("_") for name in NAMES for end in ("", "utc", *UNITS))
# Public traces whose times are bare numbers, each known by another of its columns: Mooncake and BurstGPT.
TRACE_UNITS = {"hash_ids": 1e-3, "log_type": 1}
WITHIN_HOUR = r"(?P<hour>(?:\d{4}:|\D|^)\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
NUMBER = r"(?!.*\.\d\d?\.)[-+]?[\d.,' ]+(e[-+]?\d+)?( ?s)?"  # but not 3.4.2026
DIGITS_ALONE = r"20[12]\d[01]\d[0-3]\d(\d\d){0,3}"  # such as 2026040314, which is no epoch time before 2033
AS_ISO = "as 2026-04-03 14:30:00"


class Clock(NamedTuple):
    seconds: Floats  # for each row; NaN where it is blank
    zero: datetime | None  # what they count from
    step_s: float = 0  # the period that a time stands for, or 0 if it is exact


def read(table: Table, counted: str) -> Clock:
    """Return each row's time. Where a column has `counted` requests, that is the beginning of a period."""
    column = table.choose(COLUMNS)
    texts = table.cells[column]
    some = [text for cell in texts.drop_null()[:20] if (text := cells.text(Row("", {"": cell.as_py()}), ""))]

    def look_like(pattern: str) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, text, re.I)) for text in some) > len(some)

    if column in ("time", "hour") and look_like(r"\d\d?(:.*)?") and (day := table.choose(["date", "day"])):
        hours = pc.replace_substring_regex(texts, r"^(\d+)$", r"\1:00")
        seconds, zero, _ = _from_dates(
            table, column, pc.binary_join_element_wise(table.cells[day], hours, " ")
        )
    elif look_like(DIGITS_ALONE):
        padded = pc.utf8_rpad(texts, 14, "0")
        spaced = pc.replace_substring_regex(padded, "^(....)(..)(..)(..)(..)(..)$", r"\1-\2-\3 \4:\5:\6")
        seconds, zero, _ = _from_dates(table, column, spaced)
    elif look_like(NUMBER):
        seconds, zero, _ = _from_numbers(table, column)
    else:
        seconds, zero, _ = _from_dates(table, column, texts)
    if not len(given := seconds[~np.isnan(seconds)]):
        raise InputError(f"{table.path}: `{column}` is blank in every row. Give each request's time.")
    if np.ptp(given) > MAX_SPAN_S:
        row = np.nanargmax(np.abs(seconds - np.median(given)))
        raise InputError(
            f"{table.where(row)}: `{column}` is {texts[row].as_py()[:40]!r}, so the log spans over 3 years. "
            "Mend that time, or give a part of the log."
        )
    if zero and not zero.tzinfo and not column.endswith("_utc"):
        _check_repeated_hour(table, seconds, zero)
    step_s = _step(table, given, bool(counted), is_dated=zero is not None)
    if not counted and (column == "hour" or step_s >= HOUR_S) and len(np.unique(given)) == len(given):
        raise InputError(
            f"{table.path} has one row for each hour or day, but no count. Name that column `requests`."
        )
    if counted and step_s <= 1:
        table.warn(
            f"each row counts as `{counted}` requests. If that column means something else, rename it."
        )
    return Clock(seconds, zero, step_s)


def _step(table: Table, given: Floats, counted: bool, is_dated: bool) -> float:
    if (given % 1).any():
        return 0
    common = int(np.gcd.reduce((given - given[0]).astype(np.int64)))
    if counted:  # quiet hours may have no row
        step = DAY_S if common and not common % DAY_S else int(np.gcd(common, HOUR_S))
    elif is_dated and len(given) > 10:  # a spreadsheet saves no seconds unless it shows them
        step = next(step for step in (DAY_S, HOUR_S, 60, 1) if not (given % step).any())
    else:
        step = 1
    if step > 1:
        period = {60: "minute", HOUR_S: "hour", DAY_S: "day"}.get(step, f"{step} s")
        table.warn(f"its requests are spread at random within each {period}, which hides shorter bursts.")
    return step


def _from_numbers(table: Table, column: str) -> Clock:
    values = table.numbers(column)
    middle, highest = np.nanmedian(values), np.nanmax(values)
    stated = UNITS.get(column.rpartition("_")[2])
    rename = f"Name the column `{column}_s` or `{column}_ms`."
    if any(
        re.fullmatch(r"\d([.,]\d{1,5})?E\+\d+", cell or "") for cell in table.cells[column][:5].to_pylist()
    ):
        raise InputError(
            f"{table.path}: `{column}` is rounded, as {table.cells[column][0]}. Give the log as it was "
            "exported, or have the spreadsheet show every digit before it saves."
        )
    for unit in [stated] if stated else UNITS.values():
        if 9e8 < middle * unit < 5e9:  # 1998 to 2128, which only one unit can give
            return Clock(values / round(1 / unit), EPOCH.replace(tzinfo=UTC))
    if known := stated or next((TRACE_UNITS[name] for name in table.names if name in TRACE_UNITS), None):
        return Clock(values / round(1 / known), None)
    if np.nanmin(values) > 4e4 and highest < 6e4:
        table.warn(f"`{column}` is read as a spreadsheet's dates. If it is not: {rename}")
        return Clock(np.round(values * DAY_S, 3), SPREADSHEET_EPOCH)
    if column in ("hour", "day"):
        return Clock(values * (HOUR_S if column == "hour" else DAY_S), None)
    if highest >= 1000 and not (values % 1 > 0).any():
        raise InputError(f"{table.path}: `{column}`, up to {highest:.0f}, could be in s or in ms. {rename}")
    table.warn(f"`{column}` is read as seconds. To state its unit: {rename}")
    return Clock(values, None)


def _from_dates(table: Table, column: str, texts: Any) -> Clock:
    for zone in (None, UTC):
        with suppress(pa.ArrowInvalid):  # ISO 8601, which Arrow reads many times faster
            whole, part = np.divmod(_floats(texts.cast(pa.timestamp("ns", zone)).cast(pa.int64())), 1e9)
            return Clock(whole + np.round(part / 1e9, 6), EPOCH.replace(tzinfo=zone))

    # A log has few distinct hours, so only those go through the general parser.
    parts = pc.extract_regex(texts, WITHIN_HOUR)
    minutes, seconds = (
        np.nan_to_num(
            _floats(pc.utf8_lpad(pc.replace_substring(pc.struct_field(parts, name), ",", "."), 1, "0"))
        )
        for name in ("minute", "second")
    )
    hours = pc.replace_substring_regex(texts, WITHIN_HOUR, r"\1:00", max_replacements=1)
    day_first, month_first, kinds = table.each(column, _hour, float, hours).T
    if len(odd := np.flatnonzero(~np.isnan(kinds) & (kinds != np.nanmin(kinds, initial=9)))):
        raise InputError(
            f"{table.where(odd[0])}: `{column}` is {texts[odd[0]].as_py()[:40]!r}, but other rows have no "
            "date or no time zone. Write them all in one way."
        )
    readings = [hours for hours in (day_first, month_first) if not np.isinf(hours).any()]
    if not readings or not np.array_equal(readings[0], readings[-1], equal_nan=True):
        row = np.argmax(np.nan_to_num(day_first) != np.nan_to_num(month_first))
        raise InputError(
            f"{table.where(row)}: in {texts[row].as_py()[:40]!r} either the day or the month could come first, "
            f"and the other rows do not settle it. Write the dates {AS_ISO}, or give the workbook itself."
        )
    zero = {1: EPOCH, 2: EPOCH.replace(tzinfo=UTC)}.get(np.nanmin(kinds, initial=9))
    return Clock(readings[0] + 60 * minutes + seconds, zero)


def _floats(values: Any) -> Floats:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _hour(text: str) -> tuple[float, float, float]:
    """Return seconds since 1970 with the day read first and with the month first, or inf where that cannot be.

    The third value is 0 for a time with no date, 1 with a date, and 2 with a zone too.
    """
    if not text:
        return np.nan, np.nan, np.nan
    is_dated = not re.fullmatch(r"\d\d?:00( ?[ap]m)?", text, re.I)
    text = re.sub(r"(?<=/\d{4}):", " ", text.strip("[]"))  # as web servers write it
    try:
        moments = cells.date_and_time(f"{'2000-01-01 ' * (not is_dated)}{text}{' 00:00' * (':' not in text)}")
    except ValueError:
        raise ValueError(f"Write the time {AS_ISO}, with any zone as +02:00.") from None
    day_first, month_first = (moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments)
    if order := re.search(
        r"(?<![\d:])(\d\d?)[-/.](\d\d?)[-/.]\d\d", text[:14] if text[:4].isalpha() else text[:8]
    ):
        day_first = np.inf if int(order[2]) > 12 else day_first
        month_first = np.inf if int(order[1]) > 12 or "." in order[0] else month_first
    return (
        (day_first, month_first, 1 + bool(moments[0].tzinfo)) if is_dated else (day_first % DAY_S,) * 2 + (0,)
    )


def _may_repeat(moment: datetime) -> bool:
    """Say whether clocks go back in this hour, somewhere in Europe, North America or Australia."""
    is_that_week = moment.day >= 25 if moment.month == 10 else moment.day <= 7 and moment.month in (4, 11)
    return is_that_week and moment.weekday() == 6 and 1 <= moment.hour <= 3


def _check_repeated_hour(table: Table, seconds: Floats, zero: datetime) -> None:
    """Refuse local times that are in order but for the night on which the clocks go back.

    Rows that were sorted afterwards cannot show it, so there it gets a warning, if it would decide the peak.
    """
    rows = np.flatnonzero(~np.isnan(seconds))
    rows = rows if np.sign(np.diff(seconds[rows])).sum() >= 0 else rows[::-1]
    remedy = (
        "Export the times in UTC or with their offsets. If they are in UTC, name the column `timestamp_utc`."
    )
    backward = np.flatnonzero(np.diff(seconds[rows]) < -300)
    for place in backward if len(backward) <= 3 else ():
        before, after = (zero + timedelta(seconds=seconds[row]) for row in rows[place : place + 2])
        if _may_repeat(before) and f"{before:%F %H}" == f"{after:%F %H}":
            raise InputError(
                f"{table.where(rows[place + 1])}: the time goes back from {before:%F %H:%M} to {after:%H:%M}, as "
                f"when daylight saving ends, so two hours would count as one. {remedy}"
            )
    hours = (seconds[rows] // HOUR_S).astype(np.int64)
    busiest = zero + timedelta(hours=int(hours.min() + np.bincount(hours - hours.min()).argmax()))
    if _may_repeat(busiest):
        table.warn(f"its busiest hour, {busiest:%F %H:%M}, may be two, as daylight saving ends. {remedy}")

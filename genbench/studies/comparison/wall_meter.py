"""A wall meter's log, or that of nvidia-smi or amd-smi, read over a run's timed phase."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from genbench.core import cells, tables
from genbench.core.errors import InputError, printable
from genbench.studies.comparison.rows import Row

log = logging.getLogger(__name__)

# Watts or joules in one of each unit.
POWER_UNITS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "k_w": 1e3}
ENERGY_UNITS = {"wh": 3600.0, "kwh": 3.6e6, "k_wh": 3.6e6}
POWER_COLUMNS = {
    f"{stem}_{unit}".strip("_"): scale
    for unit, scale in (POWER_UNITS | {"": 1.0}).items()
    for stem in ("", "power", "active_power", "real_power", "total_power", "power_usage")
    if stem or unit
}
ENERGY_COLUMNS = {
    f"{stem}_{unit}".strip("_"): scale
    for unit, scale in ENERGY_UNITS.items()
    for stem in ("", "energy", "total_energy")
}
SMI_COLUMNS = {
    f"{stem}{unit}": 1.0
    for stem in (
        *("power_draw", "power_draw_average", "power_draw_instant"),  # nvidia-smi
        *("socket_power", "current_socket_power", "average_socket_power"),  # amd-smi
        *("current_socket_graphics_package_power", "average_graphics_package_power"),  # rocm-smi
    )
    for unit in ("_w", "")
}
GPU_COLUMNS = ("index", "gpu", "gpu_index", "gpu_id", "gpu_uuid")
SMI_GPU_COLUMNS = ("uuid", "pci_bus_id", "serial", "device")  # a wall meter may have these too
MAX_GAP = 5  # times the log's usual interval
MIN_READINGS = 3
MIN_COUNTER_STEPS = 10


class NotCovered(InputError):
    """The log is valid, but does not measure this run."""


@dataclass(frozen=True)
class Log:
    path: Path
    clocks: list[np.ndarray]  # the readings' Unix times; read with the day first, and with the month first
    values: np.ndarray  # watts, or a running count of joules
    is_counter: bool
    is_local: bool  # its times name no zone
    gpus: np.ndarray | None  # the accelerator that each reading is of; None for a wall meter


def read(path: Path) -> Log:
    known = POWER_COLUMNS | ENERGY_COLUMNS | SMI_COLUMNS
    rows = tables.read_rows(path, list(dict.fromkeys(["watts", "kw", "wh", "kwh", *known])))
    column = tables.choose_column(
        rows, list(POWER_COLUMNS), list(ENERGY_COLUMNS), *([name] for name in SMI_COLUMNS)
    )
    present = list(dict.fromkeys(name for row in rows[:100] for name in row.cells))
    times = [
        name for name in present if re.search(r"(^|_)(time|timestamp|datetime|unix|epoch|ts)(_|$)", name)
    ]
    times = [name for name in times if "zone" not in name]
    dates = [name for name in present if re.match(r"date(_|$)", name) and name not in times]
    if not column or not (times or dates):
        raise InputError(
            f"{path} needs a `time` and a `watts` column (or `kw`, `wh`, `kwh`). Name them so. "
            "amd-smi writes the time only if it is run with -w 1."
        )
    when = [*dates[:1], *times[:1]]
    rows = [row for row in rows if cells.text(row, column) and not cells.is_total(row)]  # a meter drops some
    mark = cells.decimal_mark(cells.text(row, column) for row in rows)
    units = ENERGY_UNITS if column in ENERGY_COLUMNS else POWER_UNITS
    values, moments = [], []
    for row in rows:
        value, unit = cells.number(row, column, mark)
        if unit and unit.lower() not in units:
            wanted = "Wh or kWh" if column in ENERGY_COLUMNS else "W or kW"
            raise InputError(
                f"{row.where}: `{column}` is {row.text(column)[:40]!r}. Write a number, in {wanted}."
            )
        values.append((value or 0) * (units[unit.lower()] if unit else known[column]))
        moments.append(_moments(row, when))
    if not rows:
        raise InputError(f"{path} has no readings under `{column}`. Give a log that has some.")
    clocks = [np.array([pair[order].timestamp() for pair in moments]) for order in (0, 1)]
    is_local = any(moment.tzinfo is None for moment, _ in moments)
    gpu_column = _gpu_column(rows, column)
    if column in SMI_COLUMNS and not gpu_column and _comes_in_bursts(clocks[0]):
        raise InputError(
            f"{path} seems to hold several GPUs, and does not say which reading is whose. "
            "Log with nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -l 1."
        )
    gpus = np.array([row.text(gpu_column) for row in rows]) if gpu_column or column in SMI_COLUMNS else None
    for warning in tables.unused_columns(path, rows, [column, *when, gpu_column]):
        log.warning("%s", warning)
    return Log(path, clocks, np.array(values), column in ENERGY_COLUMNS, is_local, gpus)


def _gpu_column(rows: Sequence[tables.Row], power_column: str) -> str | None:
    """Return the column that says which GPU a reading is of. An `index` that never repeats numbers the rows."""
    for name in GPU_COLUMNS + (SMI_GPU_COLUMNS if power_column in SMI_COLUMNS else ()):
        labels = {row.text(name) for row in rows}
        if "" not in labels and len(labels) * MIN_READINGS <= len(rows):
            return name
    return None


def _comes_in_bursts(clock: np.ndarray) -> bool:
    """Return whether a third of the readings follow another at once, as those of several GPUs do."""
    gaps = np.diff(np.sort(clock))
    return len(gaps) > 1 and np.quantile(gaps, 1 / 3) < np.quantile(gaps, 0.97, method="lower") / 4


def apply_to_all(rows: Sequence[Row], meter: Log) -> list[Row]:
    """Apply the log to each row. A run that it does not cover keeps its own figures, if it covers another."""
    metered, faults, hosts = [], [], set()
    for row in rows:
        try:
            metered.append(apply(row, meter))
            hosts.add(row.raw.host)
        except NotCovered as fault:
            metered.append(row)
            faults.append(fault)
    if not hosts:
        raise faults[0]
    if len(hosts) > 1:
        raise InputError(
            f"{meter.path} covers runs of {len(hosts)} machines, and can be of one alone. "
            "Name its run with --wall-meter RUN=FILE."
        )
    for missed in faults:
        log.warning("%s", missed)
    return metered


def apply(row: Row, meter: Log) -> Row:
    """Return the row, with the log's figures in place of any from the counters."""
    if not row.raw.window or not row.samples:
        raise NotCovered(f"{row.name} has no finished timed phase to read {meter.path} over. Leave it out.")
    start, end = row.raw.window
    channels = (
        [np.full(len(meter.values), True)]
        if meter.gpus is None
        else [meter.gpus == gpu for gpu in np.unique(meter.gpus)]
    )
    joules = sum(_joules(meter, channel, start, end, row.name) for channel in channels)
    zone = ", its times taken as this computer's local time" if meter.is_local else ""
    scope = (
        "all that is plugged into the wall meter"
        if meter.gpus is None
        else f"{len(channels)} accelerator(s), not the wall"
    )
    notes = list(row.notes)
    if row.mean_watts:
        notes.append(f"The counters read {row.mean_watts:,.0f} W: {row.energy_scope}.")
    if meter.gpus is not None and row.accelerators not in (None, len(channels)):
        notes.append(
            f"The power log is of {len(channels)} accelerator(s), and the run used {row.accelerators}."
        )
    return row.model_copy(
        update={
            "mean_watts": joules / (end - start),
            "joules_per_sample": joules / row.samples,
            "energy_scope": f"{scope} ({printable(meter.path.name)}{zone})",
            "energy_is_whole_system": meter.gpus is None,
            "notes": notes,
        }
    )


def _joules(meter: Log, channel: np.ndarray, start: float, end: float, name: str) -> float:
    """Return the energy between two times, from the readings that the mask `channel` selects."""
    clock = min(meter.clocks, key=lambda times: (np.abs(times - start).min(), np.ptp(times)))
    times, which = np.unique(clock[channel], return_inverse=True)
    # A clock coarser than the readings.
    values = np.bincount(which, meter.values[channel]) / np.bincount(which)
    usual = float(np.median(np.diff(times))) if len(times) > 1 else 0
    slack = 0 if meter.is_counter else usual
    if times[0] - slack > start or times[-1] + slack < end:
        raise NotCovered(
            f"{meter.path} runs from {_stamp(times[0])} to {_stamp(times[-1])}, but {name} was timed from "
            f"{_stamp(start)} to {_stamp(end)}. Give a log that covers that"
            + (", and write its time zone, as in 14:05:00+01:00." if meter.is_local else ".")
        )
    inside = times[(times > start) & (times < end)]
    if len(inside) < MIN_READINGS:
        raise NotCovered(
            f"{meter.path} has {len(inside)} readings in the {end - start:.3g} s for which {name} was timed, "
            f"and {MIN_READINGS} are needed. Log more often, or time more samples."
        )
    points = np.array([start, *inside, end])
    curve = np.interp(points, times, values)
    if meter.is_counter:
        around = values[np.searchsorted(times, start, "right") - 1 : np.searchsorted(times, end) + 1]
        if (np.diff(around) < 0).any() or np.count_nonzero(np.diff(around)) < MIN_COUNTER_STEPS:
            raise NotCovered(
                f"The energy in {meter.path} falls, or rises in fewer than {MIN_COUNTER_STEPS} steps, while "
                f"{name} was timed. Give a running total with more digits, or a `watts` column."
            )
        return float(curve[-1] - curve[0])
    if (gaps := np.diff(points)).max() > MAX_GAP * usual:
        raise NotCovered(
            f"{meter.path} has no reading for {gaps.max():.0f} s from {_stamp(points[gaps.argmax()])}, while "
            f"{name} was timed. Give a log without that gap."
        )
    if not curve.any():
        raise NotCovered(f"{meter.path} reads 0 W while {name} was timed. Give the log of its own socket.")
    return float(np.trapezoid(curve, points))


def _stamp(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _moments(row: tables.Row, columns: list[str]) -> list[datetime]:
    """Return the row's time with the day read first, and with the month read first."""
    written = cells.text(row, columns[-1])
    if re.fullmatch(r"\d{10}([.,]\d+)?|\d{13}", written):
        unix = float(written.replace(",", "."))
        return [datetime.fromtimestamp(unix / 1000 if unix > 1e12 else unix, UTC)] * 2
    if re.match(r"\d\d?:", written):  # the date has a column of its own
        written = " ".join(cells.text(row, column) for column in columns)
    try:
        moments = cells.date_and_time(written)
    except ValueError:
        raise InputError(
            f"{row.where}: {written[:40]!r} is not a date with a time. Write 2026-03-01T14:05:00Z, or Unix seconds."
        ) from None
    zone = UTC if any("utc" in column for column in columns) else None
    return [moment.replace(tzinfo=moment.tzinfo or zone) for moment in moments]

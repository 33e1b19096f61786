"""A team's request log: when each request came, how large it was, and which workload it was for."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genbench.core.errors import InputError

if TYPE_CHECKING:
    from genbench.core.traffic_columns import Table

Floats = NDArray[np.float64]

HOUR_S = 3600
MAX_REQUESTS = 20_000_000
EXAMPLE = "example"  # the name of the made-up log that comes with genbench
# The columns that give each size, the likeliest first.
SIZES = {
    "audio_seconds": ("audio_seconds", "audio_s", "audio_duration", "audio_duration_s", "audio_length"),
    "pixels": ("pixels",),
    "frames": ("frames", "num_frames"),
    "steps": ("steps", "step", "num_inference_steps", "num_steps"),
    "images": ("images", "num_images", "num_images_per_prompt"),
    "prompt_tokens": ("prompt_tokens", "input_tokens", "input_length", "request_tokens", "context_tokens"),
    "output_tokens": (
        *("output_tokens", "completion_tokens", "output_length"),
        *("response_tokens", "generated_tokens", "tokens"),
    ),
    "characters": ("characters", "chars", "num_characters"),
    "service_s": ("service_s", "service_seconds", "service_time_s", "exec_time_seconds", "execution_time_s"),
}
SIDES = ("width", "height")
RESOLUTIONS = ("size", "resolution")  # as in 1024x768
COUNTS = ("requests", "count", "request_count", "num_requests", "requests_per_hour")
WORKLOADS = ("workload", "task")
STATUSES = ("status", "predict_status", "status_code", "http_status")
UNFINISHED = re.compile(r"[45]\d\d\b|fail|error|time.?d?.?out|cancel|abort|reject|pending|processing", re.I)


@dataclass(frozen=True, eq=False)
class RequestLog:
    name: str
    times_s: Floats  # sorted, from `start`: the first request, or where the first counted hour begins
    start: datetime | None  # in UTC if the log's times have a zone; None if they have no date
    span_s: float  # the period that the log covers
    sizes: dict[str, Floats] = field(default_factory=dict)  # by the keys of SIZES; NaN where blank
    workloads: NDArray[Any] | None = None  # each request's, as str; "" where blank
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.times_s)

    def of(self, workload: str) -> "RequestLog":
        """Return a workload's requests, on the same clock. A log that names no workloads is all of any one."""
        if self.workloads is None:
            return self
        names = sorted(set(self.workloads))
        matches = [name for name in names if name.casefold() == workload.casefold()]
        if not matches:
            raise InputError(
                f"{self.name} has no request for the workload {workload!r}, only for "
                f"{', '.join(map(repr, names[:8]))}. Name the workload as the log does."
            )
        return self._rows(np.logical_or.reduce([self.workloads == name for name in matches]))

    def busiest(self, seconds: float) -> "RequestLog":
        """Return the stretch of that length with the most requests, timed from its first."""
        ends = np.searchsorted(self.times_s, self.times_s + seconds)
        first = int(np.argmax(ends - np.arange(len(self))))
        begins_s, stretch = float(self.times_s[first]), self._rows(slice(first, ends[first]))
        return replace(
            stretch,
            times_s=stretch.times_s - begins_s,
            start=self.start and self.start + timedelta(seconds=begins_s),
            span_s=min(seconds, self.span_s),
        )

    def scaled(self, factor: float) -> "RequestLog":
        """Return the same requests at `factor` times the rate, and so in a shorter or longer period."""
        return replace(self, times_s=self.times_s / factor, span_s=self.span_s / factor)

    def by_hour(self) -> NDArray[np.int64]:
        """Return the number of requests in each hour of the clock, from the hour in which `start` falls."""
        past_s = (
            60 * self.start.minute + self.start.second + self.start.microsecond / 1e6 if self.start else 0
        )
        hours = ((self.times_s + past_s) // HOUR_S).astype(np.int64)
        return np.bincount(hours, minlength=int(self.span_s // HOUR_S))

    def _rows(self, rows: Any) -> "RequestLog":
        return replace(
            self,
            times_s=self.times_s[rows],
            sizes={name: values[rows] for name, values in self.sizes.items()},
            workloads=None if self.workloads is None else self.workloads[rows],
        )


def read(path: Path | str) -> RequestLog:
    """Read a log with a row for each request, or with a count for each period. `EXAMPLE` names genbench's own."""
    import pyarrow  # which is slow to import

    example = Path(__file__).with_name("traffic_example.csv")
    log = _read(example if str(path) == EXAMPLE else Path(path).expanduser())
    pyarrow.default_memory_pool().release_unused()  # or it keeps 80 MB for each million rows
    return log


def _read(path: Path) -> RequestLog:
    from genbench.core import traffic_columns, traffic_times

    others = (*sum(SIZES.values(), ()), *SIDES, *RESOLUTIONS, *COUNTS, *WORKLOADS, *STATUSES)
    table = traffic_columns.load(path, traffic_times.COLUMNS, others, MAX_REQUESTS)
    counted = table.choose(COUNTS)
    clock = traffic_times.read(table, counted)
    copies = table.numbers(counted, whole=True) if counted else np.ones(len(table))
    table.leave_out(np.isnan(clock.seconds), "no time")
    table.leave_out(np.isnan(copies), f"no `{counted}`")
    periods = clock.seconds[table.kept]  # an hour in which every request failed is still part of the log
    sizes = _sizes(table)
    if status := table.choose(STATUSES):
        failed = table.each(status, lambda text: bool(UNFINISHED.match(text)), bool)
        table.leave_out(failed, f"a `{status}` of failed or unfinished", "Remove that column to count them.")
    if "response_tokens" in table.used:  # BurstGPT's mark of a failure
        table.leave_out(sizes["output_tokens"] == 0, "0 `response_tokens`, which marks a failure")
    if not 0 < (total := copies[table.kept].sum()) <= MAX_REQUESTS:
        raise InputError(
            f"{path} has {total:,.0f} requests. Give a log with 1 to {MAX_REQUESTS:,}. {' '.join(table.warnings)}"
        )

    rows = np.flatnonzero(table.kept)
    rows = rows[np.argsort(clock.seconds[rows], kind="stable")]
    rows = np.repeat(rows, copies[rows].astype(np.int64))
    # Requests that share a coarse time did not come at once.
    seconds = clock.seconds[rows] + clock.step_s * np.random.default_rng(0).random(len(rows))
    order = np.argsort(seconds, kind="stable")
    rows, seconds = rows[order], seconds[order]
    if counted:
        first_s, span_s = periods.min(), float(np.ptp(periods)) + (clock.step_s or 1)
    else:  # n requests have n - 1 gaps, so the period is one gap longer
        first_s, span_s = seconds[0], float(np.ptp(seconds)) * len(rows) / max(len(rows) - 1, 1) or 1

    sizes = {name: values[rows] for name, values in sizes.items()}
    for name, values in sizes.items():
        if clock.step_s > 1 and counted:
            table.warn(f"a row's {name} is read as that of each of its requests, and not as their total.")
        if blank := int(np.isnan(values).sum()):
            table.warn(f"{blank:,} of {len(rows):,} requests do not give their {name}.")
    workloads = table.each(named, str, object)[rows] if (named := table.choose(WORKLOADS)) else None
    if workloads is not None and (blank := int((workloads == "").sum())):
        table.warn(f"{blank:,} of {len(rows):,} requests name no `{named}`, and count for none.")
    return RequestLog(
        name=path.name,
        times_s=seconds - first_s,
        start=clock.zero and clock.zero + timedelta(seconds=float(first_s)),
        span_s=float(span_s),
        sizes={name: values for name, values in sizes.items() if not np.isnan(values).all()},
        workloads=workloads,
        warnings=(*table.warnings, *table.unused()),
    )


def _sizes(table: "Table") -> dict[str, Floats]:
    sizes = {
        name: table.numbers(column, whole=not name.endswith(("_s", "_seconds")))
        for name, columns in SIZES.items()
        if (column := table.choose(columns))
    }
    if "pixels" not in sizes and all(side in table.cells for side in SIDES):
        width, height = (table.numbers(table.choose([side]), whole=True) for side in SIDES)
        sizes["pixels"] = width * height
    elif "pixels" not in sizes and (column := table.choose(RESOLUTIONS)):
        sizes["pixels"] = table.each(column, _pixels, float)
    return sizes


def _pixels(resolution: str) -> float:
    sides = re.fullmatch(r"(\d{1,5}) ?[xX*\u00d7] ?(\d{1,5})", resolution)
    return int(sides[1]) * int(sides[2]) if sides else np.nan

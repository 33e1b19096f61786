"""How fast logs are read, and how punctual a replay is: python benchmarks/traffic.py [read [ROWS] | replay [RATE]]

`read` writes a month of made-up requests in several forms, and reads each in a new process. The ratio is to the time
that Python's csv module takes just to split the rows of the first form.

`replay` replays 10 s of random arrivals against an engine that does nothing. Beside genbench's lateness it prints
that of a bare loop which sleeps until the same times, which is the least that this machine allows.
"""

import csv
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

import genbench
from genbench.core import traffic
from genbench.hardware import machine

MONTH_S, START_S, REPLAY_S = 30 * 86400, 1_772_323_200, 10


def write_logs(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    ms = (1000 * (START_S + np.sort(random.uniform(0, MONTH_S, rows)))).astype(np.int64)
    moments = pa.array(ms, pa.timestamp("ms"))
    rest = {
        "workload": pa.array(["speech", "image"]).take(random.integers(2, size=rows)),
        "audio_seconds": random.lognormal(2, 1, rows).round(2),
        "steps": random.choice([20, 30, 50], rows),
    }
    us_form = pc.strftime(moments.cast(pa.timestamp("s"), safe=False), "%m/%d/%Y %I:%M:%S %p")
    for name, times in {"1-iso.csv": moments, "2-epoch.csv": ms, "3-us-dates.csv": us_form}.items():
        pyarrow.csv.write_csv(pa.table({"timestamp": times, **rest}), folder / name)
    pyarrow.parquet.write_table(pa.table({"timestamp": moments, **rest}), folder / "4.parquet")
    with (folder / "5.jsonl").open("w") as file:
        pairs = zip(ms.tolist(), rest["audio_seconds"].tolist(), strict=True)
        file.writelines(f'{{"timestamp": {at}, "audio_seconds": {size}}}\n' for at, size in pairs)


def read_once(path: Path) -> tuple[float, int, float]:
    began, count = time.perf_counter(), len(traffic.read(path))
    return time.perf_counter() - began, count, machine.peak_host_bytes() or 0


def reading(folder: Path, rows: int = 1_000_000) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        fresh.apply(write_logs, (folder, rows))
        began = time.perf_counter()
        with (folder / "1-iso.csv").open(newline="") as file:
            sum(1 for _ in csv.reader(file))
        split_s = time.perf_counter() - began
        for path in sorted(folder.iterdir()):
            seconds, count, peak = fresh.apply(read_once, (path,))
            print(
                f"{path.name:16}{count:,} rows in {seconds:.2f} s ({seconds / split_s:.1f}x), {peak / 1e6:.0f} MB"
            )


def idle(settings: object) -> Callable[[Any], list[str]]:
    return lambda requests: [f"Reply to {request.prompt}" for request in requests]


def replaying(folder: Path, rate: int = 1000) -> None:
    due = np.cumsum(np.random.default_rng(0).exponential(1 / rate, rate * REPLAY_S))
    (log := folder / "log.csv").write_text("time_s\n" + "\n".join(f"{at:.6f}" for at in due))
    late, began = [], time.perf_counter()
    for at in due.tolist():
        time.sleep(max(0, began + at - time.perf_counter()))
        late.append(time.perf_counter() - began - at)
    figures = genbench.benchmark(
        "text", engine=idle, traffic=log, mode="performance", output=folder / "run"
    ).performance
    assert figures.lateness_s and figures.samples == len(due)
    print(f"{figures.samples:,} requests at {figures.samples_per_s:,.0f} a second")
    rows = {
        "a bare loop's lateness": np.quantile(late, [0.5, 0.99, 1]),
        "genbench's lateness": (figures.lateness_s.p50, figures.lateness_s.p99, figures.lateness_s.max),
        "latency": (figures.latency_s.p50, figures.latency_s.p99, figures.latency_s.max),
    }
    for name, seconds in rows.items():
        print(
            "{:24}p50 {:.2f} ms, p99 {:.2f} ms, max {:.2f} ms".format(name, *(1000 * one for one in seconds))
        )


if __name__ == "__main__":
    for name, measure in {"read": reading, "replay": replaying}.items():
        if sys.argv[1:2] in ([], [name]):
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch), *map(int, sys.argv[2:]))

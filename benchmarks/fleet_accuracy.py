"""How well and how quickly fleets are predicted: python benchmarks/fleet_accuracy.py PART [ARGUMENT]

theory          against the formulas for M/M/c and M/D/1
trace FILE      p95 latency on the busiest day of Alibaba's GenTD26 (lora_request_trace.csv)
sleeping [DIR]  against real replays of bursts of these recordings, with a sleeping engine on 1 to 4 workers
whisper [DIR]   the same with whisper-tiny behind `genbench serve`, on 1 and 2 workers
month [COUNT]   the time and memory of `genbench compare` on five machine types and a million requests

Each prediction comes from a separate run on one worker, which times one request at a time.
"""

import csv
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from genbench.core import traffic
from genbench.core.queueing import Scaling
from genbench.core.store import RunFolder
from genbench.studies.capacity import fleet, service
from genbench.studies.capacity.streams import DAY_S, Stream, Workload

GENBENCH = [sys.executable, "-m", "genbench"]
SLEEPING = ["--engine", f"{__file__}:load", "--batch-size", "1"]
P95 = "latency.p95"


def load(settings: Any) -> Callable[[list[Any]], list[str]]:
    """An engine whose time follows the clip's length, give or take a fifth. SLOWER multiplies it."""

    def transcribe(request: Any) -> str:
        seconds = (0.04 + 0.01 * len(request.audio) / 16_000) * random.uniform(0.8, 1.2)
        time.sleep(seconds * float(os.environ.get("SLOWER", 1)))
        return f"a clip of {len(request.audio)} samples, number {request.index}"

    return lambda requests: [transcribe(request) for request in requests]


def run(output: Path, *arguments: object, **environment: str) -> RunFolder:
    command = [*GENBENCH, "speech", *map(str, arguments), "--output", str(output)]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if not (output / "samples.jsonl").exists():
        raise SystemExit(ended.stderr)
    return RunFolder(output)


def predicted(workload: Workload, machines: int) -> float:
    streams = [Stream([workload], steady=True, seed=seed) for seed in range(200 if workload.log else 1)]
    return float(np.mean([one.figures(one.serve(Scaling(machines, machines)))[0] for one in streams]))


def theory(scratch: Path) -> None:
    count = 20_000
    exponential = -np.log((np.arange(count) + 0.5) / count)
    for kind, times, servers in [
        ("M/D/1", np.ones(1), 1),
        *(("M/M/c", exponential, c) for c in (1, 2, 8, 64)),
    ]:
        model = service.Service({"latency": times}, np.ones(len(times), int))
        for load in (0.5, 0.7, 0.8, 0.9):
            rate, blocked = load * servers, 1.0
            for server in range(1, servers + 1):  # Erlang's B
                blocked = rate * blocked / (server + rate * blocked)
            wait = blocked / (1 - load * (1 - blocked)) / (servers - rate) / (2 if kind == "M/D/1" else 1)
            found = predicted(Workload(kind, model, {"latency.mean": 1}, daily_volume=rate * DAY_S), servers)
            print(
                f"{kind}, c = {servers}, load {load}: mean latency {found:.3f}, {found / (1 + wait) - 1:+.1%}"
            )


def trace(scratch: Path, path: str) -> None:
    with Path(path).open() as file:
        rows = [row for row in csv.DictReader(file) if row["predict_status"] == "SUCCEED"]
    day = Counter(row["gmt_create"][:10] for row in rows).most_common(1)[0][0]
    lines = [f"{row['gmt_create']},{row['exec_time_seconds']}\n" for row in rows if day in row["gmt_create"]]
    (scratch / "day.csv").write_text("".join(["gmt_create,exec_time_seconds\n", *lines]))
    log = traffic.read(scratch / "day.csv")
    model = service.Service({"latency": log.sizes["service_s"]}, np.ones(len(log), int))
    recorded = Workload("recorded", model, {P95: 90}, log)
    for one in (recorded, Workload("random", model, {P95: 90}, daily_volume=len(log))):
        figures = ", ".join(f"{predicted(one, machines):.0f}" for machines in range(2, 7))
        print(f"{one.name} arrivals, 2 to 6 workers: {figures} s; 90 s needs {fleet.size([one]).machines}")
    # Those random arrivals never end. One day of them can differ much from another.
    days = (
        replace(log, sizes={}, times_s=np.sort(np.random.default_rng(seed).random(len(log))) * DAY_S)
        for seed in range(200)
    )
    streams = (Stream([replace(recorded, log=one)], steady=True) for one in days)
    spread = np.percentile([one.figures(one.serve(Scaling(2, 2)))[0] for one in streams], [5, 50, 95])
    print(f"single days of random arrivals, 2 workers: 5th, 50th and 95th percentile {spread.round()} s")


def bursts(path: Path, measuring: RunFolder, count: int, load: float) -> None:
    """Write a log of bursts of about 10 requests, which load one worker to that share on average."""
    chance, lines = np.random.default_rng(0), measuring.lines()
    mean_s = float(np.mean([line.latency_s for line in lines]))
    gaps = (
        chance.exponential(mean_s / 4, count)
        + (chance.random(count) < 0.1) * chance.uniform(4, 16, count) * mean_s
    )
    seconds = chance.choice([measuring.samples[line.index].seconds for line in lines], count)
    times = 1.8e9 + gaps.cumsum() * mean_s / load / gaps.mean()
    path.write_text(
        "time,audio_seconds\n" + "".join(f"{at:.4f},{one}\n" for at, one in zip(times, seconds, strict=True))
    )


def check(measuring: RunFolder, path: Path, replays: dict[int, RunFolder], multiples: list[float]) -> None:
    """Print each replay's p95 beside its prediction, and the fleets for limits of several mean service times."""
    model, log = service.measure([measuring]), traffic.read(path)
    assert model
    real = {}
    for workers, folder in replays.items():
        real[workers] = json.loads((folder.path / "result.json").read_text())["performance"]["latency_s"][
            "p95"
        ]
        figure = predicted(Workload("speech", model, {P95: 1}, log), workers)
        print(
            f"{workers} workers: p95 {real[workers]:.3f} s, predicted {figure:.3f}, {figure / real[workers] - 1:+.1%}"
        )
    for bound_s in (multiple * model.times_s["latency"].mean() for multiple in multiples):
        picked = fleet.size([Workload("speech", model, {P95: bound_s}, log)], brief=True).machines
        fewest = min((workers for workers in real if real[workers] <= bound_s), default=None)
        print(f"A p95 of {bound_s:.2f} s: picked {picked}, and the fewest that really held it were {fewest}")


def sleeping(scratch: Path, dataset: str = "mini-speech") -> None:
    options = [*SLEEPING, "--profile", "mini", "--mode", "performance", "--dataset", dataset]
    measuring = run(scratch / "measuring", *options, "--scenario", "single-stream")
    bursts(log := scratch / "log.csv", measuring, 200, 0.8)
    replays = {n: run(scratch / str(n), *options, "--traffic", log, "--workers", n) for n in (1, 2, 3, 4)}
    check(measuring, log, replays, [4, 6, 12, 50])


@contextmanager
def served(workers: int) -> Iterator[str]:
    options = (
        f"serve speech --model openai/whisper-tiny --port 0 --threads 1 --batch-size 1 --workers {workers}"
    )
    with subprocess.Popen([*GENBENCH, *options.split()], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield re.findall(r"http://[\d.:]+", server.stdout.readline())[0]
        finally:
            server.terminate()


def whisper(scratch: Path, dataset: str = "mini-speech") -> None:
    options, replays = ["--mode", "performance", "--dataset", dataset], {}
    for workers in (1, 2):
        with served(workers) as address:
            if workers == 1:
                measuring = run(
                    scratch / "measuring", *options, "--endpoint", address, "--scenario", "single-stream"
                )
                bursts(log := scratch / "log.csv", measuring, 80, 0.8)
            replays[workers] = run(scratch / str(workers), *options, "--endpoint", address, "--traffic", log)
    check(measuring, log, replays, [10, 30])


def month(scratch: Path, count: str = "1000000") -> None:
    chance, minutes = np.random.default_rng(0), np.arange(30 * 1440)
    rates = (1.2 + np.sin(minutes / 1440 * 2 * math.pi)) * chance.gamma(4, size=720).repeat(60)
    seconds = np.sort(
        60 * (chance.choice(minutes, int(count), p=rates / rates.sum()) + chance.random(int(count)))
    )
    stamps = np.datetime_as_string(np.datetime64("2026-03-01") + (1000 * seconds).astype("m8[ms]"))
    with (log := scratch / "log.csv").open("w") as file:
        file.write("timestamp,audio_seconds\n")
        file.writelines(
            f"{at}Z,{size:.1f}\n" for at, size in zip(stamps, chance.gamma(4, 600, int(count)), strict=True)
        )
    options, names = (
        [*SLEEPING, "--profile", "mini", "--model", "sleeping", "--scenario", "single-stream"],
        "abcde",
    )
    prices = ["system,price_per_hour,unit,currency,date"]
    for place, name in enumerate(names):
        baseline = ["--baseline", scratch / "a"] if place else []
        run(scratch / name, *options, *baseline, SLOWER=str(0.4 + 0.2 * place))
        prices.append(f"{name},{5 - place},system-hour,USD,2026-03-01")
    (scratch / "prices.csv").write_text("\n".join(prices))
    command = [
        *GENBENCH,
        "compare",
        *names,
        "--traffic",
        str(log),
        "--limit",
        f"{P95}=120s",
        "--prices",
        "prices.csv",
    ]
    for attempt in ("first, which compiles the simulator", "second"):
        began, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": str(scratch / "numba")}
        with (scratch / "decision.json").open("w") as file:
            process = subprocess.Popen(
                [*command, "--json"], cwd=scratch, stdout=file, stderr=subprocess.DEVNULL, env=environment
            )
        while process.poll() is None:
            peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()) or peak  # noqa: F821
            time.sleep(0.02)
        machines = json.loads((scratch / "decision.json").read_text())["decision"]["machines"]
        needed = {one["name"]: one["machines_needed"] for one in machines}
        print(f"{attempt}: {time.perf_counter() - began:.1f} s, {int(peak[0]) / 1000:.0f} MB, {needed}")


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {
        one.__name__: one for one in (theory, trace, sleeping, whisper, month)
    }
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        parts[sys.argv[1]](Path(folder), *sys.argv[2:])

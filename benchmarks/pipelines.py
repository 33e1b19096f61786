"""What genbench makes of a pipeline whose stages sleep for known times: python benchmarks/pipelines.py [PART ...]

times    each stage's time, the total and the Offline throughput against the true ones, and the cost of an idle stage
memory   the peak memory of 100 and 1,000 samples, when the first stage makes images ten times as fast as the last
slower   which stages a run names when each in turn is 30% slower than in the baseline, or when none is
kills    whether a run that is killed at a random moment resumes to the outputs of one that was not

It runs on Linux.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

GENBENCH = [sys.executable, "-m", "genbench"]
SECONDS = {"first": 0.05, "second": 0.1, "third": 0.03}
KILLS = 10


def load(name: str, settings: Any) -> Callable[[list[Any]], list[Any]]:
    """The variable STAGES has each stage's seconds, and says whether the first one makes images."""
    stages = json.loads(os.environ["STAGES"])

    def step(request: Any) -> Any:
        if stages[name]:
            time.sleep(stages[name])
        if request.image:
            return f"a picture of {request.image.getpixel((0, 0))}, number {request.index}"
        if name == "first" and stages.get("images"):
            return np.full((512, 512, 3), request.index % 256, np.uint8)
        return f"{request.prompt} {name}"

    return lambda requests: [step(request) for request in requests]


first, second, third = (partial(load, name) for name in SECONDS)


def start(scratch: Path, stages: dict[str, Any], *arguments: object) -> subprocess.Popen[bytes]:
    (scratch / "words.txt").write_text("".join(f"request number {n}\n" for n in range(1000)))
    tables = (
        f'[[stage]]\nname = "{name}"\nengine = "{Path(__file__).resolve()}:{name}"\n' for name in SECONDS
    )
    (scratch / "chain.toml").write_text('prompts = "words.txt"\n' + "".join(tables))
    environment = os.environ | {"STAGES": json.dumps(stages)}
    silent = subprocess.DEVNULL
    return subprocess.Popen(
        [*GENBENCH, *map(str, arguments)], cwd=scratch, env=environment, stdout=silent, stderr=silent
    )


def run(scratch: Path, name: str, stages: dict[str, Any], *arguments: object) -> dict[str, Any]:
    start(scratch, stages, "pipeline", "chain.toml", "--output", name, *arguments).wait()
    return json.loads((scratch / name / "result.json").read_text())


def times(scratch: Path) -> None:
    def show(what: str, found: float, true: float) -> None:
        print(f"{what:32} {found:8.4f}, true {true:8.4f}, {found / true - 1:+.2%}")

    count, total_s = 100, sum(SECONDS.values())
    for scenario in ("single-stream", "offline"):
        result = run(scratch, scenario, SECONDS, "--scenario", scenario, "--samples", count)
        for stage in result["stages"]:
            show(f"{scenario}, {stage['name']} (s)", stage["latency_s"]["mean"], SECONDS[stage["name"]])
        if scenario == "offline":
            true = count / (total_s + (count - 1) * max(SECONDS.values()))
            show("offline, requests/s", result["performance"]["samples_per_s"], true)
        else:
            show("single-stream, the total (s)", result["performance"]["latency_s"]["mean"], total_s)
    idle = run(scratch, "idle", dict.fromkeys(SECONDS, 0), "--samples", 1000)["performance"]["latency_s"]
    each = {name: 1000 * idle[name] / len(SECONDS) for name in ("mean", "p99")}
    print("An idle stage takes {mean:.2f} ms, and {p99:.2f} ms at p99.".format(**each))


def memory(scratch: Path) -> None:
    stages = {"first": 0.004, "second": 0.04, "third": 0.04, "images": True}
    for count in (100, 1000):
        options = "--scenario", "offline", "--samples", count, "--output", count
        _, _, usage = os.wait4(start(scratch, stages, "pipeline", "chain.toml", *options).pid, 0)
        timed = json.loads((scratch / str(count) / "result.json").read_text())["setup"]["peak_host_bytes"]
        whole = f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB with the scoring and the report"
        print(f"{count:,} samples: {timed / 1e6:.0f} MB while timed, and {whole}")


def slower(scratch: Path) -> None:
    for scenario in ("single-stream", "offline"):
        options = "--scenario", scenario, "--samples", 30
        run(scratch, scenario, SECONDS, *options)
        for name in (*SECONDS, "none"):
            stages = {one: seconds * (1.3 if one == name else 1) for one, seconds in SECONDS.items()}
            result = run(
                scratch, scenario + name, stages, *options, "--baseline", scenario, "--max-slowdown", "10%"
            )
            named = [one["stage"] for one in result["checks"] if one["status"] == "missed" and one["stage"]]
            print(f"{scenario}, {name} is slower: {result['verdict']}, and names {named}", flush=True)


def kills(scratch: Path) -> None:
    def outputs(name: object) -> dict[Path, bytes]:
        files = (scratch / str(name)).glob("**/outputs/0*")
        return {file.relative_to(scratch / str(name)): file.read_bytes() for file in files}

    stages, options, chance = (
        SECONDS | {"images": True},
        ("--scenario", "offline", "--samples", 30),
        random.Random(0),
    )
    run(scratch, "baseline", stages, *options)
    options = (*options, "--baseline", "baseline")

    def begun(name: object) -> subprocess.Popen[bytes]:
        process = start(scratch, stages, "pipeline", "chain.toml", *options, "--output", name)
        while process.poll() is None and not (scratch / str(name) / "run.json").exists():
            time.sleep(0.01)
        return process

    process, began = begun("whole"), time.perf_counter()
    process.wait()
    whole_s = time.perf_counter() - began
    for number in range(KILLS):
        process = begun(number)
        time.sleep(at_s := chance.uniform(0, whole_s))
        process.kill()
        killed = process.wait() < 0
        resumed = start(scratch, stages, "resume", number, "--pipeline", "chain.toml").wait()
        verdict = json.loads((scratch / str(number) / "result.json").read_text())["verdict"]
        print(
            f"{'Killed' if killed else 'Had ended'} at {at_s:.1f} of {whole_s:.1f} s:",
            f"resume exits {resumed} with {verdict}, "
            f"verify exits {start(scratch, stages, 'verify', number).wait()}, "
            f"the {len(outputs(number))} outputs are {'equal' if outputs(number) == outputs('whole') else 'DIFFERENT'}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {one.__name__: one for one in (times, memory, slower, kills)}
    if not set(sys.argv[1:]) <= parts.keys():
        raise SystemExit(__doc__)
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))

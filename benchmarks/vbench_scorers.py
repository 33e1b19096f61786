"""The native VBench scorer's speed against the official one's, and its peak memory. Run from the checkout:

    python -m benchmarks.vbench_scorers speed
    python -m benchmarks.vbench_scorers memory

Every clip is scored in all six dimensions, by full-size networks with seeded weights unless --real-weights.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from genbench.checkers.vbench import DIMENSIONS, VBenchChecker, amt, metrics, raft
from genbench.errors import BrokenOutput
from genbench.records import Measurement
from tests.vbench import clips, seeded_judges

DEFAULTS = {  # clips, width, height, frames
    "speed": (3, 256, 144, 17),
    "memory": (1, 1280, 720, 81),
}
PEAK_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int  # resident, of the process or of its largest child
    found: dict[int, Measurement]


def checker(scorer: str, options: argparse.Namespace) -> VBenchChecker:
    if not options.real_weights:
        seeded_judges.use(pytest.MonkeyPatch())
    return VBenchChecker("mlperf", options.variant, scorer)


def prepare(scorer: str, options: argparse.Namespace) -> None:
    checker(scorer, options).prepare([clips.sample()])


def compute_only(pairs: int) -> None:
    """Have AMT and RAFT repeat their answer after the first few pairs. Each pair needs the same memory."""
    for network in (amt.Amt, raft.Raft):
        answers = []

        def forward(self: Any, *frames: Any, real: Any = network.forward, answers: Any = answers) -> Any:
            if frames[0][0, 0].numel() < metrics.BATCH_PIXELS / 2:  # several pairs to a batch
                return real(self, *frames)
            if len(answers) < pairs:
                answers[:] = [*(None for _ in answers), real(self, *frames)]
            return answers[-1]

        network.forward = forward


def score(scorer: str, options: argparse.Namespace, videos: list[Path]) -> Cost:
    """Timed from files to measurements, so with the loading of the networks."""
    scoring = checker(scorer, options)
    if options.pairs:
        compute_only(options.pairs)
    outputs = [(clips.sample(index), path) for index, path in enumerate(videos)]
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    found = {}
    for index, result in scoring.measure(outputs, options.device):
        if isinstance(result, BrokenOutput):
            raise result
        found[index] = result
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return Cost(time.perf_counter() - wall, sum(os.times()[:4]) - cpu, peak * PEAK_UNIT_BYTES, found)


def report(scorer: str, options: argparse.Namespace, videos: list[Path]) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        fresh.submit(prepare, scorer, options).result()
        cost = fresh.submit(score, scorer, options, videos).result()
    pairs = sum(len(found["flow"]) for found in cost.found.values())
    print(
        f"{scorer:8}  wall {cost.wall_s:7.1f} s  CPU {cost.cpu_s:7.1f} s  "
        f"peak {cost.peak_bytes / 1e9:.2f} GB  flow of {pairs} pairs",
        flush=True,
    )
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figure", choices=DEFAULTS)
    parser.add_argument("--shape", type=int, nargs=4, metavar=("CLIPS", "WIDTH", "HEIGHT", "FRAMES"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--variant", default="reference")
    parser.add_argument("--real-weights", action="store_true")
    parser.add_argument("--pairs", type=int, help="memory only: run AMT and RAFT on this many large pairs")
    options = parser.parse_args()
    if options.pairs and options.figure != "memory":
        parser.error("--pairs would falsify the speed")
    count, width, height, length = options.shape or DEFAULTS[options.figure]
    print(f"{count} x {length} frames of {width} x {height}, on {options.device}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"width": width, "height": height, "length": length, "change": 0.3}
        videos = [clips.write(Path(folder, f"{n}.mp4"), seed=f"clip {n}", **shape) for n in range(count)]
        if options.figure == "memory":  # a small clip goes first, so that every network is already loaded
            small = clips.write(Path(folder, "small.mp4"), width=128, height=128, length=3)
            report("native", options, [small, *videos])
            return
        ours = report("native", options, videos)
        theirs = report("official", options, videos)
    print(f"speed-up  wall {theirs.wall_s / ours.wall_s:7.1f} x  CPU {theirs.cpu_s / ours.cpu_s:7.1f} x")
    both = [(ours.found[index], theirs.found[index]) for index in range(count)]
    for name in DIMENSIONS:
        print(f"{name:24} differs by at most {max(abs(a[name] - b[name]) for a, b in both):.1e}")
    print(
        f"captions are identical in {sum(a['captions'] == b['captions'] for a, b in both)} of {count} clips"
    )


if __name__ == "__main__":
    main()

"""What the harness adds to the bare pipeline's time on mini: python benchmarks/harness_overhead.py [LOADS]

Each round makes the same outputs in every way, in a shuffled order, on one core. The bare way calls the library's
pipeline and casts its pixels to uint8. The others go through LoadGen, the system's queue and the engine.

A noisy machine blurs that ratio by more than 1%. So it also prints LoadGen's time over the time that the very same
samples spent inside the pipeline's call, in which the noise cancels.
"""

import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from genbench import loadgen_log, machine
from genbench.cli import console
from genbench.drivers.loadgen import Completed
from genbench.models.diffusion.family import Diffusion
from genbench.names import Scenario, TaskName
from genbench.options import Options
from genbench.records import Traffic
from genbench.run import bench, plan
from genbench.run.writer import Writer
from genbench.store import RunFolder

SAMPLES = 2
ROUNDS = 3  # for each load of the models: two copies of one pipeline can differ by several percent


class Inside(bench.Discard):
    seconds = 0.0

    def put(self, completed: Completed) -> None:
        self.seconds += sum(completed.output.stages_s.values())


def measure(name: TaskName, scratch: Path) -> dict[str, list[float]]:
    options = Options(profile="mini", device="cpu", mode="performance", samples=SAMPLES, output=scratch)
    made = plan.make(name, options, "")
    folder, family, samples = RunFolder(scratch, made.run), made.family, made.run.samples
    assert isinstance(family, Diffusion)
    machine.use_threads(family.settings.threads)
    pipeline = family.pipeline(torch.device("cpu"), torch.float32)
    ratios: dict[str, list[float]] = defaultdict(list)

    def bare() -> float:
        began = time.perf_counter()
        for sample in samples:
            arguments = family.arguments(pipeline, [sample.text or ""], family.latent.clone())
            pixels = pipeline(**arguments, output_type="np", return_dict=False)[0][0]
            family.quantise(torch.from_numpy(pixels))
        return (time.perf_counter() - began) / SAMPLES

    def harness(scenario: Scenario, saving: bool) -> float:
        inside = Inside()
        with closing(Writer(folder, family.task, lambda amount: None, timing=0)) as writer:
            loaded.test(samples, Traffic(scenario=scenario), scratch, writer if saving else inside)
        log = loadgen_log.read(scratch)
        seconds = (
            log["result_max_latency_ns"] / SAMPLES if scenario == "offline" else log["result_mean_latency_ns"]
        )
        if not saving:
            ratios[f"{scenario}, outside the call"].append(seconds / 1e9 / (inside.seconds / SAMPLES))
        return seconds / 1e9

    ways = {
        "bare": bare,
        "single-stream": partial(harness, "single-stream", False),
        "offline": partial(harness, "offline", False),
        "offline with saving": partial(harness, "offline", True),
    }
    chance = random.Random(scratch.name)
    with bench.started(family, None) as loaded:
        for _ in range(ROUNDS + 1):
            seconds = {way: ways[way]() for way in chance.sample(list(ways), len(ways))}
            for way in list(ways)[1:]:
                ratios[f"{way}, against bare"].append(seconds[way] / seconds["bare"])
    return {way: values[1:] for way, values in sorted(ratios.items())}  # the first round is the warm-up


def main(loads: int) -> None:
    console.begin([])
    if hasattr(os, "sched_setaffinity"):  # two cores need not be equally fast
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{machine.describe().cpu}; medians of {loads} loads, with 95% intervals")
    for name in ("video", "image"):
        added = defaultdict(list)
        for _ in range(loads):
            with tempfile.TemporaryDirectory() as scratch:
                for way, ratios in measure(name, Path(scratch)).items():
                    added[way].append(np.median(ratios) - 1)
        for way, values in added.items():
            resampled = np.median(np.random.default_rng(0).choice(values, (2000, loads)), axis=1)
            low, high = np.quantile(resampled, [0.025, 0.975])
            print(f"{name} {way:36}{np.median(values):+.2%} ({low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)

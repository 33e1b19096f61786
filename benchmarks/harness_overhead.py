"""What the harness adds to the bare pipeline's time on mini: python benchmarks/harness_overhead.py [LOADS [CASE ...]]

The cases are `video` and `image` (Wan's and SDXL's families), `generic` (mini's SDXL through the family that runs any
diffusers pipeline) and `idle` (what a sample costs when a user's engine does nothing). The default is all four.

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

from genbench.cli import console
from genbench.core import loadgen_log
from genbench.core.names import Scenario
from genbench.core.options import Options
from genbench.core.records import Traffic
from genbench.core.store import RunFolder
from genbench.hardware import machine
from genbench.models import user
from genbench.models.diffusion.family import Diffusion
from genbench.run import driver, plan
from genbench.run.exchange import Completed, Sink
from genbench.run.writer import Writer

SAMPLES = 2
IDLE_SAMPLES = 100
GENERIC = 'base = "mini"\nfamily = "diffusers"\nlatent = ""\nbaseline = ""\n'
ROUNDS = 3  # for each load of the models: two copies of one pipeline can differ by several percent


class Inside(Sink):
    seconds = 0.0

    def put(self, completed: Completed) -> None:
        self.seconds += sum(completed.output.stages_s.values())


def measure(case: str, scratch: Path) -> dict[str, list[float]]:
    name: str = "video" if case == "video" else "image"
    (generic := scratch / "generic.toml").write_text(GENERIC)
    profile, scratch = str(generic) if case == "generic" else "mini", scratch / scratch.name
    options = Options(profile=profile, device="cpu", mode="performance", samples=SAMPLES, output=scratch)
    made = plan.make(name, options, "")
    scratch.mkdir(exist_ok=True)
    folder, family, samples = RunFolder(scratch, made.run), made.family, made.run.samples
    assert isinstance(family, Diffusion)
    machine.use_threads(family.settings.threads)
    pipeline = family.pipeline(torch.device("cpu"), torch.float32)
    ratios: dict[str, list[float]] = defaultdict(list)

    def bare() -> float:
        began = time.perf_counter()
        for sample in samples:
            arguments = family.arguments(pipeline, [family.request(sample)], family.latent)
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
    with driver.started(family, None) as loaded:
        for _ in range(ROUNDS + 1):
            seconds = {way: ways[way]() for way in chance.sample(list(ways), len(ways))}
            for way in list(ways)[1:]:
                ratios[f"{way}, against bare"].append(seconds[way] / seconds["bare"])
    return {way: values[1:] for way, values in sorted(ratios.items())}  # the first round is the warm-up


def idle(scratch: Path) -> dict[str, float]:
    """The seconds that LoadGen counts for each sample of an engine that returns a ready image."""
    image = np.zeros((64, 64, 3), np.uint8)
    code = user.from_function(lambda settings: lambda requests: [image] * len(requests))
    options = Options(
        profile="mini",
        device="cpu",
        mode="performance",
        samples=IDLE_SAMPLES,
        output=scratch,
        engine=code.name,
    )
    made, seconds = plan.make("image", options, "", code), {}
    with driver.started(made.family, None) as loaded:
        began = time.process_time()  # which other processes do not lengthen, but LoadGen's setting up does
        loaded.test(made.run.samples, Traffic(scenario="single-stream"), scratch, Sink())
        seconds["single-stream, CPU time"] = (time.process_time() - began) / IDLE_SAMPLES
        seconds["single-stream"] = loadgen_log.read(scratch)["result_mean_latency_ns"] / 1e9
        loaded.test(made.run.samples, Traffic(scenario="offline"), scratch, Sink())
        seconds["offline"] = loadgen_log.read(scratch)["result_max_latency_ns"] / 1e9 / IDLE_SAMPLES
    return seconds


def main(loads: int, cases: list[str]) -> None:
    console.begin([])
    if hasattr(os, "sched_setaffinity"):  # two cores need not be equally fast
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{machine.describe().cpu}; medians of {loads} loads, with 95% intervals")
    for case in cases:
        added = defaultdict(list)
        for _ in range(loads):
            with tempfile.TemporaryDirectory() as scratch:
                if case == "idle":
                    figures = idle(Path(scratch))
                else:
                    figures = {
                        way: np.median(ratios) - 1 for way, ratios in measure(case, Path(scratch)).items()
                    }
            for way, figure in figures.items():
                added[way].append(figure)
        for way, values in added.items():
            resampled = np.median(np.random.default_rng(0).choice(values, (2000, loads)), axis=1)
            middle, low, high = (
                f"{1000 * one:.3f} ms" if case == "idle" else f"{one:+.2%}"
                for one in (np.median(values), *np.quantile(resampled, [0.025, 0.975]))
            )
            print(f"{case} {way:36}{middle} ({low} to {high})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30, sys.argv[2:] or ["video", "image", "generic", "idle"])

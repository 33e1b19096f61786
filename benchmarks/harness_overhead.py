"""What the harness adds to the bare pipeline's time on mini: python benchmarks/harness_overhead.py [ROUNDS]

Each round makes the same few outputs in every way, in a shuffled order. The bare way calls the library's
pipeline and casts its pixels to uint8. The others go through LoadGen, the system's queue and the engine.
"""

import random
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from genbench import loadgen_log, machine
from genbench.cli import console
from genbench.names import Scenario, WorkloadName
from genbench.records import Traffic
from genbench.run import bench, plan
from genbench.run.options import VideoOptions
from genbench.run.writer import Writer
from genbench.store import RunFolder
from genbench.workloads.diffusion import Diffusion

SAMPLES = 3


def measure(name: WorkloadName, rounds: int, scratch: Path) -> dict[str, list[float]]:
    options = VideoOptions(profile="mini", device="cpu", mode="performance", samples=SAMPLES, output=scratch)
    made = plan.make(name, options, "")
    folder, workload, samples = RunFolder(scratch, made.run), made.workload, made.run.samples
    assert isinstance(workload, Diffusion)
    machine.use_threads(workload.settings.threads)
    pipeline = workload.pipeline(torch.device("cpu"), torch.float32)

    def bare() -> float:
        began = time.perf_counter()
        for sample in samples:
            arguments = workload.arguments(pipeline, [sample.text or ""], workload.latent.clone())
            pixels = pipeline(**arguments, output_type="np", return_dict=False)[0][0]
            workload.quantise(torch.from_numpy(pixels))
        return (time.perf_counter() - began) / SAMPLES

    def harness(scenario: Scenario, saving: bool) -> float:
        with closing(Writer(folder, workload, lambda amount: None, timing=0)) as writer:
            loaded.test(samples, Traffic(scenario=scenario), scratch, writer if saving else bench.Discard())
        log = loadgen_log.read(scratch)
        return (
            1 / log["result_samples_per_second"]
            if scenario == "offline"
            else log["result_mean_latency_ns"] / 1e9
        )

    ways = {
        "bare": bare,
        "single-stream": partial(harness, "single-stream", False),
        "offline": partial(harness, "offline", False),
        "offline, saving": partial(harness, "offline", True),
    }
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    chance = random.Random(0)
    with bench.started(workload, None) as loaded:
        for _ in range(rounds + 1):
            for way in chance.sample(list(ways), len(ways)):
                seconds[way].append(ways[way]())
    return {way: values[1:] for way, values in seconds.items()}


def main(rounds: int) -> None:
    console.begin([])
    for name in ("video", "image"):
        with tempfile.TemporaryDirectory() as scratch:
            seconds = measure(name, rounds, Path(scratch))
        bare = seconds.pop("bare")
        print(f"{name}: bare {np.median(bare) * 1000:.1f} ms a sample, on {machine.describe().cpu}")
        for way, values in seconds.items():
            added = np.array(values) / bare - 1
            resampled = np.median(np.random.default_rng(0).choice(added, (2000, rounds)), axis=1)
            low, high = np.quantile(resampled, [0.025, 0.975])
            print(
                f"  {way:16}{np.median(added):+.2%} (median of {rounds} rounds; 95%: {low:+.2%} to {high:+.2%})"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)

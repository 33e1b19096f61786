"""Compares `genbench estimate` with the mean latency of real SingleStream runs. Run it on an idle machine.

    python benchmarks/estimate_accuracy.py [NAME ...]

Prints a Markdown table, and exits 1 if an estimate is more than 15% out.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from genbench.cli import console, running
from genbench.names import WorkloadName
from genbench.run.estimate import project
from genbench.run.options import ImageOptions, Options, SpeechOptions, VideoOptions

TOLERANCE = 0.15
BUDGET_S = 60
OPTIONS = {"video": VideoOptions, "image": ImageOptions, "speech": SpeechOptions}


@dataclass(frozen=True)
class Configuration:
    workload: WorkloadName
    changes: str  # to the mini profile
    samples: int
    token_share: float | None = None
    seeded: bool = False

    def options(self, folder: Path) -> Options:
        (profile := folder / "profile.toml").write_text(f'base = "mini"\nbaseline = ""\n{self.changes}\n')
        return OPTIONS[self.workload](
            profile=str(profile),
            samples=self.samples,
            scenario="single-stream",
            mode="performance",
            weights="seeded" if self.seeded else "real",
        )


CONFIGURATIONS = {
    "video-mini": Configuration("video", "", 10),
    "video-256px": Configuration("video", "generation = { width = 256, height = 192 }", 2),
    "image-mini": Configuration("image", "", 10),
    # Seeded weights never stop early, so the limit on tokens is set below the length of the transcripts.
    "whisper-small-extrapolated": Configuration(
        "speech", 'architecture = "whisper-small"\ngeneration.max_tokens = 6', 3, token_share=0.5, seeded=True
    ),
}


def compare(name: str, folder: Path) -> float:
    configuration = CONFIGURATIONS[name]
    workload, options = configuration.workload, configuration.options(folder)
    found = project.estimate(workload, options, BUDGET_S, configuration.token_share)
    _, result, _ = running.execute(workload, replace(options, output=folder / name), None)
    if not (measured := result.performance.latency_s.mean):
        sys.exit(f"{name} was not timed: {' '.join(result.reasons)}")
    error = found.seconds_per_sample / measured - 1
    gflop = sum(stage.flops for stage in found.stages.values()) / 1e9
    share = min(stage.token_share for stage in found.stages.values())
    print(
        f"| {name} | {gflop:,.1f} | {share:.0%} | {found.seconds_per_sample:.3g} | {measured:.3g} | {error:+.1%} |",
        flush=True,
    )
    return error


def main(names: list[str]) -> int:
    if unknown := set(names) - set(CONFIGURATIONS):
        sys.exit(f"There is no {unknown.pop()}. Name any of: {', '.join(CONFIGURATIONS)}.")
    console.begin([])
    print("| configuration | GFLOP per sample | least share of tokens | estimate, s | measured, s | error |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        errors = [compare(name, Path(scratch)) for name in names or CONFIGURATIONS]
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

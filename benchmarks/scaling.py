"""How the harness scales, with the tests' sleeping doubles for models: python benchmarks/scaling.py [PART ...]

workers   8 replicas against 1
transfer  720p videos from a rank, against the same from a thread of the leader
samples   time and memory at ten times the usual count
videos    memory while 248 videos of 720p are saved
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

FULL_SIZE = "[generation]\nwidth = 1280\nheight = 720\nframes = 81\n"
VIDEO_BYTES = 1280 * 720 * 81 * 3


@dataclass
class Ran:
    result: dict
    seconds: float  # from the first finished sample to the end of the process
    memory: list[tuple[int, int]]  # samples done, and the leader's resident bytes

    @property
    def peak_mb(self) -> float:
        return max(resident for _, resident in self.memory) / 1e6


def run(arguments: str, profile: str = "", prompts: int = 0, **behaviour: object) -> Ran:
    with tempfile.TemporaryDirectory() as scratch:
        folder, toml, listed = Path(scratch, "run"), Path(scratch, "plain.toml"), Path(scratch, "prompts.txt")
        toml.write_text(f'base = "mini"\nbaseline = ""\n{profile}')
        listed.write_text("".join(f"picture number {number}\n" for number in range(prompts)))
        command = [sys.executable, "-m", "tests.doubles", *arguments.split(), "--profile", toml]
        began = time.perf_counter()
        process = psutil.Popen(
            [*command, "--output", folder, *(["--prompts", listed] if prompts else [])],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"DOUBLE": json.dumps(behaviour)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        memory, journal = [], folder / "samples.jsonl"
        while process.poll() is None:
            done = journal.read_bytes().count(b"\n") if journal.exists() else 0
            began = began if done else time.perf_counter()
            memory.append((done, process.memory_info().rss))
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        result = json.loads((folder / "result.json").read_text())
    if process.returncode:
        raise SystemExit(result["reasons"][0])
    return Ran(result, seconds, memory)


def workers() -> None:
    common = "image --scenario offline --mode performance --batch-size 1"
    one, eight = (
        run(f"{common} --workers {count} --samples {20 * count}", sleep_s=0.5).result["performance"][
            "samples_per_s"
        ]
        for count in (1, 8)
    )
    print(
        f"0.5 s a sample: 1 worker {one:.3f}/s, 8 workers {eight:.3f}/s, {eight / one / 8:.1%} of 8 times one"
    )


def transfer() -> None:
    common = "video --mode performance --samples 8"
    local, crossing = (
        run(f"{common} --workers {count}", FULL_SIZE, still=True).result["performance"]["latency_s"]["p50"]
        for count in (1, 2)
    )
    cost = crossing - local
    print(
        f"{VIDEO_BYTES / 1e6:.0f} MB from a rank: {cost * 1000:.0f} ms more ({VIDEO_BYTES / cost / 1e9:.1f} GB/s)"
    )


def samples() -> None:
    for name, usual in (("video", 248), ("image", 500)):
        few, many = (run(f"{name} --samples {count}", prompts=count) for count in (usual, 10 * usual))
        print(
            f"{name}, timed and scored, {usual} and {10 * usual} samples: {few.peak_mb:.0f} and {many.peak_mb:.0f} MB "
            f"({many.peak_mb / few.peak_mb - 1:+.1%}), {few.seconds:.1f} and {many.seconds:.1f} s"
        )


def videos() -> None:
    for scenario in ("single-stream", "offline"):
        ran = run(f"video --mode performance --samples 248 --scenario {scenario}", FULL_SIZE, still=True)
        quarters = [
            max(resident for done, resident in ran.memory if 62 * part < done <= 62 * (part + 1))
            for part in range(4)
        ]
        peaks = ", ".join(f"{peak / 1e6:.0f}" for peak in quarters)
        print(f"{scenario}: peak MB in each quarter of the run: {peaks}; in {ran.seconds:.0f} s")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("workers", "transfer", "samples", "videos"):
        {"workers": workers, "transfer": transfer, "samples": samples, "videos": videos}[part]()

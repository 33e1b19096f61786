"""Checks and times every accelerator path through the genbench command. Random weights: nothing is downloaded.

    python benchmarks/gpu_check.py                      # the first accelerator, and the others for --workers
    python benchmarks/gpu_check.py --only 'video mini'  # the checks whose names match
    python benchmarks/gpu_check.py --device cpu         # skips, with the reason, what needs an accelerator

The mini checks show that a path is right: pixels against the stock pipeline's in fp32 on the CPU, and fp32
transcripts against the reference engine's there. The full checks time it at real size, and show that its
outputs are valid. Each has a process to itself, as one CUDA error spoils all that follows in a process.
The output folder gets every run folder and log, and summary.json. The exit code is 1 if a check failed.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Levenshtein

from genbench import machine
from genbench.errors import InputError

FAST = "--engine fast"
OFFLINE = "--scenario offline --batch-size 2"  # with three samples, the last batch is ragged
LOSSY_DB = 30  # fp8 and step caching may cost the narrow mini networks more than the gate allows
MIN_AGREEMENT = 0.9  # of characters; random weights leave near-ties, which rounding may break either way
PROFILE = "mini.toml"  # without the shipped baseline, so that a run makes only the samples that it times
SPEECH_BASELINE = "speech mini on the CPU"
# A refusal that says one of these is about what is installed, not a fault. "it fails here" is a fault.
ABSENCES = r"not installed|it is for |there is no C|needs an NVIDIA|needs torchao|it needs CUDA|prototype"


@dataclass(frozen=True)
class Check:
    name: str  # begins with the task and the size
    flags: str
    skip: str | None = None
    samples: int = 3
    min_db: float | None = None  # in place of the gate's bar for fidelity
    wants_energy: bool = False


@dataclass
class Outcome:
    name: str
    status: str  # ok, skipped or FAILED
    detail: str
    command: list[str] = field(default_factory=list)
    result: dict[str, Any] | None = None


def mini_checks(device: str, devices: int) -> Iterator[Check]:
    cpu = device == "cpu"
    no_offload = "its memory is the host's, so nothing is offloaded" if device in ("cpu", "mps") else None
    no_fp16 = "fp16 is emulated on a CPU, and never used there" if cpu else None
    once = "compiling in fp32 is check enough for a CPU" if cpu else None

    def several(count: int) -> str | None:
        return None if cpu or devices >= count else f"it needs {count} accelerators, and there are {devices}"

    yield Check(SPEECH_BASELINE, "--weights random --device cpu --dtype fp32")
    for task in ("video", "image", "speech"):
        speech, half = task == "speech", "bf16" if task == "video" else "fp16"
        usual = f"--dtype {'fp32' if cpu else half}"
        checks = [
            Check(
                f"{engine} {dtype}",
                f"--engine {engine} --dtype {dtype}",
                no_fp16 if dtype == "fp16" else None,
            )
            for engine in ("reference", "fast")
            for dtype in dict.fromkeys(["fp32", half, "bf16"])
            if (task, engine, dtype) != ("speech", "reference", "bf16")  # openai-whisper has none
        ]
        checks += [
            Check("compile", f"{FAST} {OFFLINE} --dtype fp32 --optimise compile"),
            Check(f"compile {half}", f"{FAST} --dtype {half} --optimise compile", once),
            Check("workers", f"{FAST} {usual} --scenario offline --batch-size 1 --workers 2", several(2)),
        ]
        if speech:
            checks.append(Check("cuda-graphs", f"{FAST} {OFFLINE} --dtype fp32 --optimise cuda-graphs"))
        else:
            checks += [
                Check("bf16-vae", f"{FAST} --dtype {'bf16' if cpu else half} --optimise bf16-vae"),
                Check("flash-attention", f"{FAST} --dtype {half} --optimise flash-attention"),
                Check("cudnn-attention", f"{FAST} --dtype {half} --optimise cudnn-attention"),
                Check("fp8", f"{FAST} --dtype fp8", min_db=LOSSY_DB),
                Check("fp8 compile", f"{FAST} --dtype fp8 --optimise compile", min_db=LOSSY_DB),
                Check("ranks by guidance", f"{FAST} {usual} --ranks 2", several(2)),
            ]
            checks += [
                Check(f"{engine} offload {way}", f"--engine {engine} {usual} --offload {way}", no_offload)
                for engine in ("reference", "fast")
                for way in ("model", "layers")
            ]
        if task == "video":
            checks += [
                Check("step-cache", f"{FAST} {usual} --step-cache 0.1", min_db=LOSSY_DB),
                Check("ranks by tokens", f"{FAST} {usual} --ranks 2 --parallel ulysses", several(2)),
                Check(
                    "ranks by tokens with cudnn",
                    f"{FAST} --dtype bf16 --ranks 2 --parallel ulysses --optimise cudnn-attention",
                    several(2),
                ),
                Check("ranks by both", f"{FAST} {usual} --ranks 4", several(4)),
                Check("energy", usual, no_energy(device), samples=30, wants_energy=True),
            ]
        weights = "--weights random" if speech else ""  # the other mini profiles have them already
        for check in checks:
            yield replace(check, name=f"{task} mini {check.name}", flags=f"{weights} {check.flags}")


def no_energy(device: str) -> str | None:
    if not device.startswith("cuda"):
        return "genbench reads the counters of NVIDIA's and AMD's accelerators only"
    return None if find_spec("zeus") else "zeus is not installed: pip install 'genbench[energy]'"


def full_checks(device: str, devices: int, options: argparse.Namespace) -> Iterator[Check]:
    skip = "a full-size model takes hours on a CPU" if device == "cpu" else None
    alone = skip or (None if devices > 1 else "it needs 2 accelerators, and there is 1")
    for task, profile in (
        ("video", options.video_profile),
        ("image", "reference"),
        ("speech", "reference"),
    ):
        bundled = f"{'--dataset' if task == 'speech' else '--prompts'} mini-{task}"
        common = f"--profile {profile} --weights random {bundled}"
        checks = [Check("reference", "", skip), Check("fast", FAST, skip)]
        if task == "speech":
            checks = [replace(check, samples=64) for check in checks]
        else:
            common += f" --steps {options.steps}"
            checks += [
                Check("uncompiled", f"{FAST} --optimise no-compile", skip),
                Check("native attention", f"{FAST} --optimise no-flash-attention,no-cudnn-attention", skip),
                Check("fp8", f"{FAST} --dtype fp8", skip),
                Check("offload model", f"{FAST} --offload model", skip),
                Check("ranks", f"{FAST} --ranks 2", alone),
            ]
        if task == "image":
            checks.append(Check("offline", f"{FAST} --scenario offline --batch-size 4", skip, samples=10))
        checks.append(
            Check("workers", f"{FAST} --scenario offline --workers 2", alone, 2 * checks[0].samples)
        )
        for check in checks:
            yield replace(check, name=f"{task} full {check.name}", flags=f"{common} {check.flags}")


def folder_of(name: str, output: Path) -> Path:
    return output / name.replace(" ", "-")


def run(check: Check, device: str, options: argparse.Namespace) -> Outcome:
    if check.skip:
        return Outcome(check.name, "skipped", check.skip)
    folder, words = folder_of(check.name, options.output), check.flags.split()
    flags = {
        "--profile": str(options.output / PROFILE),
        "--device": device,
        "--mode": "performance" if "--weights" in words else "both",
        "--samples": str(check.samples),
    }
    flags |= dict(zip(words[::2], words[1::2], strict=True)) | {"--output": str(folder)}
    command = ["genbench", check.name.split()[0], *(word for pair in flags.items() for word in pair)]
    with (log := folder.with_suffix(".log")).open("w") as stream:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=stream, stderr=stream)
        try:
            code = process.wait(options.timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # genbench then stops the processes of its ranks, which a kill would leave
            process.wait()
            return Outcome(check.name, "FAILED", f"no end in {options.timeout} s; see {log}", command)
    said = " ".join(log.read_text(errors="replace").split())
    if code == 2 and (refusal := re.search(rf"--(optimise|dtype) [^.]*({ABSENCES}).*?(?=\. |\.$)", said)):
        return Outcome(check.name, "skipped", refusal[0], command)
    if code not in (0, 1) or not (folder / "result.json").exists():
        return Outcome(check.name, "FAILED", f"exit {code}: ...{said[-200:]} See {log}", command)
    result = json.loads((folder / "result.json").read_text())
    agreement = None
    if check.name.startswith("speech mini") and flags["--dtype"] == "fp32":
        agreement = transcript_agreement(folder, folder_of(SPEECH_BASELINE, options.output))
    faults = list(find_faults(check, flags, result, agreement))
    detail = "; ".join([*faults, describe(result, agreement)])
    return Outcome(check.name, "FAILED" if faults else "ok", detail, command, result)


def transcript_agreement(folder: Path, baseline: Path) -> float:
    ours, theirs = (
        [path.read_text() for path in sorted(one.glob("outputs/*.txt"))] for one in (folder, baseline)
    )
    if not ours or len(ours) != len(theirs):
        return 0.0
    return min(map(Levenshtein.normalized_similarity, ours, theirs))


def find_faults(
    check: Check, flags: dict[str, str], result: dict[str, Any], agreement: float | None
) -> Iterator[str]:
    fidelity_db = result["accuracy"]["fidelity_db"]
    for gate in result["checks"]:
        if gate["status"] == "missed" and not (gate["name"] == "fidelity" and check.min_db):
            yield gate["detail"]
    if fidelity_db is None and flags["--mode"] == "both":
        yield "fidelity was not measured"
    if check.min_db and (fidelity_db or 0) < check.min_db:
        yield f"fidelity is under {check.min_db} dB"
    if agreement is not None and agreement < MIN_AGREEMENT:
        yield "the transcripts are not the CPU's"
    if check.wants_energy and not result["performance"]["joules_per_sample"]:
        yield "energy was not measured"
    if "--offload" in flags and not any(text.startswith("offload") for text in result["deviations"]):
        yield "nothing was offloaded"
    if "--step-cache" in flags and not any("first_block_only" in name for name in result["work"]["passes"]):
        yield "no step was cached"
    yield from (
        f"left out {text}" for text in result["setup"]["left_out"] if re.search("fails here|disagrees", text)
    )


def describe(result: dict[str, Any], agreement: float | None) -> str:
    performance, setup = result["performance"], result["setup"]
    figures = (
        ("{:.3g} samples/s", performance["samples_per_s"]),
        ("denoising {:.3g} s", (performance["stages_s"] or {}).get("denoising")),
        ("loading {:.0f} s", setup["load_s"]),
        ("{:.1f} GB", setup["peak_device_bytes"] and setup["peak_device_bytes"] / 1e9),
        ("{:.3g} J/sample", performance["joules_per_sample"]),
        ("fidelity {:.1f} dB", result["accuracy"]["fidelity_db"]),
        ("agreement {:.0%}", agreement),
    )
    return ", ".join(form.format(value) for form, value in figures if value is not None)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="default: the first accelerator")
    parser.add_argument(
        "--only", type=re.compile, default="", help="a regular expression for the checks' names"
    )
    parser.add_argument("--list", action="store_true", help="show the checks, and run none")
    parser.add_argument("--output", type=Path, default=Path(time.strftime("results/gpu-check-%Y%m%d-%H%M%S")))
    parser.add_argument("--video-profile", default="wan2.1-1.3b", help="reference takes 69 GB of disk")
    parser.add_argument("--steps", type=int, default=4, help="of the full-size video and image runs")
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for each check")
    options = parser.parse_args()
    here = machine.describe()
    try:
        device = machine.choose_device(options.device, here)
    except InputError as error:
        parser.error(str(error))
    present = [card.device for card in here.accelerators]
    devices = len(present[present.index(device) :]) if device in present else 0
    every = [*mini_checks(device, devices), *full_checks(device, devices, options)]
    if not (checks := [check for check in every if options.only.search(check.name)]):
        parser.error("No check's name matches --only. --list shows them.")
    if every[0] not in checks and any(check.name.startswith("speech mini") for check in checks):
        checks.insert(0, every[0])
    if options.list:
        for check in checks:
            print(f"{check.name:<38} {check.flags.strip()}")
        return 0
    if options.output.exists():
        parser.error(f"{options.output} exists. Give a new --output.")
    options.output.mkdir(parents=True)
    (options.output / PROFILE).write_text('base = "mini"\nbaseline = ""\n')
    outcomes = []
    for check in checks:
        outcomes.append(outcome := run(check, device, options))
        print(f"{outcome.name:<38} {outcome.status:<8} {outcome.detail}", flush=True)
        summary = {"machine": here.model_dump(mode="json"), "checks": [asdict(one) for one in outcomes]}
        (options.output / "summary.json").write_text(json.dumps(summary, indent=2))
    counts = {status: sum(one.status == status for one in outcomes) for status in ("ok", "skipped", "FAILED")}
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items())}. See {options.output}")
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Real 600 s runs for MLCommons' checker, made side by side. Those that a folder already holds are kept."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.tasks import sounds

ROOT = Path(__file__).parents[2]
REAL, DOUBLES, IMPOSTORS = "genbench", "tests.doubles", "tests.mlperf.doubles"
LLAMA, TEXT = "tests.mlperf.llama", "text --profile reference --batch-size 64"
SERVER = (
    f"{TEXT} --scenario server --target-qps 22"  # at which one pass through the set takes just over 600 s
)
VIDEO = "video --profile reference --scorer official"

# name -> the program, its arguments, and the seconds for which a double sleeps on each batch
RUNS = {
    "open-video": (REAL, "video --profile mini", 0),
    "open-image": (DOUBLES, "image --profile mini --prompts {folder}/prompts.txt --scenario offline", 0.55),
    "open-speech": (DOUBLES, "speech --profile mini --dataset {folder}/clips", 2.1),
    "closed-video-single": (IMPOSTORS, VIDEO, 2),
    "closed-video-offline": (IMPOSTORS, f"{VIDEO} --scenario offline", 2),
    "closed-image-single": (IMPOSTORS, "image --profile reference", 1),
    "closed-image-offline": (IMPOSTORS, "image --profile reference --scenario offline", 0.6),
    "closed-speech": (IMPOSTORS, "speech --profile reference", 6.8),
    "closed-text-offline": (LLAMA, TEXT, 3.9),
    "closed-text-server": (LLAMA, SERVER, 0.05),
    "closed-text-interactive": (LLAMA, f"{SERVER} --limit ttft.p99=500ms --limit tpot.p99=30ms", 0.02),
}


def write_inputs(folder):
    (folder / "prompts.txt").write_text("".join(f"a picture of thing {number}\n" for number in range(5000)))
    rows = ["file_name,text"]
    for number in range(1633):
        if not (clip := folder / "clips" / f"{number}.wav").exists():
            sounds.write(clip, 0.2)
        rows.append(f"{clip.name},these are the words of a clip")
    (folder / "clips" / "metadata.csv").write_text("\n".join(rows) + "\n")


def make(folder, name):
    program, arguments, sleep_s = RUNS[name]
    run = folder / name

    def call(*words):
        with (folder / f"{name}.log").open("a") as said:
            environment = os.environ | {"DOUBLE": json.dumps({"sleep_s": sleep_s})}
            command = [sys.executable, "-m", program, *words]
            return subprocess.run(command, cwd=ROOT, env=environment, stdout=said, stderr=said).returncode

    if not run.exists():
        words = [word.format(folder=folder) for word in arguments.split()]
        assert call(*words, "--rules", "mlperf", "--output", run) == 0, name
    if name.startswith("closed") and not (run / "audit").exists():
        assert call("audit", run, *(["--test", "TEST01"] if "speech" in name else [])) == 0, name
    return run


def make_all(folder, text=False):
    """Make the runs of text, or else all the others."""
    folder.mkdir(parents=True, exist_ok=True)
    if not text:
        write_inputs(folder)
    names = [name for name in RUNS if ("text" in name) == text]
    with ThreadPoolExecutor(len(names)) as pool:
        return dict(zip(names, pool.map(lambda name: make(folder, name), names), strict=True))

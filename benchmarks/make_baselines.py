"""Remakes the baselines that the mini profiles ship: python benchmarks/make_baselines.py [WORKLOAD ...]"""

import subprocess
import sys
import tempfile
from pathlib import Path

from genbench.core.store import RunFolder

BASELINES = Path(__file__).parents[1] / "results" / "baselines"


def remake(name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "mini.toml").write_text('base = "mini"\nbaseline = ""\n')
        options = ["--profile", "mini.toml", "--mode", "accuracy", "--device", "cpu", "--output", "run"]
        subprocess.run([sys.executable, "-m", "genbench", name, *options], cwd=scratch, check=True)
        scores = RunFolder(Path(scratch, "run")).scores()
    assert scores is not None
    scores = scores.model_copy(update={"command": f"python benchmarks/make_baselines.py {name}"})
    (BASELINES / f"{name}-mini.json").write_text(scores.model_dump_json() + "\n")


if __name__ == "__main__":
    for workload in sys.argv[1:] or ("video", "image", "speech", "text"):
        remake(workload)

"""Run in the official environment: VBench's appearance_style as one of two ranks."""

import sys
from pathlib import Path

from official_runner import hide_host_packages

hide_host_packages()
import torch  # noqa: E402
import vbench  # noqa: E402


def all_gather(data):
    """VBench's own sends the same bytes through CUDA tensors."""
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, data)
    return gathered


vbench.distributed.all_gather = all_gather
meeting = Path("meeting").absolute().as_uri()
torch.distributed.init_process_group("gloo", meeting, rank=int(sys.argv[1]), world_size=2)
scorer = vbench.VBench(torch.device("cpu"), "info.json", f"out{sys.argv[1]}")
scorer.evaluate("videos", "run", dimension_list=["appearance_style"], local=True)
torch.distributed.destroy_process_group()

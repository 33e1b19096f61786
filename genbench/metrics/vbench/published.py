"""The `mlperf` judges: the networks and checkpoints that VBench uses."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.initialization import no_init_weights

from genbench import assets
from genbench.metrics import clip_model, weights
from genbench.metrics.vbench import amt, checkpoints, dino, raft, tag2text
from genbench.records import AssetRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Network:
    checkpoint: assets.Asset
    build: Callable[..., torch.nn.Module]  # given the path of each of `needs`
    convert: Callable[[weights.State], weights.State]  # from the checkpoint's keys to the module's
    needs: tuple[assets.Asset, ...] = ()


WHEEL = assets.official("vbench")
NETWORKS = {
    "dino": Network(checkpoints.DINO, dino.Dino, dino.convert),
    "amt": Network(checkpoints.AMT, amt.Amt, amt.convert, (WHEEL,)),
    "raft": Network(checkpoints.RAFT, raft.Raft, raft.convert),
    "tag2text": Network(
        checkpoints.TAG2TEXT, tag2text.from_files, tag2text.convert, (WHEEL, checkpoints.BERT_VOCABULARY)
    ),
}


def prepare(network: str) -> dict[str, AssetRecord]:
    if network == "clip":
        return clip_model.prepare("mlperf")
    if network == "amt":
        log.warning(
            "motion_smoothness is judged by AMT, whose licence (%s) forbids commercial use.",
            checkpoints.AMT.licence,
        )
    return records(fetch(network)[1])


def load(network: str, device: str) -> Any:
    if network == "clip":
        return clip_model.load("mlperf", device)
    module, (checkpoint, *_) = fetch(network)
    state = NETWORKS[network].convert(weights.load_state(checkpoint.path))
    # Assigned, not copied: the file is mapped, so the weights are in memory once. `fetch` saw that they fit.
    module.load_state_dict(state, strict=False, assign=True)
    return module.eval().requires_grad_(False).to(device, torch.float32)


def fetch(network: str) -> tuple[torch.nn.Module, list[assets.Fetched]]:
    """The module with its weights unset, and its files. The first is a checkpoint that was seen to fit it."""
    row = NETWORKS[network]
    others = [checkpoints.fetch(asset) for asset in row.needs]
    with no_init_weights():
        module = row.build(*(file.path for file in others))
    checkpoint = checkpoints.fetch(
        row.checkpoint, lambda path: weights.check_state(module, row.convert(weights.load_state(path)), path)
    )
    return module, [checkpoint, *others]


def records(files: list[assets.Fetched]) -> dict[str, AssetRecord]:
    return {file.path.name: AssetRecord(sha256=file.sha256, pinned=file.pinned) for file in files}

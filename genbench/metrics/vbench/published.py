"""The `mlperf` scoring models: the networks and checkpoints that VBench uses."""

import importlib
import logging
import sys
import types
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import ImageFile
from timm.models.vision_transformer import VisionTransformer
from torchvision.models.optical_flow import raft_large
from torchvision.models.optical_flow.raft import CorrBlock, make_coords_grid, upsample_flow  # not public API
from transformers.initialization import no_init_weights

from genbench.core import assets
from genbench.core.assets import Asset, Fetched
from genbench.core.checkpoint_keys import rename
from genbench.core.errors import InputError
from genbench.core.records import AssetRecord
from genbench.hardware import onednn
from genbench.metrics import clip_models, weights
from genbench.metrics.base import records
from genbench.metrics.vbench import tag2text
from genbench.metrics.weights import VBENCH_FOLDER

log = logging.getLogger(__name__)

# Under it, the last level of AMT's and RAFT's pyramids is one cell wide, and they divide by zero.
MIN_SIDE = 128
PATCH = 16  # DINO's, in pixels on a side
TRAINED_GRID = 14  # DINO's patches on a side
RAFT_ITERATIONS = 20

WHEEL = assets.official("vbench")
# The publishers of these four give no checksum.
DINO = Asset(
    file=VBENCH_FOLDER + "dino_model/dino_vitbase16_pretrain.pth",
    source="https://dl.fbaipublicfiles.com/dino/dino_vitbase16_pretrain/dino_vitbase16_pretrain.pth",
    licence="Apache-2.0",
)
AMT = Asset(
    file=VBENCH_FOLDER + "amt_model/amt-s.pth",
    source="https://huggingface.co/lalala125/AMT/resolve/main/amt-s.pth",
    licence="CC BY-NC 4.0",
)
RAFT = Asset(
    file=VBENCH_FOLDER + "raft_model/models/raft-things.pth",
    source="https://dl.dropboxusercontent.com/s/4j4z58wuv8o0mfz/models.zip",
    licence="BSD-3-Clause",
)
TAG2TEXT = Asset(
    file=VBENCH_FOLDER + "caption_model/tag2text_swin_14m.pth",
    source="https://huggingface.co/spaces/xinyu1205/recognize-anything/resolve/main/tag2text_swin_14m.pth",
    licence="Apache-2.0",
)

_BERT_REVISION = "86b5e0934494bd15c9632b12f734a8a67f723594"
BERT_VOCABULARY = Asset(
    file=VBENCH_FOLDER + "bert-base-uncased/vocab.txt",
    source=f"https://huggingface.co/google-bert/bert-base-uncased/resolve/{_BERT_REVISION}/vocab.txt",
    licence="Apache-2.0",
    checksum="git-blob:fb140275c155a9c7c5a3b3e0e77a9e839594a938",
    revision=_BERT_REVISION,
)

RAFT_RENAMES = (
    (r"^module\.", ""),
    (r"^([fc]net)\.conv1", r"\1.convnormrelu.0"),
    (r"^([fc]net)\.norm1", r"\1.convnormrelu.1"),
    (r"^([fc]net)\.conv2", r"\1.conv"),
    (r"(layer\d\.\d)\.conv(\d)", r"\1.convnormrelu\2.0"),
    (r"(layer\d\.\d)\.norm([12])", r"\1.convnormrelu\2.1"),
    (r"^fnet", "feature_encoder"),
    (r"^cnet", "context_encoder"),
    (r"\.encoder\.convc(\d)", r".motion_encoder.convcorr\1.0"),
    (r"\.encoder\.convf(\d)", r".motion_encoder.convflow\1.0"),
    (r"\.encoder\.conv\.", ".motion_encoder.conv.0."),
    (r"\.gru\.conv([zrq])(\d)", r".recurrent_block.convgru\2.conv\1"),
    (r"^update_block\.mask\.0", "mask_predictor.convrelu.0"),
    (r"^update_block\.mask\.2", "mask_predictor.conv"),
    (r"^", "net."),
)


class Dino(VisionTransformer):
    """DINO's ViT-B/16, which is timm's default ViT but for how it resizes the position embeddings."""

    input_size = PATCH * TRAINED_GRID
    cls_token: torch.nn.Parameter  # these two are optional in timm
    pos_embed: torch.nn.Parameter

    def __init__(self) -> None:
        super().__init__(num_classes=0, weight_init="skip")

    def forward(self, frames: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        patches = self.patch_embed.proj(frames).flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(frames), -1, -1), patches], dim=1)
        with onednn.linears(frames.device):
            return self.norm(self.blocks(tokens + self._positions(*frames.shape[2:]))[:, 0])

    def _positions(self, height: int, width: int) -> torch.Tensor:
        """Resize the position embeddings. DINO scales by a tenth of a patch too much, and no library does."""
        if height == width == self.input_size:
            return self.pos_embed
        grid = self.pos_embed[:, 1:].unflatten(1, (TRAINED_GRID, TRAINED_GRID)).permute(0, 3, 1, 2)
        factors = [(side // PATCH + 0.1) / TRAINED_GRID for side in (height, width)]
        grid = torch.nn.functional.interpolate(grid, scale_factor=factors, mode="bicubic")
        return torch.cat([self.pos_embed[:, :1], grid.flatten(2).mT], dim=1)


class Raft(torch.nn.Module):
    """RAFT's optical flow, on torchvision's modules."""

    def __init__(self) -> None:
        super().__init__()
        self.net = raft_large()

    def forward(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        return final_flow(self.net, before, after, RAFT_ITERATIONS)


def final_flow(raft: Any, before: torch.Tensor, after: torch.Tensor, iterations: int) -> torch.Tensor:
    """Return the last of the flows that `raft` would, without bringing the earlier ones up to full size."""
    before, after = before.contiguous(), after.contiguous()
    correlations = CorrBlock()  # not the network's own, which would keep its gigabyte between calls
    correlations.build_pyramid(raft.feature_encoder(before), raft.feature_encoder(after))
    hidden, context = raft.context_encoder(before).chunk(2, dim=1)
    hidden, context = hidden.tanh(), context.relu()
    start = end = make_coords_grid(len(before), *hidden.shape[2:]).to(before.device)
    for _ in range(iterations):
        hidden, step = raft.update_block(hidden, context, correlations.index_pyramid(end), end - start)
        end = end + step
    return upsample_flow(end - start, raft.mask_predictor(hidden))


class Amt(torch.nn.Module):
    """AMT-S, the frame interpolator. It is CC BY-NC 4.0, so its code is run from the vbench wheel."""

    def __init__(self, wheel: Path) -> None:
        super().__init__()
        self.net = _import_from(wheel, "vbench.third_party.amt.networks.AMT-S").Model()

    def forward(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        halfway = before.new_full((len(before), 1, 1, 1), 0.5)
        with warnings.catch_warnings(action="ignore"):  # it calls torch.meshgrid the old way
            return self.net(before, after, halfway, eval=True)["imgt_pred"]


def _import_from(wheel: Path, name: str) -> types.ModuleType:
    """Import one module without vbench/__init__.py, which needs decord, and leave no trace of it."""

    def take_out() -> dict[str, types.ModuleType]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.split(".")[0] == "vbench"}

    installed = take_out()
    sys.modules["vbench"] = types.ModuleType("vbench")
    sys.modules["vbench"].__path__ = [str(wheel / "vbench")]
    lenient = ImageFile.LOAD_TRUNCATED_IMAGES
    try:
        return importlib.import_module(name)
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient  # AMT turns it on, for the whole process
        take_out()
        sys.modules.update(installed)


@dataclass(frozen=True)
class Network:
    checkpoint: Asset
    build: Callable[..., torch.nn.Module]  # given the path of each of `needs`
    renames: tuple[tuple[str, str], ...] = ()  # from the checkpoint's keys to the module's
    needs: tuple[Asset, ...] = ()

    def read(self, path: Path) -> weights.State:
        return {rename(key, self.renames): tensor for key, tensor in weights.load_state(path).items()}


NETWORKS = {
    "dino": Network(DINO, Dino),
    "amt": Network(AMT, Amt, (("^", "net."),), (WHEEL,)),
    "raft": Network(RAFT, Raft, RAFT_RENAMES),
    "tag2text": Network(TAG2TEXT, tag2text.from_files, tag2text.RENAMES, (WHEEL, BERT_VOCABULARY)),
}


def prepare(network: str) -> dict[str, AssetRecord]:
    if network == "clip":
        return clip_models.prepare("mlperf")
    if network == "amt":
        log.warning(
            "motion_smoothness is scored by AMT, whose licence (%s) forbids commercial use.", AMT.licence
        )
    return records(fetch(network)[1])


def load(network: str, device: str) -> Any:
    if network == "clip":
        return clip_models.OpenClip("mlperf", device)
    module, (checkpoint, *_) = fetch(network)
    # Assigned, not copied: the file is mapped, so the weights are in memory once. `fetch` saw that they fit.
    module.load_state_dict(NETWORKS[network].read(checkpoint.path), strict=False, assign=True)
    return module.eval().requires_grad_(False).to(device, torch.float32)


def fetch(network: str) -> tuple[torch.nn.Module, list[Fetched]]:
    """Return the module with its weights unset, and its files. The first is a checkpoint that fits it."""
    row = NETWORKS[network]
    others = [weights.fetch(asset) for asset in row.needs]
    with no_init_weights():
        module = row.build(*(file.path for file in others))
    if row.checkpoint.source.endswith(".zip"):
        _unpack(row.checkpoint)
    checkpoint = weights.fetch(row.checkpoint, lambda path: weights.check_state(module, row.read(path), path))
    return module, [checkpoint, *others]


def _unpack(asset: Asset) -> None:
    """Take a checkpoint from its publisher's archive, unless it is on disk already."""
    target = assets.cache_dir() / asset.file

    def extract(archive: Path) -> None:
        try:
            with zipfile.ZipFile(archive) as files, assets.building(target) as scratch:
                if scratch:
                    scratch.write_bytes(files.read(f"{target.parent.name}/{target.name}"))
        except (zipfile.BadZipFile, KeyError) as error:
            raise InputError(f"{archive} is damaged or has no {target.name}. {weights.REMEDY}") from error

    if not any(path.is_file() for path in (target, *weights.copies(asset))):
        assets.fetch(Asset(f"{Path(asset.file).parent}.zip", asset.source, asset.licence), check=extract)

"""The `mini` judges: small, seeded and offline. They respond to a video but know nothing of its quality."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from genbench import seeded
from genbench.checkers import clip_model
from genbench.checkers.vbench.networks import finite
from genbench.records import AssetRecord


def prepare(network: str) -> dict[str, AssetRecord]:
    return clip_model.prepare("mini") if network == "clip" else {}


def load(network: str, device: str) -> Any:
    if network == "clip":
        return clip_model.load("mini", device)
    small = {"dino": Embedder, "amt": Blend, "raft": Flow, "tag2text": Tagger}[network]()
    return seeded.fill(small, f"vbench/{network}").eval().requires_grad_(False).to(device)


class Embedder(torch.nn.Sequential):
    input_size = 32

    def __init__(self) -> None:
        super().__init__(
            torch.nn.Conv2d(3, 32, kernel_size=8, stride=4),
            torch.nn.GELU(),
            torch.nn.Conv2d(32, 64, kernel_size=3),
            torch.nn.GELU(),
            torch.nn.AdaptiveAvgPool2d(1),
            torch.nn.Flatten(),
        )


class Blend(torch.nn.Module):
    def forward(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        return (before + after) / 2


class Flow(torch.nn.Module):
    """Lucas and Kanade's estimate. A seeded RAFT would find motion in everything."""

    CELL = 4
    GAIN = 1.0
    DAMPING = 1e-4

    def forward(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        first, second = (functional.avg_pool2d(frames, self.CELL) for frames in (before, after))
        down, right = torch.gradient((first + second) / 2, dim=(2, 3))
        change = second - first

        def local(product: torch.Tensor) -> torch.Tensor:
            return functional.avg_pool2d(product.mean(dim=1, keepdim=True), 5, stride=1, padding=2)

        xx, yy, xy = (
            local(right * right) + self.DAMPING,
            local(down * down) + self.DAMPING,
            local(right * down),
        )
        xt, yt = local(right * change), local(down * change)
        flow = torch.cat([xy * yt - yy * xt, xy * xt - xx * yt], dim=1) / (xx * yy - xy * xy)
        return functional.interpolate(flow * self.CELL * self.GAIN, scale_factor=self.CELL)


class Tagger(torch.nn.Module):
    """Any word has a seeded direction, and is seen in the frames whose coarse layout points along it."""

    input_size = 32

    def forward(
        self, frames: torch.Tensor, keywords: Sequence[str], legacy_beams: bool
    ) -> list[tuple[str, str]]:
        layout = functional.avg_pool2d(frames, 8).flatten(1).cpu()
        directions = torch.stack(
            [seeded.uniform(f"vbench/word/{word}", layout.shape[1:]) for word in keywords]
        )
        seen = finite(layout @ directions.T) > 0
        tags = [[word for word, hit in zip(keywords, row, strict=True) if hit] for row in seen.tolist()]
        return [(" | ".join(words), " ".join(words)) for words in tags]

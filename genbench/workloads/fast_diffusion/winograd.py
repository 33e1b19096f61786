"""3 x 3 convolutions on a CPU with a quarter of the multiplications: Lavin and Gray's F(4 x 4, 3 x 3).

Accelerators' libraries choose such algorithms themselves; oneDNN has none for x86. Rounding errors grow about
tenfold, which only fp32 can afford.
"""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from genbench.workloads.fast_diffusion.kernels import replace_forward

TILE, PATCH = 4, 6  # the side of a square of outputs, and of the inputs that it depends on
POINTS = PATCH**2
LEAST_CHANNELS = 128  # with fewer, the transforms cost more than they save
LEAST_TILES = 32  # likewise: the weights are transformed on each call, as they would take four times the room
TILES_AT_ONCE = 256
FILTER_VALUES_AT_ONCE = 330_000  # input channels times output channels


def _both_axes(rows: list[list[float]]) -> Tensor:
    return torch.kron(torch.tensor(rows, dtype=torch.float32), torch.tensor(rows, dtype=torch.float32))


# Evaluation at 0, 1, -1, 2, -2 and infinity, and interpolation back.
INPUTS = _both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FILTERS = _both_axes([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24**2
OUTPUTS = _both_axes([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def suits(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and (module.kernel_size, module.stride, module.padding) == ((3, 3), (1, 1), (1, 1))
        and (module.dilation, module.groups, module.padding_mode) == ((1, 1), 1, "zeros")
        and min(module.in_channels, module.out_channels) >= LEAST_CHANNELS
        and module.bias is not None
    )


class Scratch:
    """Room that every layer overwrites. Fresh pages from the kernel would cost as much as the arithmetic."""

    def __init__(self) -> None:
        self.rooms: dict[str, Tensor] = {}

    def __call__(self, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        if name not in self.rooms or len(self.rooms[name]) < size:
            self.rooms[name] = torch.empty(size, dtype=torch.float32)
        return self.rooms[name][:size].view(shape)


def install(network: nn.Module) -> None:
    scratch = Scratch()
    for module in filter(suits, network.modules()):
        replace_forward(module, convolve, scratch)


def convolve(scratch: Scratch, layer: Any, images: Tensor) -> Tensor:
    count, channels, height, width = images.shape
    down, across = math.ceil(height / TILE), math.ceil(width / TILE)
    if count * down * across < LEAST_TILES:
        return nn.Conv2d.forward(layer, images)
    filters = layer.weight.permute(0, 2, 3, 1).flatten(1, 2)
    result = images.new_empty(count, down, TILE, across, TILE, layer.out_channels)
    rows, together = max(1, TILES_AT_ONCE // across), max(1, TILES_AT_ONCE // (down * across))
    group = max(1, FILTER_VALUES_AT_ONCE // channels // 16) * 16
    for first, top in product(range(0, count, together), range(0, down, rows)):
        patches = _patches(scratch, images[first : first + together], top, min(top + rows, down), across)
        for low in range(0, layer.out_channels, group):
            chosen = slice(low, low + group)
            target = result[first : first + together, top : top + rows, ..., chosen].permute(2, 4, 0, 1, 3, 5)
            tiles, outputs = patches.shape[1], target.shape[-1]
            weights = scratch("weights", outputs, POINTS, channels)
            torch.bmm(FILTERS.expand(outputs, -1, -1), filters[chosen], out=weights)
            sums = torch.bmm(patches, weights.permute(1, 2, 0), out=scratch("sums", POINTS, tiles, outputs))
            squares = torch.mm(OUTPUTS, sums.flatten(1), out=scratch("squares", TILE**2, tiles * outputs))
            torch.add(squares.view(target.shape), layer.bias[chosen], out=target)
    return result.view(count, down * TILE, across * TILE, -1)[:, :height, :width].permute(0, 3, 1, 2)


def _patches(scratch: Scratch, images: Tensor, top: int, bottom: int, across: int) -> Tensor:
    """Those rows of tiles, transformed: (points, tiles, channels)."""
    count, channels, _, width = images.shape
    start, stop = top * TILE - 1, bottom * TILE + 1
    inside, margin = images[:, :, max(start, 0) : stop].permute(0, 2, 3, 1), max(-start, 0)
    band = scratch("band", count, stop - start, across * TILE + 2, channels).zero_()
    band[:, margin : margin + inside.shape[1], 1 : width + 1] = inside
    windows = band.unfold(1, PATCH, TILE).unfold(2, PATCH, TILE).permute(4, 5, 0, 1, 2, 3)
    patches = scratch("windows", *windows.shape).copy_(windows).view(POINTS, -1)
    return torch.mm(INPUTS, patches, out=scratch("patches", *patches.shape)).view(POINTS, -1, channels)

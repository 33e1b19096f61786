"""Applies the chosen optimisations to loaded networks. It comes before any offloading, which hooks them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from genbench.kernels import attention, fp8
from genbench.kernels.networks import fuse_qkv, repeated_blocks
from genbench.models.diffusion.fast import choice, packed
from genbench.models.diffusion.fast.blocks import Blocks, Traits
from genbench.models.diffusion.fast.runner import Runner

PIECE_ROWS = 256  # for each two threads


def traits(
    blocks: Blocks, networks: Sequence[Any], latent_shape: Sequence[int], config: Mapping[str, Any]
) -> Traits:
    tokens = math.prod(latent_shape[2:]) // 4  # 2 x 2 patches, or a UNet's first halving
    every = [block for network in networks for block in repeated_blocks(network)]
    if not every or not all(map(blocks.can_rewrite, every)):
        return Traits(tokens=tokens, rewritable=False, config=config)
    widest = max((block.attn1 for block in every), key=lambda module: module.inner_dim)
    return Traits(widest.inner_dim, widest.inner_dim // widest.heads, tokens, config=config)


def denoisers(
    blocks: Blocks, networks: Sequence[Any], device: torch.device, active: Collection[str]
) -> Runner:
    settings = blocks.settings
    flash = choice.flash_backend(settings, device) if "flash-attention" in active else None
    runner = Runner(
        keeps_text="text-cache" in active,
        piece_rows=PIECE_ROWS * math.ceil(torch.get_num_threads() / 2) if "token-pieces" in active else None,
        backend=flash or (attention.CUDNN if "cudnn-attention" in active else attention.NATIVE),
        onednn_attention="onednn-attention" in active,
        compiles="compile" in active,
        batch_varies=settings.batch_size > 1,
    )
    for network in networks:
        if "fused-qkv" in active:
            for block in repeated_blocks(network):
                fuse_qkv(block.attn1)
        if "packed-weights" in active:
            for stack in blocks.stacks(network):
                packed.install(stack)
        if settings.dtype == "fp8":
            fp8.quantize(repeated_blocks(network), device)
        if blocks.convolutional:
            _convolutions(network, active)
        if "fused-blocks" in active:
            blocks.rewrite(network, runner, active)
    return runner


def decoder(vae: Any, active: Collection[str]) -> None:
    if "bf16-vae" in active:
        decode = vae.to(torch.bfloat16).decode
        vae.decode = lambda latents, **options: (decode(latents.bfloat16(), **options)[0].float(),)
    _convolutions(vae.decoder, active)


def _convolutions(network: nn.Module, active: Collection[str]) -> None:
    if "channels-last" in active:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                layout = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
                module.weight.data = module.weight.data.to(memory_format=layout)

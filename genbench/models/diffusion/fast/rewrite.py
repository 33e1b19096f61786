"""Applies the chosen optimisations to loaded networks. It comes before any offloading, which hooks them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import nn

from genbench.models.diffusion.fast import devices, fp8, packed
from genbench.models.diffusion.fast.choice import Traits
from genbench.models.diffusion.fast.kernels import Kernels, fuse_qkv
from genbench.models.sdxl import blocks as sdxl
from genbench.models.wan import blocks as wan
from genbench.records import Settings

FAMILIES = {"video": wan, "image": sdxl}
PIECE_ROWS = 256  # for each two threads


def traits(
    settings: Settings, networks: Sequence[Any], latent_shape: Sequence[int], per_token: bool
) -> Traits:
    family = FAMILIES[settings.workload]
    blocks = [block for network in networks for block in family.blocks(network)]
    widest = max((block.attn1 for block in blocks), key=lambda attention: attention.inner_dim)
    return Traits(
        width=widest.inner_dim,
        head_width=widest.inner_dim // widest.heads,
        tokens=math.prod(latent_shape[2:]) // 4,  # 2 x 2 patches, or the UNet's first halving
        usual_blocks=all(map(family.is_usual, blocks)),
        per_token_timesteps=per_token,
    )


def denoisers(
    networks: Sequence[Any], settings: Settings, device: torch.device, active: Collection[str]
) -> Kernels:
    backend = devices.CUDNN if "cudnn-attention" in active else None
    if "flash-attention" in active:
        backend = devices.flash_backend(device, shares_tokens=settings.split()[1] > 1)
    kernels = Kernels(
        keeps_text="text-cache" in active,
        piece_rows=PIECE_ROWS * math.ceil(torch.get_num_threads() / 2) if "token-pieces" in active else None,
        backend=AttentionBackendName(backend) if backend else None,
        onednn_attention="onednn-attention" in active,
        compiles="compile" in active,
        batch_varies=settings.batch_size > 1,
    )
    family = FAMILIES[settings.workload]
    for network in networks:
        blocks = family.blocks(network)
        if "fused-qkv" in active:
            for block in blocks:
                fuse_qkv(block.attn1)
        if "packed-weights" in active:
            for stack in family.stacks(network):
                packed.install(stack)
        if settings.dtype == "fp8":
            fp8.quantise(blocks, device)
        if settings.workload == "image":
            _convolutions(network, active)
            if "fused-blocks" in active:
                sdxl.install(network, kernels)
        elif "fused-blocks" in active:
            wan.install(network, kernels, short_text="short-text" in active)
    return kernels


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

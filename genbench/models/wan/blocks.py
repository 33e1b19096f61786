"""Wan's transformer block, in three parts that lie between its two attentions.

Only those parts are compiled. So no prompt's length enters a graph, and any attention kernel will do.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from genbench.models.diffusion.fast.kernels import (
    Kernels,
    attend_to_text,
    project_qkv,
    replace_forward,
    split_heads,
)

SHIFT, SCALE, GATE = range(3)  # the rows of a modulation


def blocks(network: Any) -> list[Any]:
    return list(network.blocks)


def stacks(network: Any) -> list[Any]:
    """The modules that hold nearly all of the linear layers' work."""
    return [network.blocks]


def is_usual(block: Any) -> bool:
    return block.attn2.add_k_proj is None  # image-to-video models attend to an image too


def install(network: Any, kernels: Kernels, short_text: bool) -> None:
    embedder = network.condition_embedder.text_embedder
    embed = embedder.forward
    text = _Text(kernels)

    def make(caption: Tensor) -> Tensor:
        text.positions = caption.shape[1]
        return embed(without_padding(caption) if short_text else caption)

    embedder.forward = lambda caption: kernels.of_text(embedder, caption, make)
    for block in network.blocks:
        replace_forward(block, _forward, kernels, text)


def without_padding(text: Tensor) -> Tensor:
    """The pipeline pads with zeros, and nothing marks a text's positions. Keep one of them, for all."""
    used = text.any(dim=2).any(dim=0).nonzero()
    return text[:, : int(used[-1]) + 2 if len(used) else 1]


class _Text:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.positions = 0  # before any padding was dropped

    def keys(self, attention: Any, text: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keys, values and bias. To a softmax, n equal keys are one whose score is higher by log n."""
        bias = None
        if dropped := self.positions - text.shape[1]:
            bias = text.new_zeros(1, text.shape[1], dtype=torch.float32)
            bias[0, -1] = math.log(dropped + 1)
        key, value = attention.norm_k(attention.to_k(text)), attention.to_v(text)
        return split_heads(attention, key), split_heads(attention, value), bias


def _forward(
    kernels: Kernels,
    text: _Text,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: tuple[Tensor, Tensor],
) -> Tensor:
    table = block.scale_shift_table + temb.float()
    if table.ndim == 3:  # one timestep for all the tokens
        table = table[:, None]
    first, second = table.chunk(2, dim=2)
    cos, sin = rotary_emb[0][..., 0::2].float(), rotary_emb[1][..., 1::2].float()
    keys = kernels.of_text(block, encoder_hidden_states, partial(text.keys, block.attn2))

    def finish(states: Tensor, attended: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        states, query = kernels.run(_between, block, states, attended, first)
        attended = attend_to_text(query, *keys)
        del query
        return [kernels.run(_after, block, states, attended, second)]

    projected = kernels.by_pieces(partial(kernels.run, _before, block), hidden_states, first, cos, sin)
    attended = kernels.attend(block.attn1, *projected)
    del projected
    return kernels.by_pieces(finish, hidden_states, attended, first, second)[0]


def _before(block: Any, states: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    attention = block.attn1
    query, key, value = project_qkv(attention, _modulated(block.norm1, states, modulation))
    query = _rotated(split_heads(attention, attention.norm_q(query)), cos, sin)
    key = _rotated(split_heads(attention, attention.norm_k(key)), cos, sin)
    return query, key, split_heads(attention, value)


def _between(block: Any, states: Tensor, attended: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
    states = _gated(states, block.attn1.to_out[0](attended), modulation)
    query = block.attn2.to_q(block.norm2(states.float()).to(states.dtype))
    return states, split_heads(block.attn2, block.attn2.norm_q(query))


def _after(block: Any, states: Tensor, attended: Tensor, modulation: Tensor) -> Tensor:
    states = states + block.attn2.to_out[0](attended)
    return _gated(states, block.ffn(_modulated(block.norm3, states, modulation)), modulation)


def _modulated(norm: Any, states: Tensor, modulation: Tensor) -> Tensor:
    shift, scale = modulation[:, :, SHIFT], modulation[:, :, SCALE]
    return torch.addcmul(shift, norm(states.float()), 1 + scale).to(states.dtype)


def _gated(states: Tensor, update: Tensor, modulation: Tensor) -> Tensor:
    return torch.addcmul(states.float(), update.float(), modulation[:, :, GATE]).to(states.dtype)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = states.unflatten(-1, (-1, 2))
    if states.is_cpu and not torch.compiler.is_compiling():  # one pass, but Inductor has no complex kernels
        turned = torch.view_as_complex(pairs.float()) * torch.complex(cos, sin)
        return torch.view_as_real(turned).flatten(-2).to(states.dtype)
    x, y = pairs.unbind(-1)
    halves = (x * cos - y * sin).to(states.dtype), (x * sin + y * cos).to(states.dtype)
    return torch.stack(halves, dim=-1).flatten(-2)

"""The transformer and residual blocks of SDXL's UNet."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from diffusers import Transformer2DModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor

from genbench.models.diffusion.fast.kernels import (
    Kernels,
    attend_to_text,
    project_qkv,
    replace_forward,
    split_heads,
)


def blocks(network: Any) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, BasicTransformerBlock)]


def stacks(network: Any) -> list[Any]:
    """The modules that hold nearly all of the linear layers' work."""
    return [module for module in network.modules() if isinstance(module, Transformer2DModel)]


def is_usual(block: Any) -> bool:
    extras = block.only_cross_attention or block.pos_embed is not None or hasattr(block, "fuser")
    return block.norm_type == "layer_norm" and block.attn2 is not None and not extras


def install(network: Any, kernels: Kernels) -> None:
    for block in blocks(network):
        replace_forward(block, _forward, kernels)
    if kernels.compiles:
        for module in network.modules():
            if isinstance(module, ResnetBlock2D):
                replace_forward(module, kernels.run, ResnetBlock2D.forward)


def _forward(
    kernels: Kernels, block: Any, hidden_states: Tensor, *, encoder_hidden_states: Tensor, **unused: Any
) -> Tensor:
    """The rest are masks and labels, which SDXL's pipeline never sets."""
    keys = kernels.of_text(block, encoder_hidden_states, partial(_keys, block.attn2))
    projected = kernels.by_pieces(partial(kernels.run, _before, block), hidden_states)
    attended = kernels.attend(block.attn1, *projected)
    return kernels.by_pieces(
        lambda *piece: [kernels.run(_after, block, *piece, *keys)], hidden_states, attended
    )[0]


def _keys(attention: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    return split_heads(attention, attention.to_k(text)), split_heads(attention, attention.to_v(text))


def _before(block: Any, states: Tensor) -> Sequence[Tensor]:
    return [split_heads(block.attn1, part) for part in project_qkv(block.attn1, block.norm1(states))]


def _after(block: Any, states: Tensor, attended: Tensor, key: Tensor, value: Tensor) -> Tensor:
    states = states + block.attn1.to_out[0](attended)
    query = split_heads(block.attn2, block.attn2.to_q(block.norm2(states)))
    states = states + block.attn2.to_out[0](attend_to_text(query, key, value))
    return states + block.ff(block.norm3(states))

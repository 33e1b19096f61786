"""diffusers' attention backends, and its Ulysses parallelism. Tensors are (batch, tokens, heads, channels)."""

from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.hooks.context_parallel import apply_context_parallel
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from genbench.errors import first_line

NATIVE, CUDNN, FLASH_2, FLASH_3 = "native", "_native_cudnn", "flash", "_flash_3"


def _processors(network: Any) -> list[Any]:
    processors = (getattr(module, "processor", None) for module in network.modules())
    return [processor for processor in processors if hasattr(processor, "_attention_backend")]


def use_native(network: Any) -> None:
    """Pin PyTorch's attention. Else DIFFUSERS_ATTN_BACKEND, or other code in the process, would choose."""
    for processor in _processors(network):
        processor._attention_backend = AttentionBackendName.NATIVE


def attend(query: Tensor, key: Tensor, value: Tensor, backend: str, module: Any = None) -> Tensor:
    """If ranks share the tokens of the attention `module`, attend to theirs too."""
    shared = getattr(module.processor, "_parallel_config", None) if module else None
    return dispatch_attention_fn(
        query, key, value, backend=AttentionBackendName(backend), parallel_config=shared
    )


def flash_backend(hopper: bool, shares_tokens: bool) -> str | None:
    """Return the newest FlashAttention that is installed and suits the card.

    diffusers' wrapper of version 3 ignores the other ranks, and would attend to this rank's tokens alone.
    """
    if hopper and not shares_tokens and find_spec("flash_attn_interface"):
        return FLASH_3
    return FLASH_2 if find_spec("flash_attn") else None


def unavailable(backend: str, device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Try a backend, and return what is wrong with it. They are often built for another card or PyTorch."""
    noise = torch.randn(3, 2, 300, 2, head_width, generator=torch.Generator().manual_seed(0))
    query, key, value = noise.to(device, dtype).unbind()
    expected = attend(query, key, value, NATIVE)
    try:
        actual = attend(query, key, value, backend)
    except Exception as error:  # each package raises its own
        return f"it fails here: {first_line(error)[:200]}"
    return None if torch.allclose(actual, expected, atol=0.02) else "it disagrees with PyTorch's attention"


def split_tokens(network: Any, mesh: DeviceMesh, device: torch.device) -> None:
    """Do as `enable_parallelism` does. That divides by the number of accelerators, and so fails on a CPU."""
    ulysses = ContextParallelConfig(ulysses_degree=mesh["ulysses"].size(), mesh=mesh)
    config = ParallelConfig(context_parallel_config=ulysses)
    config.setup(dist.get_rank(), dist.get_world_size(), device, mesh=mesh)
    for owner in (network, *_processors(network)):
        owner._parallel_config = config
    apply_context_parallel(network, ulysses, network._cp_plan)

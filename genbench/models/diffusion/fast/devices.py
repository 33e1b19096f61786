"""What this machine can do. Each `no_` function gives the reason why it cannot, or None."""

import os
import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

HOPPER = (9, 0)
CUDNN = "_native_cudnn"


def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for other makers' devices."""
    return (
        torch.cuda.get_device_capability(device)
        if device.type == "cuda" and not torch.version.hip
        else (0, 0)
    )


def first_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # Dynamo wraps the compiler's
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def no_compiler(device: torch.device) -> str | None:
    if device.type in ("cuda", "xpu"):
        if not find_spec("triton"):
            return "Triton is not installed"
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"]
        return None if any(map(shutil.which, names)) else "there is no C compiler, which Triton needs"
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return None if shutil.which(os.environ.get("CXX", usual)) else "there is no C++ compiler"


def no_packing(dtype: torch.dtype) -> str | None:
    if not torch.backends.mkldnn.is_available():
        return "this PyTorch has no oneDNN"
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return "oneDNN has no bf16 for this CPU"
    if dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
        return "oneDNN has no fp16 for this CPU"
    return None


def is_amd_cpu() -> bool:
    listing = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (listing.read_text() if listing.exists() else platform.processor())


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.version.hip) or nvidia_capability(device) >= (8, 0)
    return device.type == "xpu"


def flash_backend(device: torch.device, shares_tokens: bool) -> str | None:
    """diffusers' name for the newest FlashAttention package that is installed and suits the card.

    Its wrapper of version 3 ignores the other ranks, and would attend to this rank's tokens alone.
    """
    if nvidia_capability(device) == HOPPER and not shares_tokens and find_spec("flash_attn_interface"):
        return "_flash_3"
    return "flash" if device.type == "cuda" and find_spec("flash_attn") else None


def no_attention(backend: str, device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Tries it: such kernels are often built for another card or another PyTorch."""
    from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

    noise = torch.randn(3, 2, 300, 2, head_width, generator=torch.Generator().manual_seed(0))
    inputs = noise.to(device, dtype).unbind()
    expected = dispatch_attention_fn(*inputs, backend=AttentionBackendName.NATIVE)
    try:
        found = dispatch_attention_fn(*inputs, backend=AttentionBackendName(backend))
    except Exception as error:  # each package raises its own
        return f"it fails here: {first_line(error)}"
    return None if torch.allclose(found, expected, atol=0.02) else "it disagrees with PyTorch's attention"

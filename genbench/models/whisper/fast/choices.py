"""The optimisations, and where each is on."""

import sysconfig
from pathlib import Path

import torch

from genbench.errors import InputError
from genbench.models.switches import Switches
from genbench.models.whisper.fast import int8
from genbench.names import Dtype
from genbench.records import Settings

STRUCTURAL = ("static-cache", "fused-qkv")  # how the engine is built, so they cannot be turned off
KNOWN = (
    *STRUCTURAL,
    "refill",
    "bf16",
    "onednn-attention",
    "int8-encoder",
    "int8-decoder",
    "int8-cache",
    "compile",
    "cuda-graphs",
)


def choose(settings: Settings, device: torch.device) -> Switches:
    if settings.dtype == "fp8":
        raise InputError("Speech has no fp8. Use --dtype fp16 or bf16, or leave it out.")
    switches = Switches(settings, KNOWN)
    for name in STRUCTURAL:
        if not switches.use(name):
            raise InputError(f"The fast engine cannot run without {name}. Use --engine reference.")
    switches.use("refill")

    cpu = device.type == "cpu"
    kept = f"--dtype {settings.dtype} was given" if settings.dtype_given else None
    no_bf16 = None if cpu and int8.has_bf16() else "this CPU has no bf16 instructions"
    bf16 = switches.use(
        "bf16", None if cpu and settings.dtype == "fp32" else "it replaces fp32 on a CPU", kept or no_bf16
    )
    dtype = "bf16" if bf16 else settings.dtype
    lagging = dtype == "bf16" and not no_bf16 and not torch.cpu._is_amx_tile_supported()
    switches.use(
        "onednn-attention", _no_onednn(device, dtype), None if lagging else "it is for bf16 without AMX"
    )
    no_int8 = int8.unavailable(device)
    compiling = "compile was asked for" if settings.optimisations.get("compile") else None
    int8_encoder = switches.use("int8-encoder", no_int8, kept or compiling)
    switches.use("int8-decoder", no_int8, kept)
    switches.use("int8-cache", no_int8, kept)

    untraceable = "the int8 encoder cannot be compiled" if int8_encoder else None
    switches.use("compile", _no_compiler(device) or untraceable, "it gains little on a CPU" if cpu else None)
    switches.use("cuda-graphs", None if device.type == "cuda" else "it needs CUDA or ROCm")
    return switches


def _no_onednn(device: torch.device, dtype: Dtype) -> str | None:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return "it needs a CPU that oneDNN supports"
    if dtype == "fp32" or (dtype == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return None
    return f"it cannot run in {dtype} here"


def _no_compiler(device: torch.device) -> str | None:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch.utils._triton import has_triton

    if device.type == "mps":
        return "torch.compile is a prototype on MPS"
    if device.type != "cpu" and not has_triton():
        return "Triton is not installed, or does not support this device"
    try:
        get_cpp_compiler()
    except RuntimeError:
        return "there is no C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed"
    return None

"""What kind of device this is."""

import platform
from pathlib import Path

import torch

HOPPER = (9, 0)


def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for other makers' devices."""
    return (
        torch.cuda.get_device_capability(device)
        if device.type == "cuda" and not torch.version.hip
        else (0, 0)
    )


def is_amd_cpu() -> bool:
    listing = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (listing.read_text() if listing.exists() else platform.processor())


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.version.hip) or nvidia_capability(device) >= (8, 0)
    return device.type == "xpu"

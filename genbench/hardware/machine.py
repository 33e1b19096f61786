"""This machine: its record, its devices and what they have used. torch is imported only when needed."""

import gc
import importlib.metadata
import logging
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from genbench.core.errors import InputError, first_line
from genbench.core.records import Accelerator, Machine
from genbench.core.version import __version__
from genbench.hardware import gpus

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

# The libraries that can change an output or a score.
LIBRARIES = (
    "torch",
    "torchvision",
    "torchao",
    "diffusers",
    "transformers",
    "tokenizers",
    "accelerate",
    "openai-whisper",
    "faster-whisper",
    "ctranslate2",
    "peft",
    "mlcommons-loadgen",
    "numpy",
    "pillow",
    "av",
    "soundfile",
    "soxr",
)
OWN_CONTEXT_BYTES = 1_500_000_000  # more than a driver and this process's own context hold before loading


def describe() -> Machine:
    cards = accelerators()
    return Machine(
        host=platform.node(),
        os=platform.platform(),
        cpu=_cpu_name(),
        cores=psutil.cpu_count(logical=False),
        threads=default_threads(),
        memory_bytes=memory_bytes(),
        accelerators=cards,
        backend=torch_build() if cards else None,
        driver=_driver(cards[0].device) if cards else None,
        libraries=libraries(),
    )


def _driver(device: str) -> str | None:
    import torch

    if device == "mps":
        return f"macOS {platform.mac_ver()[0]}"
    if device.startswith("xpu"):
        return torch.xpu.get_device_properties(0).driver_version
    if torch.version.hip:
        return gpus.read("/sys/module/amdgpu/version")
    versions = gpus.ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return versions and versions.split()[0]


def torch_build() -> str:
    """Return what torch was built for, such as "CUDA 13.0" or "the CPU"."""
    import torch

    versions = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda, "XPU": torch.version.xpu}
    builds = (f"{name} {version}" for name, version in versions.items() if version)
    return next(builds, "MPS" if torch.backends.mps.is_built() else "the CPU")


def libraries() -> dict[str, str]:
    versions = {"genbench": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def accelerators() -> list[Accelerator]:
    """Return the devices that torch can use. Where there can be none, this saves the seconds of its import."""
    if "torch" not in sys.modules and not gpus.possible():
        return []
    import torch

    for kind in ("cuda", "xpu"):  # ROCm's devices are "cuda" to torch
        api = getattr(torch, kind)
        if api.is_available():
            cards = [api.get_device_properties(number) for number in range(api.device_count())]
            return [
                Accelerator(device=f"{kind}:{number}", name=card.name, memory_bytes=card.total_memory)
                for number, card in enumerate(cards)
            ]
    if torch.backends.mps.is_available():
        return [Accelerator(device="mps", name=_cpu_name(), memory_bytes=torch.mps.recommended_max_memory())]
    return []


def unusable_gpu(wanted: str | None, machine: Machine) -> str | None:
    """Return a warning if the system has a GPU that torch cannot use, unless the user has chosen the CPU."""
    if machine.accelerators or str(wanted).lower() == "cpu" or gpus.hidden_by():
        return None
    return _unusable_gpu()


@cache
def _unusable_gpu() -> str | None:
    if not (cards := gpus.installed()):
        return None
    build = torch_build()
    return (
        f"PyTorch cannot use this machine's GPU ({cards[0].name}), which leaves only the CPU. "
        f"It was built for {build}.\n{gpus.remedy(cards[0], build)}"
    )


@cache
def _warn_once(warning: str) -> None:
    log.warning("%s\nCheck it with `genbench doctor`, or choose the CPU with --device cpu.\n", warning)


def choose_device(wanted: str | None, machine: Machine) -> str:
    present, unusable = [card.device for card in machine.accelerators], unusable_gpu(wanted, machine)
    if wanted in (None, "auto"):
        if unusable:
            _warn_once(unusable)
        return present[0] if present else "cpu"
    name = re.sub("^(rocm|hip)", "cuda", str(wanted).lower())
    for device in (name, f"{name}:0"):
        if device in (*present, "cpu"):
            return device
    advice = unusable or "If there is an accelerator, `genbench doctor` says why PyTorch does not see it."
    hint = "" if present else f" {advice}"
    raise InputError(f"There is no device {wanted!r} here. Use one of: {', '.join([*present, 'cpu'])}.{hint}")


class Torchrun(NamedTuple):
    processes: int
    here: int  # of them, on this machine


def torchrun() -> Torchrun | None:
    """Return what torchrun has started, if this is one of several of its processes."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        return None
    return Torchrun(int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"]))


def several_machines() -> bool:
    launched = torchrun()
    return launched is not None and launched.processes > launched.here


def rank_devices(first: str, count: int) -> list[str]:
    """Return a device for each of this machine's processes, counting up from `first`."""
    if first == "cpu":
        return [first] * count
    present = [card.device for card in accelerators()]
    chosen = present[present.index(first) :][:count] if first in present else []
    if len(chosen) < count:
        raise InputError(
            f"{count} processes need an accelerator each, and this machine has {len(chosen)} from {first} on. "
            "Lower --workers or --ranks, or add machines with torchrun."
        )
    return chosen


def check_processes(device: str, count: int) -> int:
    """Return how many of a run's processes will be on this machine, or raise if they cannot be started."""
    launched = torchrun() or Torchrun(count, count)
    if launched.processes != count:
        raise InputError(
            f"torchrun started {launched.processes} processes, but --workers times --ranks is {count}. "
            "Make them equal."
        )
    if launched.here > 1:
        rank_devices(device, launched.here)
    return launched.here


def memory_bytes() -> int:
    """Return the host's memory, or a container's limit if that is lower."""
    limits = (
        gpus.read("/sys/fs/cgroup/memory.max"),
        gpus.read("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
    )
    return min(
        [psutil.virtual_memory().total, *(int(limit) for limit in limits if limit and limit.isdigit())]
    )


def default_threads() -> int:
    """Return the threads of a process that sets none: the environment's count, or one for each usable core."""
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        if (count := os.environ.get(name, "")).isdecimal() and int(count):
            return int(count)
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(usable, psutil.cpu_count(logical=False) or usable)


def use_threads(count: int | None) -> None:
    """Set torch's threads for the calling thread, and for those that first use torch after it.

    None restores torch's own choice, and does not import it.
    """
    if count or "torch" in sys.modules:
        import torch

        default = _torch_threads()  # read before it is changed
        torch.set_num_threads(count or default)


@cache
def _torch_threads() -> int:
    import torch

    return torch.get_num_threads()


def _api(device: "str | torch.device") -> Any:
    """Return torch's module for an accelerator, such as torch.cuda, or None for the CPU."""
    if str(device).startswith("cpu"):
        return None
    import torch

    return torch.get_device_module(torch.device(device))


def _gpu_api(device: "str | torch.device") -> Any:
    """Return the module of a device that has memory of its own, which MPS and the CPU do not, or None."""
    return _api(device) if str(device).startswith(("cuda", "xpu")) else None


def synchronise(device: "str | torch.device") -> None:
    """Wait until the device has done all the work that it was given."""
    if api := _gpu_api(device):
        api.synchronize(device)
    elif api := _api(device):
        api.synchronize()


def release(device: "str | torch.device") -> None:
    """Hand back the memory of models that are no longer referenced."""
    gc.collect()
    if api := _api(device):
        api.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA and XPU have a class for it. torch's CPU and MPS allocators raise a plain RuntimeError.
    return isinstance(error, MemoryError) or bool(
        re.search("out of memory|allocate memory", first_line(error))
    )


def other_users(device: "str | torch.device") -> str | None:
    """Return a warning if another process holds memory on the device. Call it before loading anything."""
    if not (api := _gpu_api(device)):
        return None
    try:
        free, total = api.mem_get_info(device)
    except RuntimeError:  # some Intel drivers do not report it
        return None
    if (taken := total - free - api.memory_reserved(device)) < OWN_CONTEXT_BYTES:
        return None
    return (
        f"Another process holds about {taken / 1e9:.0f} GB on {device}, and may slow this run or starve it. "
        "Stop that process, or choose another --device."
    )


def reset_peak(device: "str | torch.device") -> None:
    """Forget the memory that an earlier run in this process used."""
    if api := _gpu_api(device):
        api.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux then resets VmHWM


def peak_device_bytes(device: "str | torch.device") -> int | None:
    return api.max_memory_allocated(device) if (api := _gpu_api(device)) else None


def held_bytes(device: "str | torch.device") -> int:
    """Return the memory that this process holds now: on the device if it has its own, else on the host."""
    return api.memory_allocated(device) if (api := _gpu_api(device)) else psutil.Process().memory_info().rss


def peak_host_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    # Linux's ru_maxrss starts at the parent's size; VmHWM is this process's own.
    if match := re.search(r"VmHWM:\s*(\d+) kB", gpus.read("/proc/self/status") or ""):
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cpu_name() -> str:
    if match := re.search(r"^model name\s*:\s*(.+)$", gpus.read("/proc/cpuinfo") or "", re.MULTILINE):
        return match[1]
    if sys.platform == "darwin":
        return gpus.ask("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    return platform.processor() or platform.machine()

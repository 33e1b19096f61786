"""Whether a model fits this machine's memory and disks, and how."""

import logging
import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from genbench import models, profiles
from genbench.errors import InputError
from genbench.names import Dtype, Offload, TaskName
from genbench.records import Generation, Machine, Needs, Profile
from genbench.store import nearest_existing

log = logging.getLogger(__name__)

GB = 1e9
PROCESS_BYTES = 1.5 * GB  # Python, the libraries and a device context
LAYER_SHARE = 0.1  # of the largest network, on the device at once when layers are offloaded
FRAME_GB_PER_MEGAPIXEL, CLIP_GB_PER_MEGAPIXEL = 5, 0.2
SPARE_DISK_BYTES = 20e6


def default_dtype(profile: Profile, device: str) -> Dtype:
    return "fp32" if device == "cpu" else profile.dtype


def working_gb(generation: Generation) -> float:
    """A guess at one sample's activations, fitted to the figures in Wan's and SDXL's profiles. Speech has none."""
    megapixels = math.prod(generation.size()) / 1e6
    return megapixels * (FRAME_GB_PER_MEGAPIXEL + CLIP_GB_PER_MEGAPIXEL * (generation.frames or 1))


def memory_needed(needs: Needs, dtype: Dtype, offload: Offload, batch_size: int) -> tuple[float, float]:
    """Bytes on the device and on the host. Networks load in 16 bits before any becomes fp8; VAEs are fp32."""
    width = 4 if dtype == "fp32" else 2
    sizes = [count * (4 if name == "vae" else width) for name, count in needs.parameters.items()]
    resident = {"none": sum(sizes), "model": max(sizes), "layers": max(sizes) * LAYER_SHARE}[offload]
    working = needs.working_gb * GB * batch_size * width / 2
    return resident + working + PROCESS_BYTES, PROCESS_BYTES + (0 if offload == "none" else sum(sizes))


def arrange(
    needs: Needs,
    machine: Machine,
    device: str,
    dtype: Dtype,
    offloads: Iterable[Offload],
    batch_sizes: Iterable[int],
    processes: int = 1,
) -> tuple[Offload, int]:
    """The first offload, and the first batch size with it, that fits; else InputError with what is needed."""
    cards = {card.device: card.memory_bytes for card in machine.accelerators}
    shared = device in ("cpu", "mps")  # their memory is the host's, so offloading gains nothing
    room = cards.get(device, machine.memory_bytes) / (processes if shared else 1)
    ways: Iterable[Offload] = ["none"] if shared else offloads
    tried = [(offload, size) for offload in ways for size in batch_sizes]
    for offload, size in tried:
        on_device, on_host = memory_needed(needs, dtype, offload, size)
        if on_device <= room and on_host * processes <= machine.memory_bytes:
            return offload, size
    whole, _ = memory_needed(needs, dtype, "none", tried[-1][1])
    least, host = memory_needed(needs, dtype, *tried[-1])
    offloaded = f" (or {least / GB:.0f} GB with {host / GB:.0f} GB of host memory)" if least < whole else ""
    raise InputError(
        f"needs about {whole / GB:.0f} GB of memory in {dtype}{offloaded}, and {device} has {room / GB:.0f} GB"
    )


def offloads(family: str, wanted: str = "auto") -> list[Offload]:
    return [offload for offload in models.find(family).offloads if wanted in ("auto", offload)]


def fitting_profiles(task: TaskName, machine: Machine, device: str) -> list[str]:
    found = []
    for name in profiles.names(task):
        profile = profiles.load(task, name)
        if not profile.needs.parameters:  # only its model's files can say
            continue
        try:
            arrange(
                profile.needs, machine, device, default_dtype(profile, device), offloads(profile.family), [1]
            )
        except InputError:
            continue
        found.append(name)
    return found


def automatic(task: TaskName, machine: Machine, device: str) -> tuple[str, str]:
    """The name of the profile that `auto` means, and why. It looks at the hardware alone."""
    card = next((card for card in machine.accelerators if card.device == device), None)
    if card and "reference" in fitting_profiles(task, machine, device):
        return "reference", f"{card.name} can run it"
    if card:
        return "mini", f"{card.name} ({card.memory_bytes / GB:.0f} GB) and its host cannot hold reference"
    return "mini", "the device is the CPU" if machine.accelerators else "there is no accelerator"


def choose_profile(task: TaskName, wanted: str, machine: Machine, device: str) -> Profile:
    if wanted != "auto":
        return profiles.load(task, wanted)
    name, why = automatic(task, machine, device)
    others = ", ".join(other for other in fitting_profiles(task, machine, device) if other != name) or "none"
    log.info("Profile %s, because %s. Others that fit in memory: %s.", name, why, others)
    return profiles.load(task, name)


def check_disks(wanted: Iterable[tuple[Path, float, str]]) -> None:
    """Each is a place, the bytes that it will take, and the remedy. Places on one disk add up."""
    taken: dict[int, float] = {}
    for path, size, remedy in wanted:
        base = nearest_existing(path)
        disk = base.stat().st_dev
        taken[disk] = taken.get(disk, SPARE_DISK_BYTES) + size
        if size and taken[disk] > (free := shutil.disk_usage(base).free):
            raise InputError(
                f"This run needs about {in_words(taken[disk])} on the disk that holds {path}, which has "
                f"{in_words(free)} free. Free some space, or {remedy}."
            )


def in_words(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{math.ceil(size / 1e6)} MB"

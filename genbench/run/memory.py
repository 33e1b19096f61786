"""Whether a model fits this machine's memory and disks, and its memory plan.

A plan says where the model's networks are held, and how many samples it makes at once.
"""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from genbench import models
from genbench.core.errors import InputError
from genbench.core.records import Generation, Machine, Needs, Profile, Settings
from genbench.core.store import nearest_existing
from genbench.hardware.machine import check_processes
from genbench.models import profiles
from genbench.models.base import Family, is_denoiser

GB = 1e9
PROCESS_BYTES = 1.5 * GB  # Python, the libraries and a device context
USABLE_SHARE = 0.96  # of a card: the allocator loses the rest between its blocks
LAYER_SHARE = 0.1  # of a denoiser, on the device at once when it passes through block by block
ENCODER_SHARE = 0.3  # the same of a text encoder, whose vocabulary is large
FP8_BYTES = 1.17  # for each of a denoiser's parameters: Wan's, whose layers for the text stay in bf16
BF16_VAE_SHARE = 9.8 / 21.7  # of the memory that decoding takes in fp32, as measured on Wan's
TILED_VAE_SHARE = 0.25  # an estimate: a tile is 7% of a 720p frame, and the whole video is held three times
MAX_SHARE_ON_RETRY = 0.9  # of a plan that ran out of memory; one that saves less would run out too
SMALL_BATCH = 16
FRAME_GB_PER_MEGAPIXEL, CLIP_GB_PER_MEGAPIXEL = 5, 0.2
SPARE_DISK_BYTES = 20e6


@dataclass(frozen=True)
class Footprint:
    device_bytes: float
    host_bytes: float


def shares_host_memory(device: str) -> bool:
    return device in ("cpu", "mps")


def _working_gb(generation: Generation) -> float:
    """Guess one sample's activations, fitted to the figures in Wan's and SDXL's profiles. Speech has none."""
    megapixels = math.prod(generation.size()) / 1e6
    return megapixels * (FRAME_GB_PER_MEGAPIXEL + CLIP_GB_PER_MEGAPIXEL * (generation.frames or 1))


def needs_of(family: Family, profile: Profile) -> Needs:
    """Return the profile's needs, for the model and the size of output that the family has."""
    needs, settings = profile.needs, family.settings
    listed = (
        settings.model == profile.model if settings.model else settings.architecture == profile.architecture
    )
    working_gb, usual = _working_gb(settings.generation), _working_gb(profile.generation)
    if needs.working_gb:
        working_gb = needs.working_gb * (working_gb / usual if usual else 1)
    if not (listed and needs.working_gb):
        working_gb = family.working_gb() or working_gb
    parameters = needs.parameters if listed and needs.parameters else family.parameters()
    # A video's VAE decodes a few frames at a time, so its memory follows the size of a frame.
    vae_gb = (
        needs.vae_gb * math.prod(settings.generation.size()) / max(math.prod(profile.generation.size()), 1)
    )
    return needs.replace(parameters=parameters, working_gb=working_gb, vae_gb=vae_gb)


def footprint(needs: Needs, settings: Settings) -> Footprint:
    """Return the most that one process holds, at the worst of its stages: encoding, denoising and decoding."""
    width = 4 if settings.dtype == "fp32" else 2
    resident, visiting, on_host = 0.0, 0.0, 0.0
    for name, count in needs.parameters.items():
        quantized = settings.dtype == "fp8" and is_denoiser(name)
        loaded = count * (4 if name == "vae" else width)
        size = count * FP8_BYTES if quantized else loaded
        on_host += loaded if quantized or settings.moves(name) else 0
        if not settings.moves(name):
            resident += size
        elif is_denoiser(name):
            visiting = max(visiting, size * (1 if settings.offload == "model" else LAYER_SHARE))
    encoders = [
        count for name, count in needs.parameters.items() if settings.moves(name) and not is_denoiser(name)
    ]
    encoding = max(encoders, default=0) * width * ENCODER_SHARE
    denoising = visiting + needs.working_gb * GB * settings.batch_size * width / 2
    narrow = settings.engine == "fast" and width == 2 and settings.optimisations.get("bf16-vae", True)
    decoding = needs.vae_gb * GB * settings.batch_size
    decoding *= (BF16_VAE_SHARE if narrow else 1) * (TILED_VAE_SHARE if settings.tile_vae else 1)
    return Footprint(PROCESS_BYTES + resident + max(encoding, denoising, decoding), PROCESS_BYTES + on_host)


def plans(wanted: Settings, needs: Needs, exact: bool = False) -> list[Settings]:
    """Return the ways to run that keep what the user has set: the fastest first, or if `exact`, the tiled last."""
    return sorted(_plans(wanted, needs), key=lambda plan: exact and bool(plan.tile_vae))


def _plans(wanted: Settings, needs: Needs) -> Iterator[Settings]:
    shared = shares_host_memory(wanted.device)  # offloading then gains nothing
    chosen = shared or "offload" in wanted.given  # a family is asked only if need be, as it imports torch
    offloads = [wanted.offload] if chosen else models.find(wanted.family).offloads
    resizes = "batch_size" not in wanted.given
    sizes = [
        size
        for size in range(wanted.batch_size, 0, -1)
        if size == wanted.batch_size or (resizes and (size <= SMALL_BATCH or size.bit_count() == 1))
    ]
    for offload in offloads:
        parks = offload == "none" and len(offloads) > 1
        ways = [
            (False, False),
            *[(True, False)] * parks,
            *[(parks, True)] * bool(needs.vae_gb and not shared),
        ]
        for park, tile in ways:
            for size in sizes:
                yield wanted.replace(
                    offload=offload, park_text_encoder=park or None, tile_vae=tile or None, batch_size=size
                )


def room_bytes(machine: Machine, device: str, processes: int = 1) -> float:
    cards = {card.device: card.memory_bytes for card in machine.accelerators}
    whole = cards.get(device, machine.memory_bytes)
    return whole / processes if shares_host_memory(device) else whole * USABLE_SHARE


def taken_bytes(device: str) -> float:
    """Return the memory that is in use on a card now, beyond this process's own."""
    if not device.startswith("cuda"):
        return 0
    import torch

    if not torch.cuda.is_available():
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return max(total - free - torch.cuda.memory_reserved(device) - PROCESS_BYTES, 0)


def fits(needs: Needs, settings: Settings, machine: Machine, processes: int = 1, taken: float = 0) -> bool:
    needed = footprint(needs, settings)
    return (
        needed.device_bytes + taken <= room_bytes(machine, settings.device, processes)
        and needed.host_bytes * processes <= machine.memory_bytes
    )


def fitted(wanted: Settings, needs: Needs, subject: str, machine: Machine, exact: bool = False) -> Settings:
    """Return the first plan that fits, or raise InputError with what `subject` needs."""
    if shares_host_memory(wanted.device) and wanted.offload != "none":
        raise InputError("--offload needs an accelerator with memory of its own. Leave it out.")
    processes, tried = (
        check_processes(wanted.device, wanted.workers * wanted.ranks),
        plans(wanted, needs, exact),
    )
    # Only the fast engine's own choice of batch follows what is free. Asking costs this process a device context.
    follows = needs.max_batch_size and wanted.engine == "fast" and "batch_size" not in wanted.given
    taken = taken_bytes(wanted.device) if follows and wanted.batch_size > 1 and processes == 1 else 0
    for plan in tried:
        if fits(needs, plan, machine, processes, taken if plan.batch_size > 1 else 0):
            return plan
    whole = tried[-1].replace(offload="none", park_text_encoder=None, tile_vae=None)
    least = min((footprint(needs, plan) for plan in tried), key=lambda needed: needed.device_bytes)
    offloaded = f" (or {least.device_bytes / GB:.0f} GB with {least.host_bytes / GB:.0f} GB of host memory)"
    card_gb = footprint(needs, whole.replace(dtype="bf16", batch_size=1)).device_bytes / USABLE_SHARE / GB
    download = f" and {needs.download_gb:g} GB of downloads" if needs.download_gb and wanted.model else ""
    others = ", ".join(fitting_profiles(wanted.workload, machine, wanted.device)) or "none"
    raise InputError(
        f"{subject} needs about {footprint(needs, whole).device_bytes / GB:.0f} GB of memory in {wanted.dtype}"
        f"{offloaded * (least.host_bytes > PROCESS_BYTES)}, and {wanted.device} has room for "
        f"{room_bytes(machine, wanted.device, processes) / GB:.0f} GB. Held whole in 16 bits, it takes an accelerator "
        f"with {card_gb:.0f} GB{download}. Use a larger machine, a smaller --batch-size, or a --profile that fits "
        f"here: {others}."
    )


def fitting_profiles(task: str, machine: Machine, device: str) -> list[str]:
    """Name the shipped profiles that fit. One that does not state its size is left out."""

    def can_run(profile: Profile) -> bool:
        own = {name: getattr(profile, name) for name in ("workload", "family", "model", "generation")}
        wanted = Settings(**own, dtype=profile.dtype_on(device), device=device)
        return any(fits(profile.needs, plan, machine) for plan in plans(wanted, profile.needs))

    shipped = (profiles.load(task, name) for name in profiles.names(task))
    return [profile.name for profile in shipped if profile.needs.parameters and can_run(profile)]


def smaller(
    failed: Settings, needs: Needs, machine: Machine, processes: int = 1, exact: bool = False
) -> Settings | None:
    """Return the plan to try after one that ran out of memory, or None."""
    later = plans(failed, needs, exact)
    limit = MAX_SHARE_ON_RETRY * (footprint(needs, failed).device_bytes - PROCESS_BYTES) + PROCESS_BYTES
    for plan in later[later.index(failed) + 1 :]:
        if footprint(needs, plan).device_bytes <= limit and fits(needs, plan, machine, processes):
            return plan
    return None


def remarks(settings: Settings) -> list[str]:
    tiled = (
        f"The VAE decodes in tiles, as a whole output would not fit on {settings.device}. Blending them changes "
        "the pixels. --offload model may avoid that, and is slower."
    )
    return [tiled] if settings.tile_vae else []


def in_words(settings: Settings) -> str:
    parts = [f"batch {settings.batch_size}"]
    if settings.offload != "none":
        parts.append(f"{settings.offload} offload")
    if settings.park_text_encoder:
        parts.append("the text encoder on the host")
    if settings.tile_vae:
        parts.append("a tiled VAE")
    return ", ".join(parts)


def check_disks(wanted: Iterable[tuple[Path, float, str]]) -> None:
    """Refuse what would fill a disk. Each item is a place, the bytes that it will take, and the remedy."""
    taken: dict[int, float] = {}
    for path, size, remedy in wanted:
        base = nearest_existing(path)
        disk = base.stat().st_dev
        taken[disk] = taken.get(disk, SPARE_DISK_BYTES) + size
        if size and taken[disk] > (free := shutil.disk_usage(base).free):
            raise InputError(
                f"This run needs about {size_in_words(taken[disk])} on the disk that holds {path}, which has "
                f"{size_in_words(free)} free. Free some space, or {remedy}."
            )


def size_in_words(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{math.ceil(size / 1e6)} MB"

"""From options to an estimate of the run that they describe."""

import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch

from genbench import assets, machine, store
from genbench.errors import InputError
from genbench.inputs.datasets import MLPERF_CLIPS, MLPERF_HOURS, PACKED_S
from genbench.models import architectures
from genbench.models.base import TORCH_DTYPES
from genbench.names import Dtype, Offload, Scenario, TaskName
from genbench.options import Options
from genbench.records import FORMAT_VERSION, Generation, Machine, Profile, Record, Sample, Scores, Settings
from genbench.run import fit, plan, resolve, selection
from genbench.run.estimate import passes
from genbench.run.estimate.timing import Clock, Timed, Timer

# MLPerf's sets, which an estimate must not download.
OFFICIAL_SIZES = {"vbench": 248, "coco": 5000, "librispeech": MLPERF_CLIPS}
MLPERF_CLIP_S = MLPERF_HOURS * 3600 / MLPERF_CLIPS
TOKENS_PER_AUDIO_S = 75 / MLPERF_CLIP_S  # in MLPerf's published vLLM runs


class Stage(Record):
    seconds: float  # for each sample
    flops: float
    method: Literal["whole", "operations", "extrapolated"]  # the least direct that a part of it needed
    token_share: float


class Memory(Record):
    fits: bool
    needed_bytes: int  # on the device
    device_bytes: int
    offload: Offload


class Estimate(Record):
    """It has no verdict, performance or accuracy, so nothing that reads a result can accept it."""

    kind: Literal["estimate"] = "estimate"
    format_version: int = FORMAT_VERSION
    workload: TaskName
    profile: str
    scenario: Scenario
    engine: Literal["reference"] = "reference"
    dtype: Dtype
    device: str
    batch_size: int
    threads: int
    generation: Generation
    machine: Machine
    memory: Memory
    stages: dict[str, Stage]
    seconds_per_sample: float
    timed_samples: int
    made_samples: int  # with the warm-up, and those that are made only to be scored
    timed_hours: float
    run_hours: float
    download_bytes: int
    output_bytes: int
    flops_per_s: float
    matmul_flops_per_s: float
    cost: float | None = None
    currency: str | None = None
    notes: list[str]


def estimate(
    name: TaskName,
    options: Options,
    budget_s: float,
    token_share: float | None = None,
    clock: Clock = time.perf_counter,
) -> Estimate:
    here = machine.describe()
    device = machine.choose_device(options.device, here)
    profile = fit.choose_profile(name, options.profile, here, device)
    _check_architecture(profile)
    settings, memory, notes = _fitted(resolve.settings(profile, options, device), profile, options, here)
    family = plan.create_family(settings, profile)
    official = profile.inputs in OFFICIAL_SIZES
    samples = () if official else family.task.inputs(profile.inputs).samples
    order = list(range(OFFICIAL_SIZES[profile.inputs])) if official else selection.order(samples)
    timed = selection.first(order, options.samples or min(profile.samples, len(order)))
    outputs = len(order) if profile.target else len({*timed, *_baseline_samples(profile, len(order))})
    settings = settings.model_copy(update={"batch_size": min(settings.batch_size, len(timed))})

    if family.task.takes_audio:
        windows, tokens = _speech_lengths(settings, [samples[index] for index in timed if samples])
        calls = passes.speech(settings, windows, tokens)
        notes.append(f"The decoder is taken to write {tokens:.0f} tokens for the longest clip of a batch.")
    else:
        calls = getattr(passes, name)(settings, (settings.batch_size, *_latent_shape(family)[1:]))
    machine.use_threads(settings.threads)
    where = torch.device(device)
    if warning := machine.other_users(where):
        notes.append(warning)
    timer = Timer(where, memory.device_bytes, clock)
    stages = _stages(calls, timer.passes(calls, budget_s, token_share), settings.batch_size)
    seconds = sum(stage.seconds for stage in stages.values())
    made = outputs + settings.batch_size
    return Estimate(
        workload=name,
        profile=profile.name,
        scenario=resolve.scenario(name, options),
        dtype=settings.dtype,
        device=device,
        batch_size=settings.batch_size,
        threads=torch.get_num_threads(),
        generation=settings.generation,
        machine=here,
        memory=memory,
        stages=stages,
        seconds_per_sample=seconds,
        timed_samples=len(timed),
        made_samples=made,
        timed_hours=len(timed) * seconds / 3600,
        run_hours=made * seconds / 3600,
        download_bytes=round(profile.needs.download_gb * fit.GB),
        output_bytes=outputs * family.task.output_bytes(),
        flops_per_s=sum(stage.flops for stage in stages.values()) / seconds,
        matmul_flops_per_s=timer.matmul_flops_per_s(TORCH_DTYPES[settings.dtype]),
        notes=notes + _disk_notes(profile, outputs * family.task.output_bytes()),
    )


def _check_architecture(profile: Profile) -> None:
    known = architectures.known(profile.family)
    if profile.architecture not in known:
        raise InputError(
            f"An estimate needs the profile's `architecture` to be one of {', '.join(known)}. Set it there."
        )


def _latent_shape(family: Any) -> tuple[int, ...]:
    """The family reads its VAE's configuration from the model, which here is the architecture's."""
    vae = architectures.find(family.settings.architecture).networks["vae"]
    family.model = SimpleNamespace(config=lambda name: vae.config)
    return family.latent_shape()


def _fitted(
    wanted: Settings, profile: Profile, options: Options, here: Machine
) -> tuple[Settings, Memory, list[str]]:
    """The batch size and offload that a run would choose. What does not fit is estimated as if it did."""
    notes, settings, fits = [], wanted, True
    try:
        settings = resolve.fitted(wanted, profile.needs, f"The {profile.name} profile", options, here)
    except InputError as shortfall:
        fits = False
        notes.append(f"{shortfall} The times are those of this device with enough memory.")
    if settings.offload != "none":
        notes.append(
            f"It fits only with {settings.offload} offload. The copying that this adds is not counted."
        )
    cards = {card.device: card.memory_bytes for card in here.accelerators}
    needed, _ = fit.memory_needed(profile.needs, settings.dtype, settings.offload, settings.batch_size)
    room = cards.get(settings.device, here.memory_bytes)
    return (
        settings,
        Memory(fits=fits, needed_bytes=round(needed), device_bytes=room, offload=settings.offload),
        notes,
    )


def _baseline_samples(profile: Profile, size: int) -> list[int]:
    """A run also makes the samples that its shipped baseline holds."""
    path = assets.bundled(f"results/baselines/{profile.baseline}.json")
    if not profile.baseline or not path.is_file() or Path(profile.inputs).exists():
        return []
    return [index for index in store.read_record(path, Scores).samples if index < size]


def _speech_lengths(settings: Settings, clips: Sequence[Sample]) -> tuple[float, float]:
    """Windows in a clip, and tokens for a batch, which is decoded until its longest transcript ends."""
    from whisper.tokenizer import get_encoding

    most, batch = settings.generation.max_tokens or 1, settings.batch_size
    if not clips:  # MLPerf's are packed, so a batch's longest fills its window
        return 1, min(most, TOKENS_PER_AUDIO_S * (PACKED_S if batch > 1 else MLPERF_CLIP_S))
    lengths: list[float] = []
    for clip in clips:
        windows = max(1, math.ceil((clip.seconds or 0) / PACKED_S))
        tokens = TOKENS_PER_AUDIO_S * (clip.seconds or 0)
        if text := clip.text:  # Whisper does not write in capitals, which take more tokens
            tokens = len(
                get_encoding("multilingual").encode_ordinary(text.lower() if text.isupper() else text)
            )
        lengths += [min(most, tokens / windows + 1)] * windows
    longest = [max(lengths[start : start + batch]) for start in range(0, len(lengths), batch)]
    return len(lengths) / len(clips), statistics.mean(longest)


def _stages(calls: Sequence[passes.Pass], timings: Sequence[Timed], batch_size: int) -> dict[str, Stage]:
    stages = {}
    for name in dict.fromkeys(call.stage for call in calls):
        own = [(call.count, timed) for call, timed in zip(calls, timings, strict=True) if call.stage == name]
        share = min(timed.token_share for _, timed in own)
        stages[name] = Stage(
            seconds=sum(count * timed.seconds for count, timed in own) / batch_size,
            flops=sum(count * timed.flops for count, timed in own) / batch_size,
            method="extrapolated" if share < 1 else "whole" if all(t.whole for _, t in own) else "operations",
            token_share=share,
        )
    return stages


def _disk_notes(profile: Profile, output_bytes: int) -> list[str]:
    from huggingface_hub import constants

    weights = (
        Path(constants.HF_HUB_CACHE),
        profile.needs.download_gb * fit.GB,
        "set HF_HOME to another disk",
    )
    try:
        fit.check_disks([weights, (Path("results"), output_bytes, "name another --output")])
    except InputError as shortfall:
        return [f"If nothing is downloaded yet: {shortfall}"]
    return []

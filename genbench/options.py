"""What a user can ask of a run. The docstrings are the command line's help."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from genbench.names import Dtype, Mode


@dataclass(frozen=True, kw_only=True)
class Limits:
    time_limit: str | None = None
    """Stop cleanly after this long, such as 90s, 45m or 8h. `genbench resume` goes on from there."""
    sample_timeout: str | None = None
    """Give up when no sample finishes for this long. Default: ten times the warm-up, and at least 10m."""


@dataclass(frozen=True, kw_only=True)
class Options:
    samples: int | None = None
    """How many distinct samples to time. With --mode accuracy, how many to score."""
    scenario: str | None = None
    """single-stream, offline, server or multi-stream. Default: single-stream; for speech, offline."""
    mode: Mode = "both"
    """Time, score, or both."""
    profile: str = "auto"
    """A named model, settings, inputs and target, or a TOML file. auto: reference if it fits, else mini."""
    output: Path | None = None
    """The run folder. Default: a new one under results/."""
    baseline: Path | None = None
    """An earlier scored run to gate against."""
    score_later: bool = False
    """Make every output but leave the scoring to `genbench score`, perhaps on another machine."""
    rules: Literal["genbench", "mlperf"] = "genbench"
    """mlperf: LoadGen's official 600 s settings, and a separate accuracy run."""
    model: str | None = None
    """A Hub id or a folder, in place of the profile's."""
    weights: Literal["real", "seeded"] = "real"
    """seeded: the profile's architecture at full size, with no download. Never gated."""
    dtype: Dtype | None = None
    """Default: fp32 on a CPU; on an accelerator bf16 for video, else fp16."""
    device: str | None = None
    """cpu, cuda, cuda:1, xpu or mps. ROCm's devices are named cuda. Default: the first accelerator."""
    batch_size: int | None = None
    """The most samples that one replica works on at once, or that Offline sends an endpoint at once."""
    threads: int | None = None
    """CPU threads for each process. Default: the profile's, else every core."""
    engine: Literal["reference", "fast"] = "reference"
    """reference computes what MLPerf's reference does; fast gives the same quality sooner."""
    optimise: str | None = None
    """For --engine fast: optimisations to demand or forbid, such as compile,no-fused-qkv."""
    sweep: str | None = None
    """Run a grid and name the fastest point that passes, such as "dtype=fp32,bf16 engine=reference,fast"."""
    workers: int = 1
    """Replicas of the model, one per device."""
    endpoint: str | None = None
    """The address of a server to measure, in place of this machine. Its key goes in GENBENCH_API_KEY."""
    dialect: str | None = None
    """Which server's API the endpoint speaks, such as vllm-omni or sglang. Default: the one that it names."""
    poll_interval: float = 0.1
    """Seconds between asking an endpoint whether a video is ready."""
    request_timeout: str | None = None
    """Fail a sample that an endpoint has not finished in this long. Default: five warm-ups, and at least 5m."""
    system: Path | None = None
    """A JSON or TOML file that describes the endpoint's hardware."""
    target_qps: float | None = None
    """Server: queries per second. Default: search for the highest rate that holds the bound."""
    latency_bound: float | None = None
    """Server: the p99 latency to hold, in seconds."""
    samples_per_query: int = 8
    """MultiStream: samples in each query."""


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    prompts: str | None = None
    """A txt, CSV, TSV, JSON or JSON Lines file, or a known set: vbench, coco."""
    steps: int | None = None
    """Denoising steps."""
    guidance: float | None = None
    """The guidance scale. 1 turns guidance off."""
    latent: str | None = None
    """The initial noise: a .pt, .npy or .safetensors file, or seed:N."""
    offload: Literal["auto", "none", "model", "layers"] = "auto"
    """Keep whole networks, or all but one layer, in host memory. auto: only if the device is too small."""
    step_cache: float | None = None
    """Open division: reuse the last step's work when the first block changes by less than this share."""
    ranks: int = 1
    """Processes that share each sample."""
    parallel: Literal["auto", "guidance", "ulysses"] = "auto"
    """How the ranks share it. auto: the two guidance passes first, then the sequence."""


@dataclass(frozen=True, kw_only=True)
class VideoOptions(ImageOptions):
    scorer: Literal["native", "official"] = "native"
    """official runs the unmodified vbench package, in an environment of its own."""
    variant: Literal["reference", "endpoints"] = "reference"
    """Whose VBench to reproduce: that of mlcommons/inference or of mlcommons/endpoints."""


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(Options):
    dataset: str | None = None
    """A folder of audio, a manifest, or the known set librispeech."""
    pack: bool = False
    """Join utterances into clips of up to 30 s, as MLPerf does."""
    language: str | None = None
    """The spoken language's code, such as de. Default: en."""

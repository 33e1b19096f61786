"""What the diffusers families share: their files, a fixed latent, and how the pipeline is loaded."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np
import torch

from genbench import assets, models, profiles, seeded
from genbench.errors import InputError
from genbench.inputs import latents
from genbench.models import files
from genbench.models.base import (
    TORCH_DTYPES,
    Engine,
    Family,
    Placement,
)
from genbench.models.diffusion.engine import PipelineEngine
from genbench.models.listing import Listing
from genbench.names import TaskName
from genbench.records import AssetRecord, Profile, Sample

PIPELINE_FILES = ("*/*.json", "*/*.safetensors", "*/*.txt", "*/*.model")

# From a denoiser's name and this rank's prediction, to both ranks' predictions in their order.
Gather = Callable[[str, torch.Tensor], Sequence[torch.Tensor]]


class Diffusion(Family):
    offloads = ("none", "model", "layers")
    pipeline_name: ClassVar[str] = ""
    networks: ClassVar[dict[str, str]]  # subfolder -> class
    denoisers: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()
    tokenizers: ClassVar[tuple[str, ...]]
    blocks: ClassVar[str] = (
        "genbench.models.diffusion.fast.blocks:Blocks"  # by path, as diffusers imports slowly
    )
    spreads_samples: ClassVar[bool] = False  # whether it takes --ranks, for which it needs `split_guidance`

    @classmethod
    def recognise(cls, model: Listing, task: TaskName, engine: str) -> Profile | None:
        reference = profiles.load(task, "reference")
        named = model.config("model_index.json").get("_class_name") == cls.pipeline_name
        return reference if named and models.find(reference.family) is cls else None

    @abstractmethod
    def latent_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def assemble(self, parts: dict[str, Any]) -> Any:
        """The pipeline, from its networks and tokenizers."""

    @abstractmethod
    def arguments(self, pipeline: Any, texts: list[str], latent: torch.Tensor) -> dict[str, Any]: ...

    @abstractmethod
    def quantise(self, pixels: torch.Tensor) -> torch.Tensor:
        """fp32 from 0 to 1, to uint8 as MLPerf's reference does it."""

    def noise(self, seed: int) -> torch.Tensor:
        return seeded.normal(f"latent/{seed}", self.latent_shape())

    def network_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def split_guidance(self, engine: PipelineEngine, half: int, gather: Gather) -> None:
        """Have this rank make only one of each step's two guidance passes. `half` is 0 or 1."""
        raise NotImplementedError

    def model_files(self) -> files.Files:
        folders = (*self.networks, *self.tokenizers, "scheduler")
        patterns = [pattern.replace("*", folder, 1) for folder in folders for pattern in PIPELINE_FILES]
        required = tuple(name for name in self.networks if name not in self.optional)
        variant = "fp16" if self.settings.dtype == "fp16" else None
        return files.Files("model_index.json", ("model_index.json", *patterns), required, variant)

    def check(self) -> None:
        if self.settings.ranks > 1 and not self.spreads_samples:
            raise InputError(f"{self.settings.family} cannot spread a sample over --ranks. Use --workers.")
        if self.settings.engine == "fast":
            from genbench.models.diffusion.fast import choice

            choice.check(resolve_name(self.blocks)(self.settings))

    def prepare(self) -> dict[str, AssetRecord]:
        kind = self.model.config("model_index.json").get("_class_name")
        if kind != self.pipeline_name:
            raise InputError(f"{self.settings.model} is a {kind}. Name a {self.pipeline_name} with --model.")
        for name, network in self.networks.items():
            encoder = network.startswith("transformers:") and self.model.weights(name)
            if encoder and self.model.config(f"{name}/config.json").get("quantization_config"):
                raise InputError(
                    f"{self.model.folder / name} is quantized, so transformers may download kernels to run it. "
                    "Use a copy that is not, or load it in an --engine of your own."
                )
        sha256 = hashlib.sha256(self.latent.numpy().tobytes()).hexdigest()
        pinned = not Path(self.settings.latent or "").is_file()
        return super().prepare() | {"latent": AssetRecord(sha256=sha256, pinned=pinned)}

    @cached_property
    def latent(self) -> torch.Tensor:
        """The one noise tensor that every sample starts from."""
        source = self.settings.latent or "seed:0"
        if source.startswith("seed:") and source[5:].isdecimal():
            return self.noise(int(source[5:]))
        return latents.read(latent_file(source), self.latent_shape())

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        tokenizer = self._tokenizer(self.tokenizers[0])
        limit = self.generation.text_tokens or tokenizer.model_max_length
        tokens = tokenizer([sample.text for sample in samples], verbose=False).input_ids
        long = [sample.index for sample, ids in zip(samples, tokens, strict=True) if len(ids) > limit]
        if not long:
            return []
        return [
            f"{len(long)} of {len(samples)} prompts are over the model's limit of {limit} tokens (the first is "
            f"number {min(long)}), and it reads only their beginning. Shorten them if the rest matters."
        ]

    def _tokenizer(self, name: str) -> Any:
        from genbench.kernels import networks

        return networks.load_tokenizer(self.model.folder / name)

    def pipeline(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The library's pipeline. Each network goes straight to the device, so the host need not hold all."""
        from genbench.kernels import networks

        parts = {name: self._tokenizer(name) for name in self.tokenizers}
        for name, kind in self.networks.items():
            if not self.model.weights(name):
                continue
            parts[name], missing = networks.load(
                resolve_name(kind),
                self.model.folder / name,
                dtype=self.network_dtype(name, dtype),
                device_map={"": str(device)},
                variant=self.model.variant(name),
            )
            if missing:  # the libraries would fill them with noise
                raise InputError(f"{self.model.folder / name} lacks the weight {missing[0]}. Fetch it again.")
            parts[name].to(device)  # buffers that are computed, not stored, start on the CPU
        pipeline = self.assemble(parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def denoisers_of(self, pipeline: Any) -> dict[str, Any]:
        """Those that this model has, by name."""
        networks = {name: getattr(pipeline, name) for name in self.denoisers}
        return {name: network for name, network in networks.items() if network is not None}

    def load(self, placement: Placement) -> Engine:
        offload = self.settings.offload
        home = placement.device if offload == "none" else torch.device("cpu")
        pipeline = self.pipeline(home, TORCH_DTYPES[self.settings.dtype])
        kind = PipelineEngine
        if self.settings.engine == "fast":
            kind = resolve_name("genbench.models.diffusion.fast.engine:FastEngine")
        engine = kind(self, pipeline, placement)  # first: offloading wraps whatever layers it finds
        if placement.group is not None:
            resolve_name("genbench.models.diffusion.parallel:share")(engine, placement.group)
        if offload == "model":
            pipeline.enable_model_cpu_offload(device=placement.device)
        elif offload == "layers":
            _offload_layers(pipeline, placement.device)
        engine.start()
        return engine

    def stock(self, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
        pipeline = self.pipeline(torch.device("cpu"), torch.float32)
        for sample in samples:
            arguments = self.arguments(pipeline, [sample.text or ""], self.latent.clone())
            pixels = pipeline(**arguments, output_type="np", return_dict=False)[0][0]
            yield self.quantise(torch.from_numpy(pixels)).numpy()


def _offload_layers(pipeline: Any, device: torch.device) -> None:
    """As enable_sequential_cpu_offload does. That renames the CPU "cpu:0", on which accelerate fails."""
    from accelerate import cpu_offload

    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            cpu_offload(part, device, offload_buffers=bool(list(part.parameters(recurse=False))))


def latent_file(source: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    if source == "wan-latent":
        return assets.fetch(assets.official(source)).path
    raise InputError(f"There is no latent file {source}. Give a .pt, .npy or .safetensors file, or seed:N.")

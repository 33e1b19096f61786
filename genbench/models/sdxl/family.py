"""Text to image with SDXL, through diffusers."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from genbench import media
from genbench.errors import InputError
from genbench.metrics.base import Checker
from genbench.metrics.clip import ClipChecker
from genbench.metrics.fid import FidChecker
from genbench.models.diffusion.family import Diffusion
from genbench.records import Judging

VAE_STRIDE = 8


class Image(Diffusion):
    loadgen_name = "stable-diffusion-xl"
    suffix = ".png"
    reference_dtypes = ("fp32", "fp16")
    required = ("width", "height", "steps", "guidance")
    pipeline_name = "StableDiffusionXLPipeline"
    networks: ClassVar = {
        "text_encoder": "transformers:CLIPTextModel",
        "text_encoder_2": "transformers:CLIPTextModelWithProjection",
        "unet": "diffusers:UNet2DConditionModel",
        "vae": "diffusers:AutoencoderKL",
    }
    denoisers = ("unet",)
    tokenizers = ("tokenizer", "tokenizer_2")

    def shape(self) -> tuple[int, ...]:
        return (self.generation.height or 0, self.generation.width or 0, 3)

    def latent_shape(self) -> tuple[int, ...]:
        height, width, _ = self.shape()
        if height % VAE_STRIDE or width % VAE_STRIDE:
            raise InputError(
                f"SDXL cannot make {width} x {height}. Make the sides multiples of {VAE_STRIDE}."
            )
        return (1, 4, height // VAE_STRIDE, width // VAE_STRIDE)

    def noise(self, seed: int) -> torch.Tensor:
        """MLPerf defines its latent by torch's generator."""
        return torch.randn(self.latent_shape(), generator=torch.Generator("cpu").manual_seed(seed))

    def assemble(self, parts: dict[str, Any]) -> Any:
        from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline

        parts["vae"].register_to_config(force_upcast=True)  # the pipeline then decodes fp16 latents in fp32
        scheduler = EulerDiscreteScheduler.from_config(self.model.config("scheduler/scheduler_config.json"))
        return StableDiffusionXLPipeline(**parts, scheduler=scheduler, add_watermarker=False)

    def arguments(self, pipeline: Any, texts: list[str], latent: torch.Tensor) -> dict[str, Any]:
        wanted = self.generation
        return {
            "prompt": texts,
            "negative_prompt": wanted.negative_prompt,
            "width": wanted.width,
            "height": wanted.height,
            "num_inference_steps": wanted.steps,
            "guidance_scale": wanted.guidance,
            "latents": latent.to(pipeline.text_encoder_2.dtype),
        }

    def quantise(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels * 255).round().to(torch.uint8)

    def output_bytes(self) -> int:
        return int(np.prod(self.shape())) * 3 // 4 + 16384  # a PNG, and its features for the FID

    def save(self, data: Any, path: Path) -> None:
        media.write_image(path, data)

    def read(self, path: Path) -> np.ndarray:
        return np.asarray(media.read_image(path))

    def checkers(self, judging: Judging) -> list[Checker]:
        return [FidChecker(judging.judges), ClipChecker(judging.judges)]

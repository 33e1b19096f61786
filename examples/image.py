"""An image engine on a diffusers pipeline.

genbench image --engine examples/image.py:load --model stabilityai/sdxl-turbo --prompts shots.csv --steps 4
"""

from collections.abc import Callable

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from genbench import EngineRequest, EngineSettings


def load(settings: EngineSettings) -> Callable[[list[EngineRequest]], list[Image.Image]]:
    pipeline = DiffusionPipeline.from_pretrained(settings.model, dtype=settings.torch_dtype)
    pipeline.to(settings.device).set_progress_bar_config(disable=True)

    def generate(requests: list[EngineRequest]) -> list[Image.Image]:
        return pipeline(
            [request.prompt for request in requests],
            generator=[torch.Generator("cpu").manual_seed(request.seed) for request in requests],
            width=settings.width,
            height=settings.height,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance,
        ).images

    return generate

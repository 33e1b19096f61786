"""A video engine on a diffusers pipeline.

genbench video --engine examples/video.py:load --profile wan2.1-1.3b --prompts shots.csv
"""

from collections.abc import Callable

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from genbench import EngineRequest, EngineSettings


def load(settings: EngineSettings) -> Callable[[list[EngineRequest]], list[list[Image.Image]]]:
    pipeline = DiffusionPipeline.from_pretrained(settings.model, dtype=settings.torch_dtype)
    pipeline.to(settings.device).set_progress_bar_config(disable=True)

    def generate(requests: list[EngineRequest]) -> list[list[Image.Image]]:
        return pipeline(
            [request.prompt for request in requests],
            generator=[torch.Generator("cpu").manual_seed(request.seed) for request in requests],
            width=settings.width,
            height=settings.height,
            num_frames=settings.frames,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance,
            output_type="pil",
        ).frames

    return generate

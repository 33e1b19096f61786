"""The smallest server that genbench can measure: one route, and no model list.

MODEL=stabilityai/sdxl-turbo uvicorn server:app --app-dir examples
genbench image --endpoint http://127.0.0.1:8000 --model sdxl-turbo --steps 4
"""

import base64
import io
import os
import threading

import torch
from diffusers import DiffusionPipeline
from fastapi import FastAPI
from pydantic import BaseModel

device = torch.accelerator.current_accelerator(check_available=True)
pipeline = DiffusionPipeline.from_pretrained(os.environ["MODEL"], dtype=torch.bfloat16 if device else None)
pipeline.to(device).set_progress_bar_config(disable=True)
app, one_at_a_time = FastAPI(), threading.Lock()


class Request(BaseModel):
    prompt: str
    size: str
    seed: int
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    negative_prompt: str | None = None


@app.post("/v1/images/generations")
def generate(request: Request) -> dict:
    width, height = map(int, request.size.split("x"))
    arguments = request.model_dump(exclude={"size", "seed"}, exclude_none=True)
    generator = torch.Generator("cpu").manual_seed(request.seed)
    with one_at_a_time:
        image = pipeline(**arguments, width=width, height=height, generator=generator).images[0]
    image.save(file := io.BytesIO(), "PNG")
    return {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}

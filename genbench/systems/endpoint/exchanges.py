"""The requests that make one output. Nothing is decoded here but the reply's envelope."""

import asyncio
import base64
import io
import math
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from genbench.inputs.audio import SAMPLE_RATE_HZ
from genbench.models.base import Request
from genbench.records import Settings
from genbench.systems.endpoint.client import SMALL_REPLY_BYTES, Client, Failure, Reply, complaint
from genbench.systems.endpoint.dialects import Route
from genbench.tasks import TASKS

BYTES_PER_PIXEL = 6  # twice the raw pixels: room for a lossless file with alpha, in base64
ENDED_BADLY = ("failed", "cancelled", "canceled", "deleted", "expired", "error")
TIME_HEADERS = {"inference": "x-inference-time-s", "encoding": "x-encoding-time-s"}
SHORTEST_SECRET = 16  # a shorter key may be a word that was really spoken


class _Job(BaseModel):
    id: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:=-]{0,499}$")  # it becomes part of a path
    status: str
    error: Any = None
    inference_time_s: float | None = None


class _Image(BaseModel):
    b64_json: str


class _Images(BaseModel):
    data: list[_Image] = Field(min_length=1, max_length=1)
    inference_time_s: float | None = None


class _Transcript(BaseModel):
    text: str


@dataclass
class Made:
    data: bytes | str
    claimed_s: dict[str, float] = field(default_factory=dict)  # by stage, where the server says
    tokens: int | None = None


class Exchanges:
    def __init__(self, client: Client, settings: Settings, route: Route, model: str) -> None:
        self.client, self.settings, self.route = client, settings, route
        self.fields = {"model": model} | route.fields(settings)
        wanted = settings.generation
        pixels = (wanted.frames or 1) * (wanted.width or 0) * (wanted.height or 0)
        self.limit = SMALL_REPLY_BYTES + BYTES_PER_PIXEL * pixels
        self.task = TASKS[settings.workload]
        if self.task.takes_audio:
            from whisper.tokenizer import get_encoding

            self.tokenizer = get_encoding("multilingual")

    async def make(self, request: Request, leave: Callable[[str], None]) -> Made:
        """`leave` is told the path of anything that now lies on the server and should be deleted."""
        if self.task.takes_audio:
            return await self._transcript(request)
        reply = await self._post({"prompt": request.sample.text})
        if self.route.job:
            return await self._finished_job(reply.parse(_Job), leave)
        if self.task.media_type == "video":
            return Made(reply.body, _claimed(reply))
        images = reply.parse(_Images)
        try:
            data = base64.b64decode(images.data[0].b64_json, validate=True)
        except ValueError:
            raise Failure("sent a malformed reply (b64_json is not base64)") from None
        return Made(data, _claimed(reply, images.inference_time_s))

    async def _post(self, more: dict[str, Any], file: bytes | None = None) -> Reply:
        fields, limit = self.fields | more, SMALL_REPLY_BYTES if self.route.job else self.limit
        if not self.route.multipart:
            return await self.client.request("POST", self.route.path, limit, json=fields)
        parts: dict[str, Any] = {name: (None, str(value)) for name, value in fields.items()}
        if file is not None:
            parts["file"] = ("audio.wav", file, "audio/wav")
        return await self.client.request("POST", self.route.path, limit, files=parts)

    async def _finished_job(self, job: _Job, leave: Callable[[str], None]) -> Made:
        leave(path := f"videos/{job.id}")
        asked = time.perf_counter()
        while job.status != "completed":
            if job.status in ENDED_BADLY:
                why = self.client.quote(complaint(job.error)) or "no reason given"
                raise Failure(f"ended the job as {job.status} ({why})")
            await asyncio.sleep(asked + self.settings.poll_s - time.perf_counter())
            asked = time.perf_counter()
            job = (await self.client.request("GET", path)).parse(_Job)
        reply = await self.client.request("GET", f"{path}/content", self.limit)
        return Made(reply.body, _claimed(reply, job.inference_time_s))

    async def _transcript(self, request: Request) -> Made:
        """Window by window, as a local run hears it: servers refuse longer audio, or each cut it their own way."""
        texts, claimed = [], dict[str, float]()
        for window in request.audio:
            reply = await self._post({}, _wav(window))
            texts.append(reply.parse(_Transcript).text.strip())
            claimed = {stage: claimed.get(stage, 0) + took for stage, took in _claimed(reply).items()}
        # No server reports its tokens. Each window's count has its end token, as a local run's does.
        tokens = sum(len(self.tokenizer.encode_ordinary(f" {text}".rstrip())) + 1 for text in texts)
        text = " ".join(filter(None, texts))
        secret = len(self.client.key or "") >= SHORTEST_SECRET
        return Made(self.client.redact(text) if secret else text, claimed, tokens)


def _claimed(reply: Reply, inference_s: float | None = None) -> dict[str, float]:
    said = {stage: reply.headers.get(header) for stage, header in TIME_HEADERS.items()}
    found = {}
    for stage, value in (said | {"inference": said["inference"] or inference_s}).items():
        try:
            seconds = float(value or "")
        except ValueError:
            continue
        if 0 <= seconds < math.inf:
            found[stage] = seconds
    return found


def _wav(samples: np.ndarray) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, samples.itemsize, SAMPLE_RATE_HZ, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()

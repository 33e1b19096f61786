"""A route of a server's API: what is sent to it for one sample, and how its replies become an output."""

import asyncio
import base64
import io
import math
import mimetypes
import time
import wave
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from genbench import tasks
from genbench.core.errors import InputError, RunError
from genbench.core.records import Sample, Settings
from genbench.models.base import Output
from genbench.systems.base import Job
from genbench.systems.endpoint.client import SMALL_REPLY_BYTES, Client, Failure, Reply, Unserved, complaint
from genbench.tasks.audio import SAMPLE_RATE_HZ

T = TypeVar("T")

# The fields of Generation, as the servers name them. Width and height go together, as `size`.
WIRE_NAMES = {
    "frames": "num_frames",
    "fps": "fps",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "guidance_2": "guidance_scale_2",
    "boundary_ratio": "boundary_ratio",
    "flow_shift": "flow_shift",
    "text_tokens": "max_sequence_length",
    "negative_prompt": "negative_prompt",
    "language": "language",
    "voice": "voice",
    "max_tokens": "max_completion_tokens",
    "suppress_non_speech": "suppress_non_speech",
    "beam_size": "beam_size",
}
BYTES_PER_PIXEL = 6  # twice the raw pixels: room for a lossless file with alpha, in base64
ENDED_BADLY = ("failed", "cancelled", "canceled", "deleted", "expired", "error")
TIME_HEADERS = {"inference": "x-inference-time-s", "encoding": "x-encoding-time-s"}
SHORTEST_SECRET = 16  # a shorter key may be a word that was really spoken
ID_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.:=-]{0,499}$"  # a job's id becomes part of a path

Tidying = list[Callable[[], Awaitable[Reply]]]  # requests that are sent once the sample's clock has stopped


def parameters(settings: Settings, sample: Sample | None = None) -> dict[str, Any]:
    """Return the settings and inputs that a sample has a value for. A row's own replace the run's."""
    own = tasks.create(settings).parameters(sample or Sample(index=0), settings.seed)
    return {name: one for name, one in (settings.generation.model_dump() | own).items() if one is not None}


def refuse_others(settings: Settings, sendable: Collection[str]) -> None:
    """Raise InputError if the run has a setting besides these, its size and its seed."""
    known = {*sendable, "width", "height", "seed"}
    if others := settings.generation.model_dump(exclude=known, exclude_defaults=True):
        raise InputError(
            f"This server cannot be sent {', '.join(others)}. Set that on the server, and leave it out here."
        )


@dataclass(frozen=True)
class Route:
    path: str
    exchange: "type[Exchange]"
    multipart: bool = False  # it takes a form even when there is no file to send
    takes_image: bool = False  # a first frame, as the file input_reference
    constants: dict[str, Any] = field(default_factory=dict)  # settings for which genbench has no option
    fixed: dict[str, Any] = field(default_factory=dict)  # further fields of every request
    lacks: tuple[str, ...] = ()  # the settings that it has no field for, or whose field it ignores
    flags: dict[str, str] = field(default_factory=dict)  # of those, the ones that the server is started with
    nested: tuple[str, ...] = ()  # the settings that go inside extra_params
    implied: dict[str, Any] = field(default_factory=dict)  # values that are asked for by leaving them out
    # Fields that follow from the settings.
    derived: Callable[[Settings], dict[str, Any]] = lambda settings: {}
    has_true_cfg: bool = False  # whether it takes some models' guidance only as true_cfg_scale

    def suited(self, settings: Settings) -> "Route":
        """Return the route as it is for a run with these settings."""
        return self

    def wanted(self, settings: Settings, sample: Sample | None = None) -> dict[str, Any]:
        """Return all that decides an output besides the model and the input, under the servers' names."""
        given = parameters(settings, sample)
        wanted = {wire: given[name] for name, wire in WIRE_NAMES.items() if name in given}
        if wanted.get("beam_size") == 1:  # what every server does unasked
            del wanted["beam_size"]
        if settings.true_cfg and "guidance" in given:
            wanted["true_cfg_scale"] = given["guidance"]
            wanted.setdefault("negative_prompt", " ")  # with none, the negative pass is skipped at any scale
        wanted |= given.get("set", {}) | self.constants  # `set` has further arguments, such as true_cfg_scale
        if "width" in given:
            wanted["size"] = f"{given['width']}x{given['height']}"
        return wanted | ({"seed": given["seed"]} if "seed" in given else {})

    def fields(self, settings: Settings, sample: Sample | None = None) -> dict[str, Any]:
        """Return those of the wanted settings that this route takes, as the fields of a request."""
        sent = {
            name: value
            for name, value in self.wanted(settings, sample).items()
            if name not in self.lacks and self.implied.get(name) != value
        }
        extra = {name: sent.pop(name) for name in self.nested if name in sent}
        return sent | self.fixed | self.derived(settings) | ({"extra_params": extra} if extra else {})


@dataclass
class Exchange(ABC):
    """The requests that make one output. Nothing is decoded here but the reply's envelope."""

    polls: ClassVar[bool] = False  # whether the server answers with a job, which is then polled
    remarks: ClassVar[tuple[str, ...]] = ()  # on how its figures are found, for a run's deviations

    client: Client
    settings: Settings
    route: Route
    model: str  # as the server names it
    stated: dict[str, Any]  # the settings that the server says it runs with

    @abstractmethod
    async def make(self, job: Job, tidying: Tidying) -> Output:
        """Return the job's output, with the stages_s that the server claims, or raise Failure."""

    def for_keeping(self, output: Output) -> Output:
        """Return the output as the run folder may hold it. The sample's clock has stopped by then."""
        return output

    async def post(self, sample: Sample, limit: int, files: dict[str, Any], **inputs: Any) -> Reply:
        fields = {"model": self.model} | self.route.fields(self.settings, sample) | inputs
        if not self.route.multipart and not files:
            return await self.client.request("POST", self.route.path, limit, json=fields)
        parts = {name: (None, str(value)) for name, value in fields.items()}
        return await self.client.request("POST", self.route.path, limit, files=parts | files)

    async def post_prompt(self, sample: Sample, limit: int) -> Reply:
        files = {}
        if image := sample.file("image"):
            name = f"image{Path(image).suffix.lower()}"
            files["input_reference"] = (name, await read_input(image), mimetypes.guess_type(name)[0])
        return await self.post(sample, limit, files, prompt=sample.prompt)

    async def poll(
        self, path: str, ended: Callable[[Reply], T | None], limit: int, first: Reply | None = None
    ) -> T:
        """Ask at every poll interval, until `ended` finds something in the reply."""
        asked = time.perf_counter()
        reply = first or await self.client.request("GET", path, limit)
        while (found := ended(reply)) is None:
            await asyncio.sleep(asked + self.settings.poll_s - time.perf_counter())
            asked = time.perf_counter()
            reply = await self.client.request("GET", path, limit)
        return found

    def file_bytes(self, sample: Sample) -> int:
        """Return the most that a reply with the sample's pixels may hold."""
        wanted = self.settings.generation
        return SMALL_REPLY_BYTES + BYTES_PER_PIXEL * (wanted.frames or 1) * math.prod(wanted.size(sample))


class FileExchange(Exchange):
    """The reply to a prompt is the output's file."""

    async def make(self, job: Job, tidying: Tidying) -> Output:
        reply = await self.post_prompt(sample := job.request.sample, self.file_bytes(sample))
        return Output(reply.body, stages_s=_claimed(reply))


class _Job(BaseModel):
    id: str = Field(pattern=ID_PATTERN)
    status: str
    error: Any = None
    inference_time_s: float | None = None


class JobExchange(Exchange):
    """The reply to a prompt is a job, whose content is the output's file once it is completed."""

    polls = True

    async def make(self, job: Job, tidying: Tidying) -> Output:
        queued = await self.post_prompt(sample := job.request.sample, SMALL_REPLY_BYTES)
        path = f"{self.route.path}/{queued.parse(_Job).id}"
        tidying.append(partial(self.client.request, "DELETE", path))
        completed = await self.poll(path, self._completed, SMALL_REPLY_BYTES, queued)
        reply = await self.client.request("GET", f"{path}/content", self.file_bytes(sample))
        return Output(reply.body, stages_s=_claimed(reply, completed.inference_time_s))

    def _completed(self, reply: Reply) -> _Job | None:
        if (job := reply.parse(_Job)).status in ENDED_BADLY:
            raise Unserved(f"ended the job as {job.status}", said=self.client.quote(complaint(job.error)))
        return job if job.status == "completed" else None


class _Image(BaseModel):
    b64_json: str


class _Images(BaseModel):
    data: list[_Image] = Field(min_length=1, max_length=1)
    inference_time_s: float | None = None


class ImageExchange(Exchange):
    """The reply to a prompt holds the output's file in base64."""

    async def make(self, job: Job, tidying: Tidying) -> Output:
        reply = await self.post_prompt(sample := job.request.sample, self.file_bytes(sample))
        images = reply.parse(_Images)
        try:
            data = base64.b64decode(images.data[0].b64_json, validate=True)
        except ValueError:
            raise Failure("sent a malformed reply (b64_json is not base64)") from None
        return Output(data, stages_s=_claimed(reply, images.inference_time_s))


class _Transcript(BaseModel):
    text: str


@dataclass
class TranscriptExchange(Exchange):
    """Audio goes window by window, as in a local run: servers refuse longer audio, or cut it their own way."""

    remarks = ("tokens: counted by tokenising the transcripts again",)  # no server reports them

    def __post_init__(self) -> None:
        from whisper.tokenizer import get_encoding

        self.tokenizer = get_encoding("multilingual")
        self.max_tokens = (self.stated | self.route.fields(self.settings)).get("max_completion_tokens")

    async def make(self, job: Job, tidying: Tidying) -> Output:
        texts, claimed = [], Counter[str]()
        for window in job.request.audio:
            files = {"file": ("audio.wav", _wav(window), "audio/wav")}
            reply = await self.post(job.request.sample, SMALL_REPLY_BYTES, files)
            texts.append(reply.parse(_Transcript).text.strip())
            claimed.update(_claimed(reply))
        # Each window's count has its end token, as a local run's does.
        counts = [len(self.tokenizer.encode_ordinary(f" {text}".rstrip())) + 1 for text in texts]
        cut_off = isinstance(self.max_tokens, int) and max(counts) >= self.max_tokens
        text = " ".join(filter(None, texts))
        if len(self.client.key or "") >= SHORTEST_SECRET:
            text = self.client.redact(text)
        return Output(text, tokens=sum(counts), stages_s=dict(claimed), cut_off=cut_off)


async def read_input(path: str) -> bytes:
    """Return an input's file as it is: decoding and resizing it is the server's work."""
    try:
        return await asyncio.to_thread(Path(path).read_bytes)
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Put it back.") from None


def _claimed(reply: Reply, inference_s: float | None = None) -> dict[str, float]:
    """Return the seconds that the server says each stage took, in its headers or else as `inference_s`."""
    said = {stage: reply.headers.get(header) for stage, header in TIME_HEADERS.items()}
    found = {}
    for stage, value in (said | {"inference": said["inference"] or inference_s}).items():
        with suppress(ValueError):
            if 0 <= (seconds := float(value or "")) < math.inf:
                found[stage] = seconds
    return found


def _wav(samples: np.ndarray) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, samples.itemsize, SAMPLE_RATE_HZ, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()

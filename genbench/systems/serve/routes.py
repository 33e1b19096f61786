"""The routes of each task that can be served."""

import asyncio
import base64
import json
import shutil
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import UploadFile

from genbench.core.errors import InputError
from genbench.core.records import Media, Sample
from genbench.models import base
from genbench.systems.serve.model_queue import ApiError, Made, ModelQueue, Prepare
from genbench.tasks import audio

PROMPT_CHARACTERS = 32_000
AUDIO_MINUTES = 30  # a small compressed file can hold hours
FORM_FIELDS = 32
STORED_BYTES = 1 << 30  # of finished jobs
UPLOAD_PATHS = ("/v1/audio/transcriptions",)


@asynccontextmanager
async def _fields(request: Request) -> AsyncIterator[dict[str, Any]]:
    """Yield the fields of a JSON body or a form. OpenAI's client posts videos as a form, and most others as JSON."""
    if request.headers.get("content-type", "").lower().startswith(("multipart/", "application/x-www-form")):
        async with request.form(max_files=1, max_fields=FORM_FIELDS) as form:
            yield dict(form)
        return
    try:
        fields = json.loads(await request.body())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object or a form.", "invalid_body")
    yield fields


def _invalid(name: str, rule: str) -> ApiError:
    return ApiError(400, f"{name} {rule}.", "invalid_value", name)


async def _prompt(request: Request, queue: ModelQueue, name: str = "prompt") -> str:
    async with _fields(request) as fields:
        prompt = fields.pop(name, None)
        if not isinstance(prompt, str) or not prompt.strip() or len(prompt) > PROMPT_CHARACTERS:
            raise _invalid(name, f"must be text of 1 to {PROMPT_CHARACTERS:,} characters")
        queue.check(fields)
    return prompt.encode(errors="replace").decode()  # JSON can hold half a surrogate pair


def _prompted(prompt: str) -> Prepare:
    return lambda blank: base.Request(blank.with_inputs(prompt=prompt))


async def _blocking(request: Request, queue: ModelQueue, prepare: Prepare) -> Made:
    async def wanted() -> bool:
        return not await request.is_disconnected()

    try:
        return await queue.admit(prepare, wanted)
    except asyncio.CancelledError:  # by uvicorn, which would print a traceback for each
        raise ApiError(503, "The server is shutting down.", "shutting_down") from None


def _image_routes(app: FastAPI, queue: ModelQueue) -> None:
    queue.fixed |= {"response_format": "b64_json", "output_format": "png", "quality": "auto"}

    @app.post("/v1/images/generations")
    async def generate(request: Request) -> Response:
        made = await _blocking(request, queue, _prompted(await _prompt(request, queue)))
        reply = {"created": int(time.time()), "data": [{"b64_json": base64.b64encode(made.data).decode()}]}
        return JSONResponse(reply | {"output_format": "png"}, headers=made.headers())


def _speech_routes(app: FastAPI, queue: ModelQueue) -> None:
    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        async with _fields(request) as fields:
            upload, shape = fields.pop("file", None), fields.pop("response_format", "json")
            if not isinstance(upload, UploadFile):
                raise _invalid("file", "must be an uploaded audio file")
            if shape not in ("json", "text"):
                raise _invalid("response_format", "must be json or text")
            queue.check(fields)
            made = await _blocking(request, queue, partial(_heard, queue.family, upload))
        if shape == "text":
            return PlainTextResponse(made.data, headers=made.headers())
        return JSONResponse({"text": made.data.decode()}, headers=made.headers())


def _voice_routes(app: FastAPI, queue: ModelQueue) -> None:
    # OpenAI's client always names a voice, so the model's own has a name too.
    queue.fixed = {
        "voice": "default",
        "response_format": "wav",
        "stream_format": "audio",
        "speed": 1,
    } | queue.fixed

    @app.post("/v1/audio/speech")
    async def speak(request: Request) -> Response:
        made = await _blocking(request, queue, _prompted(await _prompt(request, queue, "input")))
        return Response(made.data, headers=made.headers(), media_type="audio/wav")


def _heard(family: base.Family, upload: UploadFile, blank: Sample) -> base.Request:
    with tempfile.TemporaryDirectory(prefix="genbench-") as scratch:
        with (path := Path(scratch) / "audio").open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        try:
            frames = 0
            for block in audio.decode(path):
                if (frames := frames + len(block)) > AUDIO_MINUTES * 60 * audio.SAMPLE_RATE_HZ:
                    raise InputError(f"The audio is over the limit of {AUDIO_MINUTES} minutes. Split it.")
            return family.request(blank.model_copy(update={"media": {"audio": Media(files=(str(path),))}}))
        except InputError as error:
            raise ApiError(400, str(error).replace(str(path), "file"), "invalid_value", "file") from None


@dataclass
class _Video:
    """A job, with the fields that OpenAI's has, and its output."""

    prompt: str
    id: str = field(default_factory=lambda: f"video_{uuid.uuid4().hex}")
    status: str = "queued"
    created_at: int = field(default_factory=lambda: int(time.time()))
    completed_at: int | None = None
    error: dict[str, str] | None = None
    made: Made | None = None


class _Videos:
    """The jobs' routes. A finished job is held in memory until it is deleted, or newer ones need the room."""

    def __init__(self, queue: ModelQueue) -> None:
        self.queue = queue
        self.known: dict[str, _Video] = {}  # oldest first

    async def create(self, request: Request) -> Response:
        job = _Video(await _prompt(request, self.queue))

        async def wanted() -> bool:
            job.status = "in_progress"
            return job.id in self.known

        self.queue.admit(_prompted(job.prompt), wanted).add_done_callback(partial(self._end, job))
        self.known[job.id] = job
        return JSONResponse(self._describe(job))

    async def listing(self, after: str | None = None) -> Response:
        """List them all on one page, newest first."""
        names = list(self.known)
        names = names[: names.index(self._find(after).id)] if after else names
        data = [self._describe(self.known[name]) for name in reversed(names)]
        return JSONResponse({"object": "list", "data": data, "has_more": False})

    async def poll(self, name: str) -> Response:
        return JSONResponse(self._describe(self._find(name)))

    async def content(self, name: str, variant: str = "video") -> Response:
        if variant != "video":
            raise ApiError(400, "The only variant is video.", "unsupported_value", "variant")
        if (job := self._find(name)).made is None:
            raise ApiError(400, f"The video's status is {job.status}, not completed.", "video_not_ready")
        return _mp4(job.made)

    async def delete(self, name: str) -> Response:
        del self.known[self._find(name).id]
        return JSONResponse({"id": name, "object": "video.deleted", "deleted": True})

    def _find(self, name: str) -> _Video:
        if name not in self.known:
            raise ApiError(404, "There is no such video. It may have been deleted.", "video_not_found")
        return self.known[name]

    def _describe(self, job: _Video) -> dict[str, Any]:
        return {name: value for name, value in vars(job).items() if name != "made"} | {
            "object": "video",
            "model": self.queue.model,
            "progress": 100 if job.made else 0,
            "size": self.queue.fixed["size"],
            "seconds": str(self.queue.fixed["seconds"]),
            "inference_time_s": job.made.inference_s if job.made else None,
        }

    def _end(self, job: _Video, making: "asyncio.Task[Made]") -> None:
        if making.cancelled():  # the server is shutting down
            return
        try:
            job.status, job.made = "completed", making.result()
        except ApiError as error:
            job.status, job.error = "failed", {"code": error.code or "error", "message": str(error)}
        job.completed_at = int(time.time())
        # As many are kept as the queue holds, so a client that fills it can still fetch them all.
        sizes = {
            one.id: len(one.made.data) if one.made else 0 for one in self.known.values() if one.completed_at
        }
        while len(sizes) > self.queue.limit or (sum(sizes.values()) > STORED_BYTES and len(sizes) > 1):
            oldest = next(iter(sizes))
            del sizes[oldest], self.known[oldest]


def _mp4(made: Made) -> Response:
    return Response(made.data, headers=made.headers(), media_type="video/mp4")


def _video_routes(app: FastAPI, queue: ModelQueue) -> None:
    generation, jobs = queue.family.generation, _Videos(queue)
    queue.fixed["seconds"] = max(1, round((generation.frames or 0) / (generation.fps or 1)))
    app.post("/v1/videos")(jobs.create)
    app.get("/v1/videos")(jobs.listing)
    app.get("/v1/videos/{name}")(jobs.poll)
    app.get("/v1/videos/{name}/content")(jobs.content)
    app.delete("/v1/videos/{name}")(jobs.delete)

    @app.post("/v1/videos/sync")
    @app.post("/v1/videos/generations")
    async def generate(request: Request) -> Response:
        return _mp4(await _blocking(request, queue, _prompted(await _prompt(request, queue))))


# For each task, the function that adds its routes. The task also needs a row in the `genbench` dialect.
ROUTES: dict[str, Callable[[FastAPI, ModelQueue], None]] = {
    "video": _video_routes,
    "image": _image_routes,
    "speech": _speech_routes,
    "tts": _voice_routes,
}
USUAL = ("video", "image", "speech")  # those that are served when no task is named; they need no extra

"""ComfyUI's own API: what its server has, and the requests that make one output."""

import asyncio
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import AliasPath, BaseModel, Field

from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import Sample, Settings
from genbench.models.base import Output
from genbench.systems.base import Job
from genbench.systems.endpoint import exchanges
from genbench.systems.endpoint.client import Client, Failure, Reply, Unserved
from genbench.systems.endpoint.exchanges import ID_PATTERN, Exchange, Route, Tidying
from genbench.systems.endpoint.workflow import Workflow
from genbench.tasks import TASKS, embedded

DIALECT = "comfyui"
REQUESTS_AT_ONCE = 2  # it runs one job at a time, and answers the polls of the others in the same process
JSON_BYTES = 32 << 20  # a history repeats the workflow, and a loader lists every file that it could load
# The fields of Generation that can be set in a workflow.
SETTINGS = ("width", "height", "frames", "fps", "steps", "guidance", "negative_prompt")


class _Device(BaseModel):
    name: str
    type: str


class _Stats(BaseModel):
    system: dict[str, Any]
    devices: list[_Device] = Field(min_length=1)


class _NodeClass(BaseModel):
    input: dict[str, dict[str, Any]] = {}  # required, optional and hidden inputs, each by its name


class _Queued(BaseModel):
    prompt_id: str = Field(pattern=ID_PATTERN)


class _File(BaseModel):
    filename: str
    subfolder: str = ""
    type: str = "output"


class _Saved(BaseModel):
    images: list[_File] = []  # ComfyUI's own nodes list videos here too
    gifs: list[_File] = []  # Video Helper Suite's, in any format
    videos: list[_File] = []


class _Event(BaseModel):
    timestamp: float | None = None  # in milliseconds
    nodes: list[str] = []
    node_type: str = ""
    exception_type: str = ""
    exception_message: str = ""


class _Entry(BaseModel):
    status: str = Field(validation_alias=AliasPath("status", "status_str"))
    messages: list[tuple[str, _Event]] = Field(validation_alias=AliasPath("status", "messages"))
    outputs: dict[str, _Saved]


class _Queue(BaseModel):
    queue_running: list[list[Any]]  # each job's number, its id, and more


class _Uploaded(BaseModel):
    name: str


def workflow_of(settings: Settings) -> Workflow:
    return Workflow(settings.workflow or {}, settings.nodes, "frames" in TASKS[settings.workload].options)


def check_sendable(settings: Settings, samples: Sequence[Sample]) -> None:
    """Raise InputError for an input or a setting that the workflow has no clear place for."""
    exchanges.refuse_others(settings, SETTINGS)
    workflow, generation = workflow_of(settings), settings.generation
    # With no place for it, a size, a frame count or a rate only says what the outputs must have.
    wanted = {
        name
        for name in SETTINGS
        if getattr(generation, name) not in (None, workflow.setting(name))
        and name not in TASKS[settings.workload].required
    }
    own = {name for sample in samples for name in (*sample.inputs, *sample.media)}
    for name in sorted(wanted | own & {*SETTINGS, "seed", "image"}):
        workflow.check_settable(name)


async def describe(client: Client, settings: Settings) -> tuple[dict[str, str], dict[str, Any]]:
    """Return what the server says of itself, and its hardware in the form of --system."""
    try:
        stats = (await client.request("GET", "system_stats")).parse(_Stats)
    except Failure as failure:
        if failure.status == 404:
            raise InputError(
                f"{client.base} is not ComfyUI: it has no /system_stats. Check the address."
            ) from None
        raise
    await _check_nodes(client, workflow := workflow_of(settings))
    version = client.quote(stats.system.get("comfyui_version", ""))
    torch = client.quote(stats.system.get("pytorch_version", ""))
    # It lists every device of its host, and first the one that it uses.
    # A name is like "cuda:0 NVIDIA GeForce RTX 4090 : cudaMallocAsync".
    used = stats.devices[0]
    card = client.quote(re.sub(r"^\w+:\d+ | : .*", "", used.name)) if used.type != "cpu" else None
    hardware = f"1 x {card}" if card else "a CPU"
    system: dict[str, Any] = {
        "system_name": f"ComfyUI on {hardware}",
        "framework": f"ComfyUI {version}, torch {torch}",
    }
    if card:
        system |= {"accelerator_model_name": card, "accelerators_per_node": 1}
    if isinstance(memory := stats.system.get("ram_total"), int):
        system["host_memory_capacity"] = f"{memory / 1e9:.0f} GB"
    description = {
        "dialect": DIALECT,
        "version": version,
        "torch": torch,
        "device": hardware,
        "workflow sha256": workflow.sha256()[:12],
    }
    return description, system


async def _check_nodes(client: Client, workflow: Workflow) -> None:
    """Raise InputError if the server lacks one of the workflow's node classes, or a file that a loader names."""
    classes: dict[str, _NodeClass] = {}
    for key, node in workflow.graph.items():
        if (name := node["class_type"]) not in classes:
            reply = await client.request("GET", f"object_info/{quote(name, safe='')}", JSON_BYTES)
            classes |= reply.parse(dict[str, _NodeClass])
        if name not in classes:
            raise InputError(f"The server has no node class {name!r}, which node {key} is. Install it there.")
        for field, kind in classes[name].input.get("required", {}).items():
            value, choices = node["inputs"].get(field), kind[0] if isinstance(kind, list) and kind else None
            names_file = field.endswith("_name") and isinstance(value, str)
            if names_file and isinstance(choices, list) and value not in choices:
                raise InputError(
                    f"The server has no {field} {value!r}, which node {key} needs. It has: "
                    f"{client.quote(', '.join(map(str, choices))) or 'none'}."
                )


@dataclass
class ComfyExchange(Exchange):
    """The workflow is queued with the sample's settings, and its history is polled for the saved file."""

    polls = True

    def __post_init__(self) -> None:
        self.workflow = workflow_of(self.settings)
        self.must_run = self.workflow.must_run()
        self.client_id = uuid.uuid4().hex  # without one, the history may lack outputs

    async def make(self, job: Job, tidying: Tidying) -> Output:
        sample = job.request.sample
        values = exchanges.parameters(self.settings, sample)
        if image := sample.file("image"):
            name = f"genbench-{sample.digests[image][:16]}{Path(image).suffix.lower()}"
            files = {"image": (name, await exchanges.read_input(image))}
            reply = await self.client.request("POST", "upload/image", files=files)
            values["image"] = reply.parse(_Uploaded).name
        body = {"prompt": self.workflow.filled(values, uuid.uuid4().hex), "client_id": self.client_id}
        key = (await self.client.request("POST", self.route.path, json=body)).parse(_Queued).prompt_id

        def entry_in(history: Reply) -> _Entry | None:
            return history.parse(dict[str, _Entry]).get(key)

        try:
            entry = await self.poll(f"history/{key}", entry_in, JSON_BYTES)
        except (asyncio.CancelledError, Failure):
            tidying.append(partial(self._withdraw, key))
            raise
        events = dict(entry.messages)
        file = self._output(entry, events)
        reply = await self.client.request("GET", "view", self.file_bytes(sample), params=file.model_dump())
        began, ended = (events.get(f"execution_{name}", _Event()).timestamp for name in ("start", "success"))
        claimed = {"inference": (ended - began) / 1000} if began and ended and ended >= began else {}
        return Output(reply.body, stages_s=claimed)

    def for_keeping(self, output: Output) -> Output:
        assert isinstance(output.data, bytes)
        try:
            return replace(output, data=embedded.without_workflow(output.data))
        except BrokenOutput as fault:
            return Output(None, str(fault))

    async def _withdraw(self, key: str) -> Reply:
        """Take a job out of the queue, or interrupt it if it has begun."""
        await self.client.request("POST", "queue", json={"delete": [key]})
        reply = await self.client.request("GET", "queue", JSON_BYTES)
        # An earlier ComfyUI ignores the id, and interrupts whichever job is running.
        if any(key in job[:2] for job in reply.parse(_Queue).queue_running):
            return await self.client.request("POST", "interrupt", json={"prompt_id": key})
        return reply

    def _output(self, entry: _Entry, events: dict[str, _Event]) -> _File:
        """Return the one file of a job that really ran, or raise Failure."""
        if entry.status != "success":
            if not (error := events.get("execution_error")):
                raise Unserved("did not finish the workflow (it was interrupted)")
            is_ours = any(node["class_type"] == error.node_type for node in self.workflow.graph.values())
            kind = re.search(r"[A-Za-z]*(Error|Exception)$", error.exception_type[-60:])
            why = f"{error.node_type if is_ours else 'a node'} raised {kind[0] if kind else 'an error'}"
            raise Unserved(
                f"did not finish the workflow ({why})", said=self.client.quote(error.exception_message)
            )
        if cached := self.must_run.intersection(events.get("execution_cached", _Event()).nodes):
            raise Failure(
                f"took node {', '.join(sorted(cached))} from its cache, which is not work. "
                "Start ComfyUI with --cache-classic, or else with --cache-none"
            )
        saved = entry.outputs.get(self.workflow.output, _Saved())
        if len(files := saved.gifs or saved.videos or saved.images) != 1:
            raise Failure(
                f"saved {len(files)} files at node {self.workflow.output}, and a sample must make one"
            )
        return files[0]


ROUTE = Route("prompt", ComfyExchange)

"""What a server offers, and whether that is what a run needs. Nothing is generated here."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from genbench.core import threads
from genbench.core.errors import InputError
from genbench.core.records import Profile, Sample, Settings
from genbench.models.profiles import OF_ITS_MODEL
from genbench.systems.endpoint import comfyui, dialects, exchanges
from genbench.systems.endpoint.client import KEY_VARIABLE, Client, Disconnected, Failure
from genbench.systems.endpoint.exchanges import Route

T = TypeVar("T")

ANSWER_S = 20
MODELS_SHOWN = 5
# What follows a model's name in that of its GGUF file or repository, as in -Q4_K_M.gguf or -GGUF:Q8_0.
GGUF = re.compile(r"(-GGUF(:\w+)?|([-._](UD-)?(I?Q\d\w*|B?FP?16|F32|MXFP4))?(-\d+-of-\d+)?\.gguf)$", re.I)
# What SGLang's and genbench's model lists say of how the model runs.
DESCRIPTIVE = (
    *("model", "lora", "num_gpus", "dit_precision", "vae_precision", "pipeline_name"),
    *("version", "engine", "dtype", "device", "workers", "ranks", "batch_size", "weights_sha256"),
)


class Card(BaseModel, extra="allow"):
    """An entry of the model list."""

    id: str
    root: str | None = None  # vLLM's: what was loaded, when `id` is an alias
    owned_by: str | None = None
    settings: dict[str, Any] | None = None  # genbench's: those that it runs, whatever is asked
    latent: str | None = None
    lora: str | None = None  # genbench's: those that it has fused into the model

    def is_named(self, model: str) -> bool:
        """Compare by the last part of the name, as a server is often started on a copy in a folder."""
        return any(_short(known) == _short(model) for known in (self.id, self.root) if known)


class _Models(BaseModel):
    data: list[Card] | None  # Ollama's is null until it has a model


@dataclass(frozen=True)
class Server:
    client: Client
    dialect: str
    route: Route
    card: Card | None  # None: it has no model list
    description: dict[str, str]  # for the record
    system: dict[str, Any] | None = None  # its hardware, if it says, in the form of --system

    @property
    def stated(self) -> dict[str, Any] | None:
        """The settings that it runs with whatever it is asked, if it is `genbench serve`."""
        return self.card.settings if self.card else None


def model_of(wanted: Settings | Profile) -> str:
    """Return the name under which a server would list this model."""
    return wanted.model or wanted.architecture or ""


def _short(model: str) -> str:
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots", model)  # a folder of the Hub's cache
    return (cached[1] if cached else re.split(r"[/\\]", model.rstrip("/\\"))[-1]).lower()


def _asking(client: Client, ask: Callable[[Client], Awaitable[T]]) -> T:
    """Return the answer to a question, or raise InputError if the server gives none."""

    async def run() -> T:
        try:
            async with asyncio.timeout(ANSWER_S):
                return await ask(client)
        except TimeoutError:
            raise InputError(
                f"{client.base} did not answer in {ANSWER_S} s. Check the address, and that the server is idle."
            ) from None
        except Failure as failure:
            raise InputError(refusal(client, failure)) from None
        finally:
            await client.close()

    return threads.finish([threads.start(lambda: asyncio.run(run()))])[0]


def refusal(client: Client, failure: Failure) -> str:
    """Return why a server cannot be used at all, with the remedy."""
    if failure.status in (401, 403):
        state = "refuses the key" if client.key else "needs a key"
        text = f"The server at {client.base} {state}, and {failure}. Set {KEY_VARIABLE} to its key."
    elif isinstance(failure, Disconnected):
        text = f"Cannot reach {client.base}: it {failure}. Check the address, and that the server is running."
    elif failure.status == 503:
        text = f"{client.base} {failure}, so it may still be loading its model. Try again when it is ready."
    else:
        text = f"{client.base} {failure}. Check that it has finished loading, and is an OpenAI-style server or ComfyUI."
    return failure.explained(text)


async def _cards(client: Client) -> list[Card]:
    try:
        cards = (await client.request("GET", "models")).parse(_Models).data or []
    except Failure as failure:
        if failure.status in (404, 405):  # early SGLang diffusion servers
            return []
        raise
    if len(cards) == 1:  # of several quantisations, the user has to name one
        cards[0].root = cards[0].root or GGUF.sub("", cards[0].id)
    return cards


def choose_profile(
    address: str, candidates: list[Profile], model: str | None, is_copy: bool, general: Profile | None = None
) -> Profile | None:
    """Return the profile whose model the server lists or runs as `model`, or None if `model` is no profile's.

    A copy's name may go on after its original's, as in whisper-small-FP8. The `general` profile suits any other
    model, so a server that lists only one needs no `model`.
    """
    client = Client(address)
    listed = _asking(client, _cards)
    cards = [card for card in listed if not model or card.is_named(model)]
    for profile in candidates:
        if any(card.is_named(model_of(profile)) for card in cards) or _short(model or "") == _short(
            model_of(profile)
        ):
            return profile
    if general and not is_copy and (model or len(listed) == 1):
        name = model or client.quote(listed[0].id)
        return general.replace(**OF_ITS_MODEL, model=name, description=f"{name} on {general.inputs}")
    if model:
        originals = [one for one in candidates if is_copy and _short(model).startswith(_short(model_of(one)))]
        return max(originals, key=lambda one: len(_short(model_of(one))), default=None)
    raise InputError(
        f"No {candidates[0].workload} profile is for what {client.base} lists: {_listing(client, listed)}. "
        f"Check the address, or name its --model or a --profile ({', '.join(one.name for one in candidates)}). "
        "For ComfyUI, give --workflow."
    )


def _listing(client: Client, cards: list[Card]) -> str:
    return ", ".join(client.quote(card.id) for card in cards[:MODELS_SHOWN]) or "no model"


def reach(settings: Settings) -> Server:
    """Return the server once it is seen to take the key and to have the model and the route."""
    client = Client(settings.endpoint or "", "" if settings.workflow else "/v1")
    if settings.workflow:
        described = _asking(client, partial(comfyui.describe, settings=settings))
        server = Server(client, comfyui.DIALECT, comfyui.ROUTE, None, *described)
    else:
        server = _asking(client, partial(_examine, settings=settings))
    if server.route.exchange.polls:
        server.description["polling"] = f"{settings.poll_s:g} s"
    return server


async def _examine(client: Client, settings: Settings) -> Server:
    task, model = settings.workload, model_of(settings)
    named = settings.dialect and dialects.route(settings.dialect, task)  # a wrong name needs no server
    cards = await _cards(client)
    card = next((card for card in cards if card.is_named(model)), None)
    if cards and not card:
        raise InputError(
            f"{client.base} offers {_listing(client, cards)}, not {model}. "
            "Start the server on that model, or name what it runs with --profile or --model. "
            "For a quantised copy under another name, add --declare model."
        )
    dialect = settings.dialect or dialects.recognise(card.owned_by if card else None, model, task)
    route = (named or dialects.route(dialect, task)).suited(settings)
    try:
        await client.request("POST", route.path, json={})  # a server that has the route refuses the body
    except Failure as failure:
        if failure.status in (404, 405, 501):
            raise InputError(
                f"{client.base} has no route {route.path}: it {failure}. Check that it serves {task}, or name "
                f"another --dialect: {dialects.choices(task)}. For ComfyUI, give --workflow."
            ) from None
        if failure.status not in (400, 415, 422, 500):
            raise
    if card and card.settings is not None:
        _check_settings(client, card.settings, route.wanted(settings))
    said = card.model_dump() | {"model": card.id} if card else {}
    description = {key: client.quote(said[key]) for key in DESCRIPTIVE if said.get(key) is not None}
    return Server(client, dialect, route, card, description | {"dialect": dialect})


def _check_settings(client: Client, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    # A run that sets no limit on tokens takes the server's, with a warning.
    for name in (*ours, *(theirs.keys() - {"max_completion_tokens"})):
        if theirs.get(name) != ours.get(name):
            raise InputError(
                f"The server runs with {client.quote(name)} {client.quote(theirs.get(name))}, and this run "
                f"needs {ours.get(name)}. Give `genbench serve` and the run the same --profile and options."
            )


def check_sendable(settings: Settings, server: Server, samples: Sequence[Sample]) -> None:
    """Raise InputError for an input or a setting that would not reach the model."""
    exchanges.refuse_others(settings, [*exchanges.WIRE_NAMES, "set", "template"])
    if settings.generation.template == "none" and any(
        one.inputs.keys() & {"messages", "tools"} for one in samples
    ):
        raise InputError(
            "A chat cannot be sent as a plain prompt. Leave out --template none, or give plain prompts."
        )
    if not server.route.takes_image and any("image" in one.media for one in samples):
        raise InputError(
            f"The {server.dialect} dialect has no field for an input image. Leave the images out, "
            "or run the model on this machine or in ComfyUI."
        )
    if "negative_prompt" in server.route.lacks and any("negative_prompt" in one.inputs for one in samples):
        raise InputError(
            f"The {server.dialect} dialect has no field for a negative prompt. Leave that column out."
        )
    server.route.derived(settings)
    usual = server.route.wanted(settings)
    for sample in () if server.stated is None else samples:
        for name, value in server.route.wanted(settings, sample).items():
            if value != usual.get(name):
                raise InputError(
                    f"`genbench serve` fixes its {name} when it starts, and sample {sample.index} has its own. "
                    "Leave out --repeats and that column, or run the model on this machine."
                )

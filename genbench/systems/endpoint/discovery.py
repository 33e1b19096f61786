"""What a server offers, and whether that is what a run needs. Nothing is generated here."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from genbench import threads
from genbench.errors import InputError
from genbench.records import Profile, Settings
from genbench.systems.endpoint import dialects
from genbench.systems.endpoint.client import KEY_VARIABLE, Client, Disconnected, Failure

T = TypeVar("T")

ANSWER_S = 20
MODELS_SHOWN = 5
# What SGLang's and genbench's model lists say of how the model runs.
DESCRIPTIVE = (
    *("num_gpus", "dit_precision", "vae_precision", "pipeline_name"),
    *("version", "engine", "dtype", "device", "workers", "ranks", "batch_size", "weights_sha256"),
)


class Card(BaseModel, extra="allow"):
    """An entry of the model list."""

    id: str
    root: str | None = None  # vLLM's: what was loaded, when `id` is an alias
    owned_by: str | None = None
    settings: dict[str, Any] | None = None  # genbench's: those that it runs, whatever is asked
    latent: str | None = None

    def is_of(self, wanted: Settings | Profile) -> bool:
        """By the last part of the name, as a server is often started on a copy in a folder."""
        name = _short(wanted.model or wanted.architecture or "")
        return any(_short(known) == name for known in (self.id, self.root) if known)


class _Models(BaseModel):
    data: list[Card]


@dataclass(frozen=True)
class Server:
    dialect: str
    card: Card | None  # None: it has no model list
    description: dict[str, str]  # for the record


def _short(model: str) -> str:
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots", model)  # a folder of the Hub's cache
    return (cached[1] if cached else re.split(r"[/\\]", model.rstrip("/\\"))[-1]).lower()


def _asking(address: str, ask: Callable[[Client], Awaitable[T]]) -> T:
    client = Client(address)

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
    """Why a server cannot be used at all, with the remedy."""
    if failure.status in (401, 403):
        state = "refuses the key" if client.key else "needs a key"
        return f"The server at {client.base} {state}: it {failure}. Set {KEY_VARIABLE} to its key."
    if isinstance(failure, Disconnected):
        return f"Cannot reach {client.base}: it {failure}. Check the address, and that the server is running."
    return (
        f"{client.base} {failure}. Check that it is an OpenAI-style server, and that it has finished loading."
    )


async def _cards(client: Client) -> list[Card]:
    try:
        return (await client.request("GET", "models")).parse(_Models).data
    except Failure as failure:
        if failure.status in (404, 405):  # early SGLang diffusion servers
            return []
        raise


def choose_profile(address: str, candidates: list[Profile]) -> Profile:
    """The one whose model the server lists."""

    async def ask(client: Client) -> Profile:
        cards = await _cards(client)
        for profile in candidates:
            if any(card.is_of(profile) for card in cards):
                return profile
        raise InputError(
            f"No {candidates[0].workload} profile is for what {client.base} lists: {_listing(client, cards)}. "
            f"Check the address, or name a --profile ({', '.join(one.name for one in candidates)}) and a --model."
        )

    return _asking(address, ask)


def _listing(client: Client, cards: list[Card]) -> str:
    return ", ".join(client.quote(card.id) for card in cards[:MODELS_SHOWN]) or "no model"


def reach(settings: Settings) -> Server:
    """The server, once it is seen to take the key and to have the model and the route; else InputError."""
    if settings.dialect:
        dialects.route(settings.dialect, settings.workload)
    return _asking(settings.endpoint or "", lambda client: _examine(client, settings))


async def _examine(client: Client, settings: Settings) -> Server:
    cards = await _cards(client)
    card = next((card for card in cards if card.is_of(settings)), None)
    if cards and not card:
        raise InputError(
            f"{client.base} offers {_listing(client, cards)}, not {settings.model or settings.architecture}. "
            "Start the server on that model, or name what it runs with --profile or --model."
        )
    dialect = settings.dialect or dialects.recognise((card and card.owned_by) or "", settings.workload)
    route = dialects.route(dialect, settings.workload)
    try:
        await client.request("POST", route.path, json={})  # a server that has the route refuses the body
    except Failure as failure:
        if failure.status in (404, 405, 501):
            raise InputError(
                f"{client.base} has no route {route.path}: it {failure}. Check that it serves "
                f"{settings.workload}, or name another --dialect: {dialects.choices(settings.workload)}."
            ) from None
        if failure.status not in (400, 415, 422, 500):
            raise
    if card and card.settings is not None:
        _check_settings(client, card.settings, settings)
    said = {"model": card.id, **(card.model_extra or {})} if card else {}
    description = {
        key: client.quote(said[key]) for key in ("model", *DESCRIPTIVE) if said.get(key) is not None
    }
    description |= {"dialect": dialect} | ({"polling": f"{settings.poll_s:g} s"} if route.job else {})
    return Server(dialect, card, description)


def _check_settings(client: Client, theirs: dict[str, Any], settings: Settings) -> None:
    for name, value in dialects.wire_settings(settings).items():
        if theirs.get(name) != value:
            raise InputError(
                f"The server runs with {name} {client.quote(theirs.get(name))}, and this run needs {value}. "
                "Give `genbench serve` and the run the same --profile and options."
            )

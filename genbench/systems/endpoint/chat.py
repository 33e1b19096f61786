"""Streamed chat and completions: the request for a sample, and the events that make its text."""

import asyncio
import json
import re
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import AliasPath, BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from genbench.core.records import Sample, Settings
from genbench.models.base import Chunk, Output
from genbench.models.llm.tokens import Counter
from genbench.systems.base import Job
from genbench.systems.endpoint.client import SMALL_REPLY_BYTES, Disconnected, Failure, Unserved, complaint
from genbench.systems.endpoint.exchanges import SHORTEST_SECRET, Exchange, Route, Tidying
from genbench.tasks.text import is_visible, messages

EVENT_BYTES = 4 * SMALL_REPLY_BYTES  # vLLM's first event may list the ids of a long prompt
BYTES_PER_TOKEN = 4096  # a token's event takes about 250
CLOSING_S = 0.1  # for a reply to end after its last event, so that its connection can be used again
EVENT_ENDS = (b"}\n\n\r\n", b"}\r\n\r\n\r\n")  # of a JSON event, and then of its HTTP chunk
ENDED_BADLY = ("abort", "error", "cancelled", "content_filter", "timeout")
FIXED_TEMPERATURE = re.compile(r"o\d|gpt-[5-9]")  # OpenAI's reasoning models refuse any other


class _Call(BaseModel):
    index: int | None = None
    name: str | None = Field(None, validation_alias=AliasPath("function", "name"))
    arguments: str | None = Field(None, validation_alias=AliasPath("function", "arguments"))


# What every token comes in is checked as dictionaries, which takes a third of the time of models.
class _Delta(TypedDict, total=False):
    content: str | None
    refusal: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[_Call] | None


class _Choice(TypedDict, total=False):
    text: str | None
    delta: _Delta | None
    token_ids: list[NonNegativeInt] | None
    finish_reason: str | None


def _detail(*path: str) -> Any:
    return Field(None, validation_alias=AliasPath(*path))


class _Usage(BaseModel):
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens: NonNegativeInt | None = None
    cached_tokens: NonNegativeInt | None = _detail("prompt_tokens_details", "cached_tokens")
    reasoning_tokens: NonNegativeInt | None = _detail("completion_tokens_details", "reasoning_tokens")


class _Timings(BaseModel):
    """llama.cpp's own, in milliseconds."""

    prefill: float | None = Field(default=None, ge=0, validation_alias="prompt_ms")
    decode: float | None = Field(default=None, ge=0, validation_alias="predicted_ms")


class _Event(TypedDict, total=False):
    choices: list[_Choice] | None
    usage: _Usage | None
    timings: _Timings | None
    error: Any
    message: Any  # of an error that is not wrapped


_parse_event: Callable[[bytes], _Event] = TypeAdapter(_Event).validator.validate_json


async def _events(pieces: AsyncIterator[tuple[bytes, float]], take: Callable[[bytes, float], None]) -> bool:
    """Hand over the data and the time of each server-sent event. Return whether the stream said that it was done.

    Lines stay bytes until they are whole, as a read may end inside a character.
    """
    rest, data = b"", list[bytes]()
    async for piece, at in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        if len(rest) > EVENT_BYTES:
            raise Failure(f"sent an oversized event (over {EVENT_BYTES:,} bytes)")
        for line in lines:
            name, _, value = line.strip().partition(b":")
            if name == b"data":
                if value.strip() == b"[DONE]":
                    return True
                data.append(value)
            elif name == b"error":  # an earlier llama.cpp's
                data.append(b'{"error":%s}' % value)
            elif data and not line.strip():
                take(b"\n".join(data), at)
                data = []
    return False


@dataclass
class _Text:
    """A reply so far, as the text task writes one: reasoning in <think> tags, the answer, and tool calls."""

    job: Job
    quote: Callable[[object], str]
    parts: list[str] = field(default_factory=list)
    calls: list[list[str]] = field(default_factory=list)  # each one's opening, and the parts of its arguments
    places: dict[int | None, int] = field(default_factory=dict)  # in `calls`, by the server's index
    token_ids: list[int] = field(default_factory=list)
    usage: _Usage = field(default_factory=_Usage)
    timings: _Timings = field(default_factory=_Timings)
    ending: str | None = None
    events: int = 0
    thinking: bool = False
    reasoned: bool = False
    begun: bool = False
    told: bool = False
    untold: int = 0  # characters that no chunk has announced yet

    def can_wait(self, read: bytes) -> bool:
        """Say whether a read lies in the middle of the reply. The first token, an error and the end cannot wait."""
        return self.told and read.endswith(EVENT_ENDS) and b"error" not in read

    def take(self, data: bytes, at: float) -> None:
        try:
            event = _parse_event(data)
        except ValidationError:
            raise Failure("sent a malformed event", said=self.quote(data.decode(errors="replace"))) from None
        choices, message = event.get("choices"), event.get("message")
        if error := event.get("error") or (choices is None and isinstance(message, str) and message):
            raise Unserved("sent an error in its stream", said=self.quote(complaint(error)))
        self.events += 1
        self.usage, self.timings = event.get("usage") or self.usage, event.get("timings") or self.timings
        if choices:
            self._add(choices[0], at)

    def _add(self, choice: _Choice, at: float) -> None:
        delta, ending = choice.get("delta") or {}, choice.get("finish_reason")
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):  # vLLM may send both
            self._write(thought, thinking=True)
        if said := choice.get("text") or delta.get("content") or delta.get("refusal"):
            self._write(said, thinking=False)
        for call in delta.get("tool_calls") or ():
            self._call(call)
        self.token_ids += choice.get("token_ids") or ()
        stops = not self.ending and ending not in (None, "", "length")
        self.ending = self.ending or ending
        if self.begun and (self.untold or stops):  # a stop on its own is the end token
            self.job.chunk(Chunk(self.untold, () if self.told else tuple(self.token_ids), at))
            self.untold, self.told = 0, True

    def _write(self, text: str, thinking: bool) -> None:
        # A role, or white space, can be sent before the model has done anything.
        self.begun = self.begun or is_visible(text)
        if thinking != self.thinking:
            text, self.thinking, self.reasoned = (
                ("<think>" if thinking else "</think>") + text,
                thinking,
                True,
            )
        self.parts.append(text)
        self.untold += len(text)

    def _call(self, call: _Call) -> None:
        self._write("", thinking=False)
        if call.name and not self._is_repeat(call):
            self.places[call.index] = len(self.calls)
            self.calls.append([opening := f'\n<tool_call>{{"name": {json.dumps(call.name)}, "arguments": '])
            self.begun, self.untold = True, self.untold + len(opening)
        if call.arguments:
            if call.index not in self.places:
                raise Failure("sent the arguments of a tool call that has no name")
            self.calls[self.places[call.index]].append(call.arguments)
            self.untold += len(call.arguments)

    def _is_repeat(self, call: _Call) -> bool:
        """Some servers name a call in each of its parts, and some give every call one index."""
        if call.index not in self.places:
            return False
        try:
            json.loads("".join(self.calls[self.places[call.index]][1:]))
        except (ValueError, RecursionError):
            return True
        return False

    def whole(self) -> str:
        calls = "".join(f"{opening}{''.join(parts) or '{}'}}}</tool_call>" for opening, *parts in self.calls)
        said = "".join(self.parts)
        return said + (calls if said else calls.lstrip())


@dataclass
class TextExchange(Exchange):
    """The reply to a chat or a prompt is a stream of events, each with the next part of the text."""

    route: "TextRoute"
    remarks = ("tokens: counted in the text that arrived, which the server's own count must agree with",)

    def __post_init__(self) -> None:
        self.counter = Counter(self.settings)
        self.nonce, self.sent = uuid.uuid4(), defaultdict[int, int](int)
        self.max_tokens = self.settings.generation.max_tokens or 0
        self.fields = {"model": self.model} | self.route.fields(self.settings)
        self.fields[self.route.limit_name] = self.fields.pop("max_completion_tokens")

    async def make(self, job: Job, tidying: Tidying) -> Output:
        text, body = _Text(job, self.client.quote), self.fields | self._inputs(job.request.sample)
        limit = EVENT_BYTES + BYTES_PER_TOKEN * self.max_tokens
        async with self.client.stream("POST", self.route.path, limit, json=body) as reply:
            done = await _events(reply.timed(text.can_wait), text.take)
            with suppress(TimeoutError, Disconnected):
                async with asyncio.timeout(CLOSING_S):
                    await anext(reply.pieces, None)
        if not text.events and "event-stream" not in reply.headers.get("content-type", ""):
            raise Failure("did not stream its reply as server-sent events")
        if not (done or text.ending):
            raise Unserved("ended its stream before the reply was finished")
        if text.ending in ENDED_BADLY:
            raise Unserved(f"ended the reply with {text.ending}")
        return self._output(text)

    def _inputs(self, sample: Sample) -> dict[str, Any]:
        given, salt = sample.inputs, self._isolation(sample)
        if self.settings.generation.template == "none":
            return {"prompt": given.get("token_ids") or sample.prompt} | salt
        return {"messages": messages(sample)} | ({"tools": given["tools"]} if "tools" in given else {}) | salt

    def _isolation(self, sample: Sample) -> dict[str, Any]:
        """Return the fields that let a prefix cache serve only a conversation's own earlier turns."""
        if self.route.cache_field == "cache_prompt":
            return {"cache_prompt": sample.inputs.get("turn", 1) > 1}
        self.sent[sample.index] += 1
        owner = sample.inputs.get("conversation", sample.index), self.sent[sample.index]
        return (
            {self.route.cache_field: uuid.uuid5(self.nonce, repr(owner)).hex}
            if self.route.cache_field
            else {}
        )

    def _output(self, text: _Text) -> Output:
        usage, whole = text.usage, text.whole()
        if len(self.client.key or "") >= SHORTEST_SECRET:
            whole = self.client.redact(whole)
        spent = usage.completion_tokens or 0
        # OpenAI's reasoning tokens are not sent, and come before the first text.
        hidden = 0 if text.reasoned else usage.reasoning_tokens or 0
        output = self.counter.counted(
            Output(
                whole,
                tokens=max(0, spent - hidden) or None,
                counts=usage.model_dump(include={"prompt_tokens", "cached_tokens"}, exclude_none=True),
                stages_s={name: ms / 1000 for name, ms in text.timings.model_dump(exclude_none=True).items()},
                cut_off=text.ending == "length",
                token_ids=tuple(text.token_ids),
            )
        )
        # With no usage, the count may be a stand-in tokenizer's, so it has to be far under the limit.
        if text.ending == "length" and (spent or 2 * (output.tokens or 0)) < self.max_tokens - 1:
            short = f"was cut off by the server after {spent or output.tokens} of {self.max_tokens} tokens"
            return replace(
                output, problem=f"{short}: raise its context size or its limit, or lower --max-tokens"
            )
        return output


@dataclass(frozen=True)
class TextRoute(Route):
    limit_name: str = "max_tokens"
    cache_field: str | None = None  # llama.cpp's switch, or a salt that only a conversation's turns share
    tells_ids: bool = False  # of a completion's tokens, which MLPerf's logs hold

    def suited(self, settings: Settings) -> Route:
        if settings.generation.template == "none":
            fixed = self.fixed | ({"return_token_ids": True} if self.tells_ids else {})
            return replace(self, path="completions", limit_name="max_tokens", fixed=fixed)
        if self.limit_name != "max_tokens" and FIXED_TEMPERATURE.match(settings.model or ""):
            return replace(self, lacks=("temperature",))
        return self


def route(greedy: dict[str, Any] | None = None, **details: Any) -> TextRoute:
    """Return a server's route. `greedy` undoes what else it would sample or penalise by default."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    constants = {"temperature": 0.0} | (greedy or {})
    return TextRoute("chat/completions", TextExchange, constants=constants, fixed=streamed, **details)

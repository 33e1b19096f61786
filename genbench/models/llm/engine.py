"""Runs a causal language model through transformers' `generate`, and reports each token as it is made."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch
from transformers import GenerationConfig

from genbench.core.records import Sample
from genbench.models.base import Chunk, Output, Request, Take
from genbench.tasks import text


@dataclass(frozen=True)
class Prompter:
    """Turns a sample into the tokens that the model reads."""

    tokenizer: Any
    chat: bool  # whether its chat template is applied

    def __call__(self, sample: Sample) -> list[int]:
        if not self.chat:
            return sample.inputs.get("token_ids") or self.tokenizer.encode(sample.prompt)
        return self.tokenizer.apply_chat_template(
            [_for_template(message) for message in text.messages(sample)],
            tools=sample.inputs.get("tools"),
            add_generation_prompt=True,
            return_dict=False,
        )


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API has a call's arguments as JSON text, and chat templates want them as an object."""
    calls = [call | {"function": dict(call["function"])} for call in message.get("tool_calls", ())]
    for call in calls:
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | ({"tool_calls": calls} if calls else {})


@dataclass
class _Streamer:
    """What `generate` hands the prompts to, and then each step's tokens, in host memory."""

    deliver: Callable[[list[int]], None]

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:
            self.deliver(tokens.tolist())

    def end(self) -> None:
        pass


class TextEngine:
    """Decodes greedily, one batch at a time. With `random` weights, every reply runs to the limit."""

    def __init__(self, network: Any, prompter: Prompter, max_tokens: int, random: bool) -> None:
        self.network, self.prompter, self.max_tokens, self.random = network, prompter, max_tokens, random
        self.optimisations: list[str] = []
        self.left_out: list[str] = []
        self.failed: list[str] = []
        own, tokenizer = network.generation_config, prompter.tokenizer
        listed = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        self.ends = {*listed, tokenizer.eos_token_id} - {None}
        self.pad = min(self.ends, default=0)
        # The model's own configuration would fill in sampling and penalties.
        network.generation_config = GenerationConfig(
            do_sample=False,
            max_new_tokens=max_tokens,
            min_new_tokens=max_tokens if random else 1,
            eos_token_id=sorted(self.ends) or None,
            pad_token_id=self.pad,
        )
        # `generate` blocks, so it has a thread. Always the same one, as libraries keep their kernels' plans by thread.
        self.thread = ThreadPoolExecutor(1)

    def run(self, take: Take) -> Iterator[tuple[Request, Output | Chunk]]:
        while batch := take(0):
            yield from self._replies(batch)

    def _replies(self, batch: Sequence[Request]) -> Iterator[tuple[Request, Output | Chunk]]:
        prompts = [self.prompter(request.sample) for request in batch]
        steps: SimpleQueue[list[int] | None] = SimpleQueue()
        generating = self.thread.submit(self._generate, prompts, _Streamer(steps.put))
        generating.add_done_callback(lambda _: steps.put(None))
        written: dict[int, list[int]] = {row: [] for row in range(len(batch))}
        for step in iter(steps.get, None):
            for row, tokens in written.items():
                tokens.append(step[row])
                yield batch[row], Chunk(1, (step[row],))
            for row, tokens in list(written.items()):
                if tokens[-1] in self.ends or len(tokens) == self.max_tokens:
                    yield batch[row], self._output(written.pop(row), len(prompts[row]))
        generating.result()
        for row, tokens in written.items():  # a model may have a reason of its own to stop
            yield batch[row], self._output(tokens, len(prompts[row]))

    @torch.inference_mode()
    def _generate(self, prompts: Sequence[list[int]], streamer: _Streamer) -> None:
        device, width = self.network.device, max(map(len, prompts))
        ids = torch.tensor([[self.pad] * (width - len(one)) + one for one in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts], device=device)
        with (
            torch.get_device_module(device).device(device)
            if device.type in ("cuda", "xpu")
            else nullcontext()
        ):
            self.network.generate(input_ids=ids, attention_mask=mask, streamer=streamer)

    def _output(self, tokens: list[int], prompt_tokens: int) -> Output:
        ended = tokens[-1] in self.ends
        if self.random:  # such tokens may be blank, loop, or lie outside the tokenizer's vocabulary
            reply = " ".join(f"{place}:{token}" for place, token in enumerate(tokens))
        else:
            reply = self.prompter.tokenizer.decode(tokens[: len(tokens) - ended], skip_special_tokens=True)
        return Output(
            reply,
            tokens=len(tokens),
            token_ids=tuple(tokens),
            counts={"prompt_tokens": prompt_tokens},
            cut_off=not ended and not self.random,
        )

"""Text generation. An output is one string: any reasoning in <think> tags, the answer, and any tool calls."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from genbench.core.errors import BrokenOutput
from genbench.core.records import Sample
from genbench.tasks import text_inputs, transcripts
from genbench.tasks.base import InputSet, Task

CHARACTERS_PER_TOKEN = 4  # roughly, for choosing among samples with no tokenizer
MAX_LABEL = 300  # characters


class TextGeneration(Task):
    title, summary = "Text generation", "Time a language model token by token, and gate its replies."
    options = ("prompts", "max_tokens", "template", "tokenizer")
    required = ("max_tokens",)
    known_sets = text_inputs.KNOWN
    general_profile = "mini"
    own_inputs: ClassVar = {"max_tokens": 1024, "template": None}
    unit, work_unit, volume_unit = "request", "tokens", "tokens"
    priced_unit, priced_count = "million tokens", 1_000_000
    suffix, other_suffixes, interchangeable_formats = ".txt", (".md",), True
    outputs_name = "Replies"
    streams, measures = True, ("ttft", "tpot")
    requests_at_once = 64
    gallery_size = (20, 10)
    default_metrics = ("reply_length",)
    main_scores = ("rougeL", "exact_match", "agreement", "tool_call_match")

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        return text_inputs.load(source)

    def parameters(self, sample: Sample, seed: int) -> dict[str, Any]:
        return sample.inputs | {"messages": messages(sample)}

    def label(self, sample: Sample) -> str:
        text = sample.prompt if len(sample.prompt) <= MAX_LABEL else f"{sample.prompt[:MAX_LABEL]}\u2026"
        return f"Turn {sample.inputs['turn']}: {text}" if "turn" in sample.inputs else text

    def sizes(self, sample: Sample) -> dict[str, float]:
        characters = sum(len(message["content"]) for message in messages(sample))
        return {"characters": characters, "prompt_tokens": characters / CHARACTERS_PER_TOKEN}

    def produced(self, data: Any, tokens: int | None) -> float | None:
        return tokens and tokens * max(0, 1 - 2 * self.loop(data))  # as tokens/s leaves out a loop

    def times(
        self, data: Any, tokens: int | None, chunks: Sequence[tuple[float, float]], latency_s: float
    ) -> dict[str, float]:
        """Return MLPerf's TTFT and TPOT. The sizes of the chunks are in tokens.

        Tokens that came with the first took no time after it, so TPOT leaves them out. Where all came at once,
        it is the latency for each token, which the true figure cannot exceed by much.
        """
        first_s, bundled = next((chunk for chunk in chunks if chunk[1]), (latency_s, tokens or 0))
        if (tokens or 0) < 2 or tokens is None:
            return {"ttft": first_s}
        if tokens > 2 and not any(size for at_s, size in chunks if at_s > first_s):
            return {"ttft": first_s, "tpot": latency_s / tokens}
        last_s = chunks[-1][0] if chunks else latency_s
        return {"ttft": first_s, "tpot": (last_s - first_s) / max(tokens - bundled, 1) or latency_s / tokens}

    def as_input(self, data: Any) -> str:
        return answer(data)

    def further_metrics(self, samples: Sequence[Sample], reads_prompts: bool) -> list[str]:
        return ["rougeL"] if any(sample.reference.get("text") for sample in samples) else []

    def receive(self, value: object) -> Callable[[], str]:
        if not isinstance(value, str):
            raise BrokenOutput(f"is of the type {type(value).__name__}, where a string is needed")
        return lambda: value.encode(errors="replace").decode()  # a string can hold half a surrogate pair

    def join(self, chunks: Sequence[Any]) -> str:
        return "".join(chunks)

    def save(self, data: Any, path: Path) -> None:
        path.write_bytes(data.encode())

    def read(self, path: Path) -> str:
        return transcripts.read_lines(path)

    def inspect(self, sample: Sample, data: Any) -> str | None:
        return None if is_visible(data) else "is empty"

    def loop(self, data: Any) -> float:
        return transcripts.loop(data)


def messages(sample: Sample) -> list[dict[str, Any]]:
    """Return a sample as a chat, in OpenAI's shape."""
    return sample.inputs.get("messages") or [{"role": "user", "content": sample.prompt}]


def answer(reply: str) -> str:
    """Return a reply without its reasoning. Some chat templates open the tag themselves."""
    return re.sub(r"(?s)^\s*<think>.*", "", reply.rpartition("</think>")[2]).strip()


def is_visible(text: str) -> bool:
    """Say whether there is anything to read, which spaces and zero-width characters are not."""
    if text.isprintable():  # as nearly every token is
        return bool(text.strip())
    return any(letter.isprintable() and not letter.isspace() for letter in text)

"""Varies a request so that no cache knows it, without changing the work that it takes."""

import itertools
import secrets
from dataclasses import replace
from typing import Any

import numpy as np

from genbench.core.records import Sample
from genbench.models.base import Request
from genbench.tasks.base import Task

PCM_STEP = 2**-15  # the least change that survives a 16-bit WAV file
NEW_TOKENS = 8  # as many as a number takes
ALWAYS_VARIED = 32  # samples at the start of a window, so that a silent one differs too

# A server outlives this process, so no two processes count from the same number.
_numbers = itertools.count(secrets.randbelow(10**7))


def new_number() -> int:
    return next(_numbers)


def vary(request: Request, task: Task, number: int | None = None) -> Request:
    """Return a copy whose prompt no cache knows, and whose audio and image differ in their lowest bit."""
    image, random = request.image, np.random.default_rng(number := number or new_number())
    return replace(
        request,
        varied=True,
        sample=_numbered(request.sample, number, task),
        audio=tuple(_dithered(window, random) for window in request.audio),
        image=None if image is None else image ^ random.integers(2, size=image.shape, dtype=np.uint8),
    )


def _numbered(sample: Sample, number: int, task: Task) -> Sample:
    """Put the number first in each form of the prompt, as a prefix cache keeps all that comes before a change."""
    inputs, changes = sample.inputs, dict[str, Any]()
    if "prompt" in inputs:
        changes["prompt"] = task.varied(sample.prompt, number)
    if messages := inputs.get("messages"):
        changes["messages"] = [
            messages[0] | {"content": f"{number}. {messages[0]['content']}"},
            *messages[1:],
        ]
    if tools := inputs.get("tools"):  # which some chat templates put before the first message
        function = tools[0]["function"]
        described = function | {"description": f"{number}. {function.get('description', '')}"}
        changes["tools"] = [tools[0] | {"function": described}, *tools[1:]]
    if ids := inputs.get("token_ids"):  # some of its own, which any vocabulary has, after the start token
        drawn = np.random.default_rng(number).choice(ids[1:] or ids, NEW_TOKENS).tolist()
        changes["token_ids"] = [ids[0], *drawn, *ids[1:]]
    return sample.with_inputs(**changes)


def _dithered(window: np.ndarray, random: np.random.Generator) -> np.ndarray:
    steps = random.integers(-1, 2, len(window), dtype=np.int8)
    steps[ALWAYS_VARIED:] *= window[ALWAYS_VARIED:] != 0  # silence stays silent, as an engine may skip it
    if window.dtype.kind == "f":
        return (window + steps * window.dtype.type(PCM_STEP)).clip(-1, 1)
    limits = np.iinfo(window.dtype)
    return window.clip(limits.min + 1, limits.max - 1) + steps

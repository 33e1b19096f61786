"""The public types that a user's engine is given. docs/models.md describes them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from genbench.core.names import Dtype

if TYPE_CHECKING:
    import numpy as np
    import torch
    from PIL import Image

W = TypeVar("W", bound="_Watched")


class _Watched:
    """Notes which of its fields are read. `vars`, `asdict` and a copy read them all, and printing it reads none."""

    __slots__ = ("_read",)  # which keeps it out of `vars`

    def __getattribute__(self, name: str) -> Any:
        values = object.__getattribute__(self, "__dict__")
        if (name in values or name == "__dict__") and (read := getattr(self, "_read", None)) is not None:
            read.update(values if name == "__dict__" else [name])
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __repr__(self) -> str:
        values = object.__getattribute__(self, "__dict__")
        return f"{type(self).__name__}({', '.join(f'{name}={one!r}' for name, one in values.items())})"


def watched(given: W, read: set[str]) -> W:
    """Return the settings or the request, which from now on adds the name of each field that is read to the set."""
    object.__setattr__(given, "_read", read)
    return given


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineSettings(_Watched):
    """What an engine's `load` receives. What does not apply to the task is None."""

    model: str | None
    device: str  # such as "cpu" or "cuda:1"
    dtype: Dtype  # as --dtype names it: "fp32", "bf16", "fp16" or "fp8"
    batch_size: int
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    fps: int | None = None
    steps: int | None = None
    guidance: float | None = None
    language: str | None = None
    max_tokens: int | None = None
    template: str | None = None  # "none": send the prompt as it is, with no chat template
    voice: str | None = None
    top_k: int | None = None  # the most passages to retrieve
    chunk_size: int | None = None  # the most characters in one

    @property
    def torch_dtype(self) -> "torch.dtype":
        """The dtype to load a model in. For fp8 it is bfloat16, as such a model is quantised after loading."""
        import torch

        return {"fp32": torch.float32, "fp16": torch.float16}.get(self.dtype, torch.bfloat16)


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineRequest(_Watched):
    """One sample for an engine. What does not apply to the task is None."""

    index: int  # in the set of inputs; negative in the warm-up
    prompt: str | None = None
    negative_prompt: str | None = None
    seed: int | None = None
    width: int | None = None  # the row's own, else that of the settings
    height: int | None = None
    image: "Image.Image | None" = None  # a video's first frame, in RGB at that size
    video: "np.ndarray | None" = None  # an earlier stage's, for a step: uint8 RGB, with the frames first
    audio: "np.ndarray | None" = None  # the whole clip: mono float32 at 16 kHz
    messages: list[dict[str, Any]] | None = None  # the whole chat in OpenAI's shape, even of a lone prompt
    tools: list[dict[str, Any]] | None = None
    token_ids: list[int] | None = None  # where the set gives its prompts as tokens

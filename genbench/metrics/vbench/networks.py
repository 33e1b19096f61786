"""What the metrics ask of a scoring model. Frames are float RGB, [frames, 3, height, width]."""

from collections.abc import Sequence
from typing import Protocol

import torch

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Embedder(Protocol):
    input_size: int  # pixels on the short side

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        """One vector for each normalised frame."""


class Interpolator(Protocol):
    def __call__(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        """The frames halfway between. All are in 0 to 1, with sides that 16 divides."""


class FlowEstimator(Protocol):
    def __call__(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        """Motion in pixels, [frames, 2, height, width], from frames in -1 to 1 with sides that 8 divides."""


class Captioner(Protocol):
    input_size: int  # pixels on each side

    def __call__(
        self, frames: torch.Tensor, keywords: Sequence[str], legacy_beams: bool
    ) -> list[tuple[str, str]]:
        """The tags and the caption of each normalised frame.

        The keywords are for a captioner that has no vocabulary of its own.
        """


def finite(values: torch.Tensor) -> torch.Tensor:
    """Return the values, or raise FloatingPointError. NaN is under every threshold, and casts to black."""
    if not values.isfinite().all():
        raise FloatingPointError
    return values

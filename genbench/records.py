"""The typed records of a run folder."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

WorkloadName = Literal["video", "image", "speech"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Sample(Record):
    """One input. Its index in the set names its output."""

    index: int
    text: str | None  # the prompt, or the true transcript if there is one
    group: str = ""  # subsets and resamples keep each group's share
    dimensions: tuple[str, ...] = ()  # the VBench dimensions that it is annotated for; empty: no annotations
    style: str | None = None  # the phrase that appearance_style looks for
    scene: str | None = None  # the keywords that scene looks for
    audio: tuple[str, ...] = ()  # the files that make the clip, in order
    seconds: float | None = None


class AssetRecord(Record):
    sha256: str
    pinned: bool  # whether it was checked against a checksum or revision that its publisher gives


# What a checker found in one output, as JSON values.
Measurement = dict[str, Any]

# One score, sample by sample: index -> (amount, weight). The score is sum(amounts) / sum(weights).
Tally = dict[int, tuple[float, float]]

"""The native scorer: each video is decoded once and measured in this process."""

import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from genbench.checkers.vbench import metrics, videos
from genbench.checkers.vbench.definitions import DIMENSIONS, NETWORKS, Judges, Variant, dimensions_of
from genbench.errors import BrokenOutput
from genbench.media import Video
from genbench.records import AssetRecord, Measurement, Sample


def prepare(dimensions: Collection[str], judges: Judges, variant: Variant) -> dict[str, AssetRecord]:
    records: dict[str, AssetRecord] = {}
    for network in dict.fromkeys(NETWORKS[name] for name in DIMENSIONS if name in dimensions):
        records |= importlib.import_module(judges.module).prepare(network)
    return records


def measure(
    outputs: Sequence[tuple[Sample, Path]], judges: Judges, variant: Variant, fps: int, device: str
) -> Iterator[tuple[int, Measurement | BrokenOutput]]:
    @functools.cache
    def load(network: str) -> Any:
        return importlib.import_module(judges.module).load(network, device)

    for sample, path in outputs:
        result: Measurement | BrokenOutput
        try:
            video = videos.read(path, dimensions_of(sample), fps, judges.smallest_side)
            result = _measure_one(sample, path, video, variant, load, device)
        except BrokenOutput as error:
            result = BrokenOutput(str(error))  # without the traceback, which holds the frames
        yield sample.index, result


def _measure_one(
    sample: Sample, path: Path, video: Video, variant: Variant, load: Callable[[str], Any], device: str
) -> Measurement:
    case = metrics.Case(sample, video, variant, device)
    measurement: Measurement = {"frames": len(video.frames)}
    for dimension in dimensions_of(sample):
        judge = load(NETWORKS[dimension])
        try:
            with torch.inference_mode():
                measurement |= metrics.METRICS[dimension](case, judge)
        except FloatingPointError:
            raise videos.not_finite(path, dimension) from None
    return measurement

"""Passing image files through a scoring model, a few at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image

from genbench import media
from genbench.errors import BrokenOutput
from genbench.records import Measurement, Sample

BATCH_IMAGES = 16


def measure(
    outputs: Sequence[tuple[Sample, Path]],
    preprocess: Callable[[Image.Image], torch.Tensor],
    network: Callable[[torch.Tensor, list[Sample]], torch.Tensor],
    record: Callable[[torch.Tensor], Measurement],
) -> Iterator[tuple[int, Measurement | BrokenOutput]]:
    """`network` gives a row for each preprocessed image, and `record` makes a measurement of a finite row."""

    def read(output: tuple[Sample, Path]) -> torch.Tensor | BrokenOutput:
        try:
            return preprocess(media.read_image(output[1]))
        except BrokenOutput as fault:
            return fault

    # On an accelerator, decoding and resizing take longer than the network does.
    with ThreadPoolExecutor(min(BATCH_IMAGES, torch.get_num_threads())) as pool:
        for start in range(0, len(outputs), BATCH_IMAGES):
            batch = outputs[start : start + BATCH_IMAGES]
            readable = []
            for (sample, path), pixels in zip(batch, pool.map(read, batch), strict=True):
                if isinstance(pixels, BrokenOutput):
                    yield sample.index, pixels
                else:
                    readable.append((sample, path, pixels))
            if not readable:
                continue
            samples, paths, images = zip(*readable, strict=True)
            # cuDNN's default, TF32, would make a score depend on the device that computed it.
            with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                rows = network(torch.stack(images), list(samples)).cpu()
            for sample, path, row in zip(samples, paths, rows, strict=True):
                if row.isfinite().all():
                    yield sample.index, record(row)
                else:
                    fault = f"{path.name} cannot be measured: the network's output is all zeros or not finite"
                    yield sample.index, BrokenOutput(fault)

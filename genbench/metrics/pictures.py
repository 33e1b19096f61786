"""Statistics of a picture at its own resolution, where the scoring models see only a shrunken copy.

Most are logarithms of ratios, in which the content cancels. None means anything alone: the gate compares each with
the baseline's, prompt by prompt. metrics/statistics.py says what each one shows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from genbench.core.records import Generation, Measurement, Sample, Scoring
from genbench.metrics import motion
from genbench.metrics.base import MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.tasks import media

MIN_SIDE = 16  # pixels; a smaller output gets no statistics
TILE, TILES_ACROSS = 16, 40  # the spectrum is taken in up to 40 x 40 tiles of 16 pixels
BANDS = ((0.3, 1), (0.15, 0.27), (0.05, 0.13))  # cycles a pixel
COLOUR_PIXELS = 1 << 16
EDGE_LEVELS = 4  # a larger step counts as this much, so that a faint seam outweighs the edges of things
BLOCK_PERIOD, ANY_PHASE_PERIOD = 16, 128  # pixels
SEGMENT = 16  # pixels of a seam that step the same way, where texture steps both ways and cancels
# A dead patch's side in pixels, its range, and the step at its border.
PATCH, FLAT_LEVELS, BORDER_LEVELS = (8, 3, 12)
FRAMES = 6  # of a video, evenly spaced from the first to the last
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def measure(pixels: np.ndarray) -> dict[str, float]:
    """Return the statistics of a uint8 RGB picture."""
    if min(pixels.shape[:2]) < MIN_SIDE:
        return {}
    luma = _luma(pixels)
    return _still(pixels, luma) | _seams(luma.astype(np.int16))


def _still(pixels: np.ndarray, luma: np.ndarray) -> dict[str, float]:
    found = _detail(_band_powers(luma)) | _colours(pixels) | _patches(luma)
    return {name: float(value) for name, value in found.items()}


def _luma(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).convert("L"))


def _starts(length: int) -> np.ndarray:
    return np.linspace(0, length - TILE, min(TILES_ACROSS, 2 * length // TILE - 1)).astype(int)


def _band_powers(luma: np.ndarray) -> np.ndarray:
    """Return each tile's power in each band, as [rows, columns, bands]. White noise gives its variance."""
    from scipy.fft import rfft2

    rows, columns = map(_starts, luma.shape)
    tiles = sliding_window_view(luma, (TILE, TILE))[rows[:, None], columns].astype(np.float32)
    line = np.hanning(TILE + 2)[1:-1].astype(np.float32)
    window = np.outer(line, line) / np.square(line).sum()
    power = np.square(np.abs(rfft2((tiles - tiles.mean(axis=(2, 3), keepdims=True)) * window)))
    cycles = np.hypot(np.fft.fftfreq(TILE)[:, None], np.fft.rfftfreq(TILE)).ravel()
    bands = np.array([(low <= cycles) & (cycles <= high) for low, high in BANDS], np.float32)
    return power.reshape(len(rows), len(columns), -1) @ (bands / bands.sum(axis=1, keepdims=True)).T


def _detail(powers: np.ndarray) -> dict[str, Any]:
    """Detail is judged in the busiest tiles, and noise in the quietest. Both are amplitudes.

    The constants are well over the power that rounding adds.
    """
    tiles = powers.reshape(-1, len(BANDS)).astype(float)
    busy = tiles[tiles[:, 2] >= np.quantile(tiles[:, 2], 0.9)]
    fine, medium, coarse = np.log(busy + 0.3).mean(axis=0) / 2
    return {
        "fine_detail": fine - medium,
        "medium_detail": medium - coarse,
        "noise": np.log(np.quantile(tiles[:, 0], 0.2) + 2) / 2,
    }


def _ridges(sizes: np.ndarray) -> np.ndarray:
    """Return how far each of these mean steps stands out from those nearby, as a logarithm."""
    logs = np.log(sizes)
    return logs - np.median(sliding_window_view(np.pad(logs, 4, "reflect"), 9), axis=1)


@lru_cache(8)
def _combs(length: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return a matrix whose rows each average one comb of evenly spaced lines, their periods, and their noise."""
    from scipy.sparse import csr_array

    combs = [
        (period, np.arange(phase, length, period))
        for period in range(2, length)
        for phase in (range(period) if period <= min(ANY_PHASE_PERIOD, length // 3) else (period - 1,))
    ]
    periods, teeth = np.array([period for period, _ in combs]), np.array([len(lines) for _, lines in combs])
    lines = np.concatenate([lines for _, lines in combs])
    matrix = csr_array((np.repeat(1 / teeth, teeth), lines, np.r_[0, teeth.cumsum()]), (len(combs), length))
    return matrix, periods, teeth**-0.5


def _strongest_combs(sizes: np.ndarray) -> list[float]:
    """Return how far the strongest comb of a short period, and of a long one, stands out beyond chance."""
    ridges = _ridges(sizes)
    matrix, periods, noise = _combs(len(ridges))
    excess = matrix @ ridges - 2 * np.sqrt(np.mean(np.square(ridges))) * noise
    return [excess[kind].max(initial=0) for kind in (periods <= BLOCK_PERIOD, periods > BLOCK_PERIOD)]


def _seams(luma: np.ndarray) -> dict[str, float]:
    """Look for evenly spaced columns, and then rows, at which the levels step. `luma` must have a signed type."""
    found = []
    for turned in (luma, np.ascontiguousarray(luma.T)):
        steps = np.diff(turned[: len(turned) // SEGMENT * SEGMENT]).clip(-EDGE_LEVELS, EDGE_LEVELS)
        segments = steps.reshape(-1, SEGMENT, steps.shape[1]).sum(axis=1, dtype=steps.dtype) / SEGMENT
        blocks, _ = _strongest_combs(np.abs(steps).mean(axis=0, dtype=np.float32) + 1)
        found.append([blocks, *_strongest_combs(np.abs(segments).mean(axis=0) + 0.5)])
    return dict(zip(("blocks", "grid", "seams"), np.mean(found, axis=0).tolist(), strict=True))


def _colours(pixels: np.ndarray) -> dict[str, Any]:
    stride = int(np.sqrt(pixels.shape[0] * pixels.shape[1] / COLOUR_PIXELS)) | 1  # odd, to stay off any grid
    red, green, blue = channels = np.ascontiguousarray(pixels[::stride, ::stride].reshape(-1, 3).T)
    counts = np.array([np.bincount(channel, minlength=256) for channel in channels]) / len(red)
    ends = np.array([np.searchsorted(one.cumsum(), (0.002, 0.998)) for one in counts]) / 255
    means = counts @ np.arange(256) / 255
    # Clipping piles pixels up at the ends, and a mere change of gain leaves gaps of one level.
    inner = (counts[:, 3:-5] + 2 * counts[:, 4:-4] + counts[:, 5:-3]) / 4
    smooth = sliding_window_view(np.pad(inner, ((0, 0), (4, 4)), "edge"), 9, axis=1).mean(axis=2)
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    return {
        "contrast": np.log(np.mean(ends[:, 1] - ends[:, 0]) + 0.02),
        "black_level": ends[:, 0].mean(),
        "brightness": means @ LUMA,
        "saturation": np.log(chroma.mean() + 2),
        "warmth": means[0] - means[2],
        "tint": means[1] - (means[0] + means[2]) / 2,
        "extremes_warmth": np.mean(ends[0] - ends[2]),
        "extremes_tint": np.mean(ends[1] - (ends[0] + ends[2]) / 2),
        "banding": np.abs(np.sqrt(inner) - np.sqrt(smooth)).sum() / (np.sqrt(smooth).sum() + 1e-9),
    }


def _dead_borders(luma: np.ndarray) -> np.ndarray:
    """Return, for each strip of PATCH rows, the columns at which a flat area ends in a straight, sharp edge."""
    strips = luma[: len(luma) // PATCH * PATCH].reshape(-1, PATCH, luma.shape[1])
    extremes = np.array([strips.max(axis=1), strips.min(axis=1)], np.int16)

    def rightwards(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        # Five flat columns, then two that an encoder may have smeared, then the other side.
        top = np.maximum.reduce([high[:, start : start - PATCH] for start in range(5)])
        bottom = np.minimum.reduce([low[:, start : start - PATCH] for start in range(5)])
        step = np.maximum(low[:, PATCH - 1 : -1] - top, bottom - high[:, PATCH - 1 : -1])
        return (top - bottom <= FLAT_LEVELS) & (step > BORDER_LEVELS)

    return rightwards(*extremes) | rightwards(*extremes[..., ::-1])[:, ::-1]


def _black(luma: np.ndarray) -> np.ndarray:
    rows, columns = (length // PATCH for length in luma.shape)
    strips = luma[: rows * PATCH, : columns * PATCH].reshape(rows, PATCH, columns, PATCH)
    return strips.max(axis=1).max(axis=2) <= FLAT_LEVELS


def _patches(luma: np.ndarray) -> dict[str, Any]:
    """A dead patch has borders both ways, which a horizon or a wall has not."""
    borders = min(_dead_borders(one).sum(axis=1).mean() for one in (luma, np.ascontiguousarray(luma.T)))
    return {"black_area": np.log(_black(luma).mean() + 0.02), "dead_patches": np.log1p(np.sqrt(borders))}


def measure_video(frames: Sequence[Any]) -> dict[str, float]:
    """Return the mean statistics of a few of these PyAV frames, and those of the motion in all of them."""
    size = {"width": frames[0].width, "height": frames[0].height}
    if min(size.values()) < MIN_SIDE:
        return {}
    places = np.unique(np.linspace(0, len(frames) - 1, FRAMES).round().astype(int))
    stills, total = [], np.zeros((size["height"], size["width"]), np.float32)
    for place in places:
        pixels = frames[place].to_ndarray(format="rgb24", **size)
        stills.append(_still(pixels, luma := _luma(pixels)))
        total += luma
    found = {name: float(np.mean([still[name] for still in stills])) for name in stills[0]}
    found |= _seams(total / len(places))  # seams stay in place while the content moves
    if len(frames) < motion.MIN_FRAMES:
        return found
    detail = [still["fine_detail"] + still["medium_detail"] for still in stills]
    decay = float(np.polyfit(places / places[-1], detail, 1)[0])
    return found | {"late_detail": decay} | motion.measure(frames)


def place(name: str, pixels: np.ndarray) -> tuple[int, int]:
    """Return the (x, y) about which to crop an RGB picture, to show a fault in the statistic of that name."""
    from scipy.ndimage import uniform_filter

    luma = _luma(pixels)
    if name in ("black_area", "dead_patches"):
        interest = (_black if name == "black_area" else _dead_borders)(luma).astype(float)
    else:  # detail shows where the picture is busiest, and the other faults where it is calm
        interest = np.log(_band_powers(luma)[..., 2] + 1) * (1 if "detail" in name else -1)
    row, column = np.unravel_index(uniform_filter(interest, 5).argmax(), interest.shape)
    height, width = luma.shape
    return int((column + 0.5) * width / interest.shape[1]), int((row + 0.5) * height / interest.shape[0])


@dataclass(frozen=True)
class PictureChecker(MeanChecker):
    name = "picture statistics"
    video: bool = False

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(outputs, self._measure)

    def _measure(self, sample: Sample, path: Path) -> Measurement:
        if self.video:
            found = measure_video(media.read_video(path).frames)
        else:
            found = measure(np.asarray(media.read_image(path)))
        return {name: round(value, 4) for name, value in found.items()}

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        return {name: (value, 1.0) for name, value in measurement.items()}


def checker(generation: Generation, scoring: Scoring) -> PictureChecker:
    return PictureChecker(video=generation.frames is not None)

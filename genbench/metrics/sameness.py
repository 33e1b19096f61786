"""How like the baseline's output a stage's is, for the stages of a pipeline that have nothing else to be scored by.

It is 100 for an equal output, and in a run that has no baseline, which is then its own. Texts are compared word by
word, pixels by SSIM, and sounds by the cosine of their spectrograms.
"""

from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz import utils
from rapidfuzz.distance import Indel

from genbench.core.names import RECORDED
from genbench.core.records import Generation, Measurement, Sample, Scoring
from genbench.metrics import similarity
from genbench.metrics.base import MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.tasks.step import Step

FRAMES_COMPARED = 5
WINDOW = 512  # samples at 16 kHz


class SamenessChecker(MeanChecker):
    name = "sameness"

    def __init__(self, task: Step) -> None:
        self.task = task

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(outputs, self._compare)

    def _compare(self, sample: Sample, path: Path) -> Measurement:
        ours, theirs = (self.task.read(Path(one)) for one in (path, sample.reference.get(RECORDED, path)))
        if (kind := self.task.kind_of(ours)) != self.task.kind_of(theirs):
            return {"share": 0.0}
        compare = {"text": _of_texts, "audio": _of_sounds}.get(kind, _of_pixels)
        ours, theirs = map(self.task.as_input, (ours, theirs))
        return {"share": 1.0 if np.array_equal(ours, theirs) else compare(ours, theirs)}

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        return {"sameness": (100 * measurement["share"], 1.0)}


def _of_texts(ours: Any, theirs: Any) -> float:
    words = [utils.default_process(text).split() for text in (ours, theirs)]
    # A script without spaces is compared by its characters.
    return Indel.normalized_similarity(*(words if len(words[1]) > 1 else (ours, theirs)))


def _of_pixels(ours: Any, theirs: Any) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    if ours.ndim == 4:
        places = np.unique(np.linspace(0, len(ours) - 1, FRAMES_COMPARED).round().astype(int))
        ours, theirs = ours[places], theirs[places]
    return max(0.0, similarity.between(ours, theirs).get("ssim", 0.0))


def _of_sounds(ours: Any, theirs: Any) -> float:
    length = -(-max(len(ours), len(theirs), 1) // WINDOW) * WINDOW
    windows = (np.pad(one, (0, length - len(one))).reshape(-1, WINDOW) for one in (ours, theirs))
    # The root brings out the quiet bands, and the larger norm makes a change of level count.
    first, second = (np.sqrt(np.abs(np.fft.rfft(one * np.hanning(WINDOW)))).ravel() for one in windows)
    return float(np.nan_to_num(first @ second / max(first @ first, second @ second, 1e-12)))


def checker(generation: Generation, scoring: Scoring) -> SamenessChecker:
    return SamenessChecker(Step(generation))

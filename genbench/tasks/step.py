"""A step of the user's own in a pipeline, such as an upscaler. It may take and give any kind of output."""

import json
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from genbench.core.errors import BrokenOutput
from genbench.core.records import Generation, Sample
from genbench.tasks import media
from genbench.tasks.base import InputSet, Kind, Task
from genbench.tasks.pipeline import INPUT_KINDS
from genbench.tasks.pixels import TextToImage, TextToVideo
from genbench.tasks.speech import SpeechToText
from genbench.tasks.tts import TextToSpeech

DEFAULT_FPS = 16
# The task whose outputs are of each kind, and which therefore converts, saves and reads them.
FORMS: dict[Kind, type[Task]] = {
    "text": SpeechToText,
    "audio": TextToSpeech,
    "image": TextToImage,
    "video": TextToVideo,
}
SUFFIXES = [task.suffix for task in FORMS.values()]
BY_AXES: dict[int, Kind] = {1: "audio", 3: "image", 4: "video"}


class Step(Task):
    title, summary = "A step of your own", ""
    options = ("seed", "width", "height", "fps")
    default_profile: ClassVar = {"inputs": "", "samples": 100}
    takes: ClassVar = INPUT_KINDS
    unit, volume_unit, priced_unit = "output", "outputs", "output"
    suffix, lossless = "", False
    default_metrics = main_scores = ("sameness",)

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        timed = generation.replace(fps=generation.fps or DEFAULT_FPS)
        self._forms = {kind: task(timed) for kind, task in FORMS.items()}

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        raise NotImplementedError("a step's inputs are its pipeline's")

    def parameters(self, sample: Sample, seed: int) -> dict[str, Any]:
        return {
            "seed": seed,
            "width": self.generation.width,
            "height": self.generation.height,
        } | sample.inputs

    def receive(self, value: object) -> Callable[[], Any]:
        if isinstance(value, dict):  # such as a classifier's answer, which a later prompt can hold
            return lambda: json.dumps(value, ensure_ascii=False, default=str)
        listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
        if isinstance(value, str):
            kind: Kind = "text"
        elif isinstance(value, Sequence) and listed and len(value) == 2 and isinstance(value[1], Real):
            kind = "audio"
        elif isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim == 3):
            kind = "image"
        elif listed or (isinstance(value, np.ndarray) and value.ndim == 4):
            kind = "video"
        else:
            raise BrokenOutput(
                f"is of the type {type(value).__name__}, where a string, a dict, an image, a list of frames, or a "
                "pair of samples and their rate is needed"
            )
        return self._forms[kind].receive(value)

    def kind_of(self, data: Any) -> Kind:
        return "text" if isinstance(data, str) else BY_AXES.get(data.ndim, "image")

    def suffix_for(self, data: Any) -> str:
        return FORMS[self.kind_of(data)].suffix

    def as_input(self, data: Any) -> Any:
        return self._forms[self.kind_of(data)].as_input(data)

    def output_bytes(self) -> int:
        return 2_000_000

    def save(self, data: Any, path: Path) -> None:
        if isinstance(data, str):
            path.write_bytes(data.encode())
        else:
            self._forms[self.kind_of(data)].save(data, path)

    def read(self, path: Path) -> Any:
        kind: Kind = next((kind for kind, task in FORMS.items() if task.suffix == path.suffix), "text")
        if kind == "video":  # at whatever rate it has
            return media.read_video(path).rgb()
        return path.read_bytes().decode(errors="replace") if kind == "text" else self._forms[kind].read(path)

    def wrong_shape(self, sample: Sample, data: Any) -> str | None:
        is_pixels = self.kind_of(data) in ("image", "video")
        if is_pixels and (data.ndim not in (3, 4) or data.shape[-1] != 3 or not data.size):
            return f"has the shape {list(data.shape)}, where rows of RGB pixels are needed"
        return None

    def inspect(self, sample: Sample, data: Any) -> str | None:
        return self.wrong_shape(sample, data)

"""The tasks that make pixels from prompts: text to image, and text or image to video."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageOps

from genbench.core.errors import BrokenOutput
from genbench.core.records import Sample
from genbench.tasks import media, prompts
from genbench.tasks.base import InputSet, Task

BLANK_LEVELS = 3  # an output whose colours span fewer levels than this shows nothing
HEEDED_CHARACTERS = 200  # fewer than the 77 tokens of CLIP hold

FRAMES_COMPARED = 3  # of a video: the first, the middle one and the last
ROW_SETTINGS = ("seed", "negative_prompt", "width", "height")
STRIDE = 64  # sides that are multiples of it suit every model
MAX_GROWTH = 16  # in pixels: a log that asks for more is of another model, and this one may not fit in memory

Picture = Image.Image | np.ndarray


class PixelTask(Task):
    options: ClassVar[tuple[str, ...]] = (
        *("prompts", "repeats", "width", "height", "negative_prompt", "seed", "latent", "steps", "guidance"),
        *("lora", "set", "step_cache", "ranks", "parallel", "offload", "workflow", "node", "alignment_model"),
    )
    known_sets = prompts.KNOWN

    @abstractmethod
    def shape(self, sample: Sample | None = None) -> tuple[int, ...]:
        """Return the shape of one output. A sample may have a size of its own."""

    @abstractmethod
    def stills(self, path: Path) -> tuple[int, np.ndarray]:
        """Return a saved output's count of frames, and the few of them that are compared or shown."""

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        return prompts.load(source)

    def content(self, samples: Sequence[Sample]) -> list[Any]:
        listed: list[Any] = [
            [
                one.prompt,
                sorted(one.reference.get("dimensions", ())),
                *map(one.reference.get, ("style", "scene")),
            ]
            for one in samples
        ]
        rows = [{name: one.inputs[name] for name in ROW_SETTINGS if name in one.inputs} for one in samples]
        return [*listed, rows] if any(rows) else listed

    def load(self, sample: Sample) -> dict[str, Any]:
        path = sample.file("image")
        return self.fit(sample, {"image": np.asarray(media.read_input_image(path))}) if path else {}

    def fit(self, sample: Sample, decoded: Mapping[str, np.ndarray]) -> dict[str, Any]:
        given, size = Image.fromarray(decoded["image"]), self.generation.size(sample)
        return {"image": np.asarray(ImageOps.fit(given, size, Image.Resampling.LANCZOS))}

    def parameters(self, sample: Sample, seed: int) -> dict[str, Any]:
        width, height = self.generation.size(sample)
        usual = {"seed": seed, "negative_prompt": self.generation.negative_prompt}
        return usual | sample.inputs | {"width": width, "height": height}

    def sizes(self, sample: Sample) -> dict[str, float]:
        own = {"steps": self.generation.steps, "frames": self.generation.frames}
        sizes = {"pixels": math.prod(self.generation.size(sample)), "images": 1} | own
        return {name: value for name, value in sizes.items() if value}

    def resized(self, sample: Sample, sizes: Mapping[str, float]) -> dict[str, Any]:
        sides = self.generation.size(sample)
        growth, stride = sizes.get("pixels", 0) / math.prod(sides), math.gcd(STRIDE, *sides)
        width, height = (stride * max(1, round(side * math.sqrt(growth) / stride)) for side in sides)
        applies = 0 < growth <= MAX_GROWTH and (width, height) != sides
        return {"width": width, "height": height} if applies else {}

    def output_names(self, sample: Sample, repeats: int) -> set[str]:
        return {f"{sample.prompt}-{sample.index % repeats}"}  # as VBench names its videos

    def further_metrics(self, samples: Sequence[Sample], reads_prompts: bool) -> list[str]:
        return ["first_frame"] * any("image" in one.media for one in samples) + ["alignment"] * reads_prompts

    @staticmethod
    def copies(twins: Sequence[Sequence[Sample]], total: int) -> dict[int, int]:
        def heeded(sample: Sample) -> tuple[object, ...]:
            """Return what a model surely reads: tokenizers may ignore case, spacing and the end of a long prompt."""
            return "".join(sample.prompt.casefold()[:HEEDED_CHARACTERS].split()), *sample.digests.values()

        return {
            one.index: first.index for first, *rest in twins for one in rest if heeded(one) != heeded(first)
        }

    def wrong_shape(self, sample: Sample, data: Any) -> str | None:
        shape = self.shape(sample)
        return None if data.shape == shape else f"has the shape {list(data.shape)}, not {list(shape)}"

    def inspect(self, sample: Sample, data: Any) -> str | None:
        if fault := self.wrong_shape(sample, data):
            return fault
        rows = data.reshape(-1, data.shape[-2], 3)  # reducing whole rows first is many times quicker
        if (rows.max(0).max(0) - rows.min(0).min(0)).max() < BLANK_LEVELS:
            return "is blank: all its pixels have one colour"
        return None


class TextToImage(PixelTask):
    title, summary = "Text to image", "Time text-to-image, and gate it on FID and CLIP."
    required = ("width", "height")
    gives = "image"
    requests_at_once = 32
    unit, volume_unit, priced_unit, priced_count = "image", "images", "1,000 images", 1000
    suffix, other_suffixes = ".png", (".jpg", ".jpeg", ".webp")
    gallery_size = (24, 6)
    default_metrics, main_scores = ("fid", "clip", "pictures"), ("clip", "fid")

    def shape(self, sample: Sample | None = None) -> tuple[int, ...]:
        width, height = self.generation.size(sample)
        return (height, width, 3)

    def receive(self, value: object) -> Callable[[], np.ndarray]:
        return partial(rgb, picture(value))

    def output_bytes(self) -> int:
        return math.prod(self.shape()) * 3 // 4 + 16384  # a PNG, and its features for the FID

    def save(self, data: Any, path: Path) -> None:
        media.write_image(path, data)

    def read(self, path: Path) -> np.ndarray:
        return np.asarray(media.read_image(path))

    def stills(self, path: Path) -> tuple[int, np.ndarray]:
        return 1, self.read(path)[None]

    def dimensions(self, path: Path) -> dict[str, int]:
        width, height = media.read_image(path).size
        return {"width": width, "height": height}


class TextToVideo(PixelTask):
    title, summary = "Text to video", "Time text-to-video, and gate it on VBench."
    options = (*PixelTask.options, "frames", "fps", "scorer", "variant")
    required = ("width", "height", "frames", "fps")
    takes: ClassVar = {"prompt": "text", "image": "image"}
    gives = "video"
    unit, volume_unit, priced_unit = "video", "videos", "video"
    suffix, other_suffixes = ".mp4", (".webm", ".gif", ".webp")
    lossless = False
    gallery_size = (12, 4)
    default_metrics, main_scores = ("vbench", "pictures"), ("vbench",)

    def shape(self, sample: Sample | None = None) -> tuple[int, ...]:
        width, height = self.generation.size(sample)
        return (self.generation.frames or 0, height, width, 3)

    def receive(self, value: object) -> Callable[[], np.ndarray]:
        if not isinstance(value, Iterable):
            raise BrokenOutput(f"is of the type {type(value).__name__}, where a sequence of frames is needed")
        frames = [picture(frame) for frame in value]

        def stacked() -> np.ndarray:
            try:
                return np.stack([rgb(frame) for frame in frames])
            except ValueError:
                raise BrokenOutput("has no frames, or frames of several shapes") from None

        return stacked

    def output_bytes(self) -> int:
        return math.prod(self.shape()) // 16 + 4096

    def save(self, data: Any, path: Path) -> None:
        media.write_video(path, data, self.generation.fps or 0)

    def read(self, path: Path) -> np.ndarray:
        video = media.read_video(path)
        if abs(video.fps - (self.generation.fps or 0)) > 0.01:
            raise BrokenOutput(f"{path.name} has {float(video.fps):g} fps, not {self.generation.fps}")
        return video.rgb()

    def stills(self, path: Path) -> tuple[int, np.ndarray]:
        video = media.read_video(path)
        places = np.unique(np.linspace(0, len(video.frames) - 1, FRAMES_COMPARED).round().astype(int))
        return len(video.frames), media.Video([video.frames[place] for place in places], video.fps).rgb()

    def dimensions(self, path: Path) -> dict[str, int]:
        frames = media.read_video(path).frames
        return {"frames": len(frames), "width": frames[0].width, "height": frames[0].height}


def picture(value: object) -> Picture:
    """Return a PIL image or a uint8 array that is wholly in memory, or raise BrokenOutput."""
    if isinstance(value, Image.Image):
        value.load()
        return value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        return value
    kind = (
        f"an array of {value.dtype}"
        if isinstance(value, np.ndarray)
        else f"of the type {type(value).__name__}"
    )
    raise BrokenOutput(f"is {kind}, where a PIL image or a uint8 array is needed")


def rgb(value: Picture) -> np.ndarray:
    """Return a copy of the pixels, as an engine may use its buffer again."""
    return np.array(media.as_shown(value) if isinstance(value, Image.Image) else value)

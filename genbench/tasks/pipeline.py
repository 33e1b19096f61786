"""A pipeline as a whole, and how each stage's sample is made from the pipeline's and from earlier outputs."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from genbench.core import limits
from genbench.core.errors import BrokenOutput
from genbench.core.records import Link, Media, Sample
from genbench.tasks import audio, media
from genbench.tasks.base import InputSet, Kind, Task

INPUT_KINDS: dict[str, Kind] = {"prompt": "text", "image": "image", "audio": "audio", "video": "video"}
BY_KIND = "input"  # in place of an input's name: whichever one takes that kind of output
COLUMNS = "columns"  # of a sample's inputs, and of its reference: the cells of its row that the stages read
# {name} is filled in, and {{name}} stands for itself in single braces. Other braces, such as JSON's, are text.
PLACEHOLDER = re.compile(r"\{(\{[\w -]+\})\}|\{(\w[\w -]*)\}")


class Value(NamedTuple):
    """An earlier output, or an input of the sample, as `Task.as_input` gives it."""

    kind: Kind
    data: Any
    media: Media | None = None  # None for text


class Pipeline(Task):
    """It declares the whole. Its inputs are read by its first stage's task, and its outputs are its last stage's."""

    title, summary = "Pipeline", "Time a chain of models, and gate each stage and the final output."
    options = ("pipeline", "dataset", "prompts", "pack")
    lacks = (
        *("engine", "model", "profile", "weights", "dtype", "batch_size", "optimise", "workers", "declare"),
        *("endpoint", "dialect", "poll_interval", "request_timeout", "system", "rules", "fail_fast"),
    )
    takes: ClassVar = {"prompt": "text", "image": "image", "audio": "audio"}
    measures = tuple(name for name in limits.MEASURES if name != "latency")
    unit, volume_unit, priced_unit, priced_count = "request", "requests", "1,000 requests", 1000
    suffix, lossless = "", False
    default_metrics, main_scores = (), ("sameness",)  # its scores are its last stage's

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        raise NotImplementedError("the first stage's task reads the inputs")

    def load(self, sample: Sample) -> dict[str, Any]:
        loaded: dict[str, Any] = {"audio": (audio.read_clip(sample),)} if "audio" in sample.media else {}
        path = sample.file("image")
        return loaded | ({"image": np.asarray(media.read_input_image(path))} if path else {})

    def sizes(self, sample: Sample) -> dict[str, float]:
        return {"audio_seconds": sample.seconds} if sample.seconds else super().sizes(sample)

    @staticmethod
    def varied(prompt: str, number: int) -> str:
        return prompt  # each stage's task varies its own

    def receive(self, value: object) -> Callable[[], Any]:
        raise NotImplementedError("each stage's task receives its own outputs")

    def save(self, data: Any, path: Path) -> None:
        raise NotImplementedError("each stage's task saves its own outputs")

    def read(self, path: Path) -> Any:
        raise NotImplementedError("each stage's task reads its own outputs")

    def inspect(self, sample: Sample, data: Any) -> str | None:
        raise NotImplementedError("each stage's task inspects its own outputs")


def sources(inputs: Mapping[str, str]) -> list[str]:
    """Return the names of the stages and columns that these inputs read."""
    named = (
        [name for _, name in PLACEHOLDER.findall(value) if name] if key == "prompt" else [value]
        for key, value in inputs.items()
    )
    return list(dict.fromkeys(name for names in named for name in names))


def fill(template: str, values: Mapping[str, Value]) -> str:
    """Fill a template in one pass, so that braces in a sample or in a model's output stay text."""
    return PLACEHOLDER.sub(lambda found: found[1] or _of_kind(values, found[2], ["text"]).data, template)


def _of_kind(values: Mapping[str, Value], name: str, kinds: Sequence[Kind]) -> Value:
    if (value := values[name]).kind not in kinds:
        raise BrokenOutput(
            f"could not be made: {name} gave {value.kind}, where {' or '.join(kinds)} is needed"
        )
    return value


def own_values(sample: Sample, loaded: Mapping[str, Any]) -> dict[str, Value]:
    """Return what the stages may read of the pipeline's sample. `loaded` has its decoded media, by name."""
    texts = sample.inputs.get(COLUMNS, {}) | {"prompt": sample.prompt}
    return {name: Value("text", text) for name, text in texts.items()} | {
        name: Value(INPUT_KINDS[name], loaded.get(name), one) for name, one in sample.media.items()
    }


def stage_inputs(link: Link, task: Task, values: Mapping[str, Value]) -> dict[str, Value]:
    """Return a stage's inputs by their names, or raise BrokenOutput if a step gave the wrong kind of output."""
    found = {}
    for key, source in link.inputs.items():
        if key == "prompt":
            found[key] = Value("text", fill(source, values))
        elif key == BY_KIND:
            value = _of_kind(values, source, list(task.takes.values()))
            found[next(name for name, kind in task.takes.items() if kind == value.kind)] = value
        else:
            found[key] = _of_kind(values, source, [task.takes[key]])
    return found


def stage_sample(whole: Sample, link: Link, inputs: Mapping[str, Value], first: bool) -> Sample:
    """Return a stage's sample. The first stage also has the row's own inputs, settings and reference."""
    own = whole if first else Sample(index=whole.index, group=whole.group)
    answer = whole.reference.get(COLUMNS, {}).get(link.reference)
    return own.replace(
        inputs=_without_columns(own.inputs) | {key: one.data for key, one in inputs.items() if not one.media},
        media=own.media | {key: one.media for key, one in inputs.items() if one.media},
        reference=_without_columns(own.reference) | ({"text": answer} if answer else {}),
    )


def _without_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != COLUMNS}

"""What a task declares. The rest of genbench asks the task, and never tests which one it has."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from genbench.core.names import Scenario
from genbench.core.records import AssetRecord, Bounds, Generation, Sample
from genbench.tasks import media

Kind = Literal["text", "audio", "image", "video"]


@dataclass(frozen=True)
class InputSet:
    name: str  # the known set's name, else the file's or folder's
    samples: tuple[Sample, ...]  # a sample's index is its position
    official: str | None = None  # "vbench", "coco" or "librispeech" when the content is MLPerf's
    assets: dict[str, AssetRecord] = field(default_factory=dict)  # hashes that change when any input changes
    warnings: tuple[str, ...] = ()  # for the run to show and record, such as a column that is not used
    digests: dict[str, str] = field(default_factory=dict)  # each media file's sha256, by its absolute path


class Task(ABC):
    title: ClassVar[str]
    summary: ClassVar[str]  # its command's line in --help

    # Its inputs and parameters.
    options: ClassVar[tuple[str, ...]] = ()  # those of its command, besides the ones that every task has
    lacks: ClassVar[tuple[str, ...]] = ()  # of the latter, those that it does not take
    required: ClassVar[tuple[str, ...]] = ()  # the fields of Generation that a profile must set
    known_sets: ClassVar[tuple[str, ...]] = ()  # the names that `inputs` takes in place of a path
    default_profile: ClassVar[Mapping[str, Any]] = {}  # its fields, where no model family ships one
    # Fields of Generation for the user's own inputs, as a shipped profile's suit only its own set.
    own_inputs: ClassVar[Mapping[str, Any]] = {}
    general_profile: ClassVar[str | None] = None  # a shipped one whose settings suit whatever a server runs
    ingests: ClassVar[bool] = False  # whether an engine must index its `documents` before it takes requests
    default_scenario: ClassVar[Scenario] = "single-stream"
    requests_at_once: ClassVar[int] = 8  # to a server in Offline: enough for one node of eight accelerators

    # Its unit of work.
    unit: ClassVar[str]  # what one sample is called
    work_unit: ClassVar[str | None] = None  # what `work` counts, where samples differ in size
    volume_unit: ClassVar[str]  # what a daily volume counts
    work_per_volume: ClassVar[float] = 1  # the `work` in one of the volume's units
    priced_unit: ClassVar[str]  # what a price is quoted for
    priced_count: ClassVar[int] = 1  # of the volume's units in that

    # Its kind of output.
    outputs_name: ClassVar[str] = "Outputs"  # as a sentence begins with them
    suffix: ClassVar[str]  # of a saved output
    other_suffixes: ClassVar[tuple[str, ...]] = ()  # that other tools' outputs may have
    interchangeable_formats: ClassVar[bool] = False  # whether such tools save one output under several
    lossless: ClassVar[bool] = True  # whether a saved output holds exactly what the engine returned
    streams: ClassVar[bool] = False  # whether an engine may return an iterator of chunks, which `join` joins
    gallery_size: ClassVar[tuple[int, int]] = (20, 6)  # the outputs that a page shows, and the pairs of them

    # What a limit can be set on besides latency, each a key of limits.MEASURES that `times` returns.
    measures: ClassVar[tuple[str, ...]] = ()

    # For pipelines: the kind of each input that an earlier stage may give it, the main one first, and of its output.
    takes: ClassVar[Mapping[str, Kind]] = {"prompt": "text"}
    gives: ClassVar[Kind] = "text"

    default_metrics: ClassVar[tuple[str, ...]]
    main_scores: ClassVar[tuple[str, ...]]  # those that summaries lead with
    # Whether a profile's target holds for another model on its inputs.
    target_suits_any_model: ClassVar[bool] = False

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def inputs(self, source: str, pack: bool = False) -> InputSet:
        """Read a known set by its name, or the user's file or folder."""

    def pinned(self) -> dict[str, Any]:
        """Return the fields of Generation that fix where the files are that it names, and what they hold."""
        return {}

    def documents(self, afresh: bool = False) -> Mapping[str, str]:
        """Return the texts to ingest, by name, or raise InputError if they are no longer the pinned ones."""
        return {}

    def remarks(self) -> list[str]:
        """Return warnings about the files that its settings name."""
        return []

    def content(self, samples: Sequence[Sample]) -> list[Any]:
        """Return what identifies a set, whatever file it came in. Baselines are matched by its digest."""
        return [[sample.inputs, sample.reference] for sample in samples]

    def load(self, sample: Sample) -> dict[str, Any]:
        """Decode a sample's media into the fields of a Request. This is not timed."""
        return {}

    def fit(self, sample: Sample, decoded: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Return the fields of a Request for media that are in memory, in the forms that `as_input` gives."""
        return {name: (data,) if name == "audio" else data for name, data in decoded.items()}

    def parameters(self, sample: Sample, seed: int) -> dict[str, Any]:
        """Return a sample's inputs, with the run's settings in place of those that it lacks."""
        return sample.inputs

    @staticmethod
    def varied(prompt: str, number: int) -> str:
        """Return a prompt that no cache knows, and that takes the same work."""
        return f"{number}. {prompt}"

    def label(self, sample: Sample) -> str:
        """Return what a report calls the sample."""
        return sample.prompt or f"Sample {sample.index}"

    def output_names(self, sample: Sample, repeats: int) -> set[str]:
        """Return the names, without a suffix, that other tools give this sample's output."""
        return set()

    @staticmethod
    def work(sample: Sample) -> float:
        """Return the sample's size in `work_unit`."""
        return 1

    def sizes(self, sample: Sample) -> dict[str, float]:
        """Return a sample's sizes as a request log names them: see traffic.SIZES."""
        return {"characters": len(sample.prompt)} if sample.prompt else {}

    def resized(self, sample: Sample, sizes: Mapping[str, float]) -> dict[str, Any]:
        """Return the inputs to change so that the sample has these sizes, as far as one request can set them."""
        return {}

    def produced(self, data: Any, tokens: int | None) -> float | None:
        """Return a valid output's size in `work_unit`, where that is the work and the sample's size is not."""
        return None

    def times(
        self, data: Any, tokens: int | None, chunks: Sequence[tuple[float, float]], latency_s: float
    ) -> dict[str, float]:
        """Return a valid output's `measures`, given the seconds since the request and the size of each chunk."""
        return {}

    def kind_of(self, data: Any) -> Kind:
        return self.gives

    def suffix_for(self, data: Any) -> str:
        """Return the suffix under which an output is saved. A file that a server encoded keeps its own."""
        return (isinstance(data, bytes) and media.suffix_of(data)) or self.suffix

    def as_input(self, data: Any) -> Any:
        """Return an output as a later stage reads it: a string, mono float32 at 16 kHz, or uint8 RGB pixels."""
        return data

    def honest_scores(self) -> dict[str, tuple[Bounds, str]]:
        """Return the bounds that a run fails outside of, whatever its baseline, each with what would cause that."""
        return {}

    def further_metrics(self, samples: Sequence[Sample], reads_prompts: bool) -> list[str]:
        """Return the metrics that these samples add. `reads_prompts`: a scoring model can read their prompts."""
        return []

    @abstractmethod
    def receive(self, value: object) -> Callable[[], Any]:
        """Check the type of what a user's engine returned, or raise BrokenOutput.

        The returned function copies it into genbench's own form. It is called once the clock has stopped.
        """

    def size(self, data: Any) -> float:
        """Return the size of a chunk that has been through `receive`, as `times` is given it."""
        return len(data)

    def join(self, chunks: Sequence[Any]) -> Any:
        """Return the output that these chunks make, each of which has been through `receive`."""
        raise NotImplementedError(f"{self.title} does not stream")

    def output_bytes(self) -> int:
        """Return a generous size for one saved output."""
        return 8192

    @abstractmethod
    def save(self, data: Any, path: Path) -> None:
        """Encode an engine's output."""

    @abstractmethod
    def read(self, path: Path) -> Any:
        """Decode a saved output, or raise BrokenOutput."""

    def dimensions(self, path: Path) -> dict[str, int]:
        """Return the fields of Generation that a saved output shows, or raise BrokenOutput."""
        return {}

    @staticmethod
    def copies(twins: Sequence[Sequence[Sample]], total: int) -> dict[int, int]:
        """Of groups of samples with identical outputs, find those whose inputs differ too much for that to be honest.

        Returns the index of each such sample, with that of the sample whose output it has.
        """
        return {}

    def loop(self, data: Any) -> float:
        """Return the share of an output that only repeats itself."""
        return 0

    def wrong_shape(self, sample: Sample, data: Any) -> str | None:
        """Say why an output is not even of the form that can be saved, if it is not."""
        return None

    @abstractmethod
    def inspect(self, sample: Sample, data: Any) -> str | None:
        """Say what makes an output invalid, if anything does."""


def json_digest(content: object) -> str:
    """Return the sha256 of a value as JSON."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def raw_bytes(data: np.ndarray | str | bytes | None) -> np.ndarray:
    """Return an output's bytes, flat, and not copied where that can be avoided."""
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1)
    return np.frombuffer(data.encode() if isinstance(data, str) else data or b"", np.uint8)


def content_digest(data: np.ndarray | str | bytes | None) -> str:
    """Return the sha256 of a decoded output: two files may differ in their metadata alone."""
    return hashlib.sha256(raw_bytes(data).data).hexdigest()

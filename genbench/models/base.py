"""What every family and engine offers."""

import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from genbench import tasks
from genbench.core.engine_use import EngineUse
from genbench.core.errors import InputError
from genbench.core.history import Work
from genbench.core.names import Fed, Offload
from genbench.core.records import AssetRecord, Profile, Sample, Settings
from genbench.hardware import machine
from genbench.models import architectures, files, listing
from genbench.models.listing import Files, Listing
from genbench.tasks.base import raw_bytes

if TYPE_CHECKING:
    import torch

    from genbench.models.kernels.tracing import Call

WARM_UP_INDEX = -1  # of a sample that only has to build the kernels, for a family that `abridges_warm_up`


def is_denoiser(network: str) -> bool:
    return network.startswith(("transformer", "unet"))


@dataclass(frozen=True)
class Placement:
    name: "str | torch.device"
    group: Any = None  # the torch.distributed group whose processes share each sample; None: this one alone

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.name)


@dataclass(frozen=True, eq=False)  # compared by identity: one sample may be asked for twice at once
class Request:
    """A sample in host memory, after the preparation that MLPerf leaves untimed."""

    sample: Sample  # without its reference
    audio: tuple[np.ndarray, ...] = ()  # at 16 kHz: the whole clip, or the windows that its family cuts
    image: np.ndarray | None = None  # a video's first frame: uint8 RGB, at the size of the output
    video: np.ndarray | None = None  # an earlier stage's, for a step of the user's
    varied: bool = False  # so that no cache knows it


@dataclass(frozen=True)
class Output:
    """One result in host memory: uint8 RGB pixels, text, or a file as a server encoded it."""

    data: np.ndarray | str | bytes | None
    problem: str | None = None  # what the system itself saw go wrong, such as NaN before the cast to uint8
    tokens: int | None = None
    _: KW_ONLY
    token_ids: Sequence[int] = ()  # of a reply, with its EOS, where the system gives them
    counts: dict[str, int] = field(default_factory=dict)  # such as prompt_tokens and cached_tokens
    stages_s: dict[str, float] = field(default_factory=dict)  # this sample's share of its batch's time
    work: Work = field(default_factory=Work)
    cut_off: bool = False  # by the limit on tokens
    # Of a text that was counted afterwards: the characters up to each token's end.
    token_ends: Sequence[int] = ()
    skipped_s: float = 0  # its share of the time of the passes that an abridged warm-up left out
    failed: bool = False  # the problem is an error or a timeout, which a limit on the error rate may allow
    stages: "dict[str, StageOutput]" = field(default_factory=dict)  # of a pipeline; `data` is the last's
    fed: Fed | None = None
    pending: "Callable[[], Output] | None" = None  # converts a user's output, once the clock has stopped

    def resolved(self) -> "Output":
        return self.pending() if self.pending else self

    def raw(self) -> np.ndarray:
        return raw_bytes(self.data)

    @property
    def nbytes(self) -> int:
        return sum(one.output.nbytes for one in self.stages.values()) or self.raw().size

    def in_tokens(self, chunks: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
        """Return chunks of characters with the number of tokens that each completes, if `token_ends` tells it."""
        if not self.token_ends:
            return list(chunks)
        totals = [bisect_right(self.token_ends, total) for total in accumulate(size for _, size in chunks)]
        return [(at_s, b - a) for (at_s, _), (a, b) in zip(chunks, pairwise([0, *totals]), strict=True)]


@dataclass(frozen=True)
class StageOutput:
    """What one stage of a pipeline did with a request. Its fields are those of a line of the journal."""

    sample: Sample
    output: Output
    issued_s: float
    latency_s: float
    wait_s: float
    swap_s: float
    chunks: Sequence[tuple[float, float]]


@dataclass  # one is made for each token, and a frozen one takes three times as long
class Chunk:
    """A notice that part of an output has reached host memory. The Output that follows holds all of it."""

    size: float  # in characters, samples or whatever the output's length counts
    token_ids: Sequence[int] = ()  # of the first chunk that holds anything: all of the reply's so far
    at: float | None = None  # when it arrived, by time.perf_counter, if that was before this notice


@dataclass(frozen=True)
class Ingested:
    """What an engine returns from `ingest(documents)`, which it has if its task `ingests`."""

    passages: int | None = None
    stages_s: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


# Given the number of requests still running, the waiting ones that may start now. It never blocks.
Take = Callable[[int], Sequence[Request]]


class Engine(Protocol):
    optimisations: list[str]  # those that are really active
    left_out: list[str]  # those that are not, each with its reason
    failed: list[str]  # the names of those in `left_out` that were tried here and went wrong

    def run(self, take: Take) -> Iterator[tuple[Request, Output | Chunk]]:
        """Yield each request's chunks, if it has any, and its output, until nothing runs and nothing waits."""


class BatchEngine(ABC):
    """An engine that finishes one batch before it takes the next."""

    def __init__(self) -> None:
        self.optimisations: list[str] = []
        self.left_out: list[str] = []
        self.failed: list[str] = []

    @abstractmethod
    def generate(self, batch: Sequence[Request]) -> list[Output]: ...

    def run(self, take: Take) -> Iterator[tuple[Request, Output | Chunk]]:
        while batch := take(0):
            yield from zip(batch, self.generate(batch), strict=True)


class Stopwatch:
    """Seconds by stage, with the device drained before every reading."""

    def __init__(self, device: "str | torch.device") -> None:
        self.device = device
        self.seconds: dict[str, float] = {}

    def now(self) -> float:
        machine.synchronise(self.device)
        return time.perf_counter()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a block, or as a decorator each call of a function, less the stages that run inside it."""
        began, counted = self.now(), sum(self.seconds.values())
        yield
        inner = sum(self.seconds.values()) - counted
        self.seconds[name] = self.seconds.get(name, 0) + self.now() - began - inner

    def collect(self, samples: int) -> dict[str, float]:
        """Return each sample's share of the time since the last call."""
        seconds, self.seconds = self.seconds, {}
        return {name: total / samples for name, total in seconds.items()}


class Family(ABC):
    """A kind of model, with the settings that it will run with."""

    required: ClassVar[tuple[str, ...]] = ()  # the fields of Generation that a profile must set
    offloads: ClassVar[tuple[Offload, ...]] = ("none",)  # the ways in which it can be held, the fastest first
    # Whether its engines leave most of a warm-up undone. They then report the stages_s of a whole sample.
    abridges_warm_up: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.generation = settings.generation
        self.task = tasks.create(settings)
        self.output_task = self.task  # whose outputs it gives, which for a pipeline is its last stage's

    @classmethod
    def recognise(cls, model: Listing, engine: str) -> Profile | None:
        """Return the model's own profile if this family runs it with that engine. Download no weights.

        It needs the task, family, description, dtype, batch size, generation and needs: recognition.profile_for
        fills in the rest, so amend a shipped one. Raise InputError for a model of this family that cannot be run.
        """
        return None

    @classmethod
    def knows(cls, model: str) -> bool:
        """Return whether this is a name of the family's own, which is neither a folder nor a Hub id."""
        return False

    @cached_property
    def model(self) -> files.Model:
        """The weights on this machine, downloaded or built if need be."""
        return files.obtain(self.settings, self.model_files())

    def model_files(self) -> Files:
        raise NotImplementedError(f"{type(self).__name__} has no files")

    def small_files(self, wanted: Files) -> Path:
        """Return a folder with these files of the model, which are downloaded before its weights."""
        # With random weights, the architecture is the name of the real model.
        model = listing.read(self.settings.model or str(self.settings.architecture), self.settings.revision)
        model.fetch(model.chosen(wanted))
        return model.folder

    def missing_bytes(self, whole: float) -> float:
        """Return what is left to download of a named model. `whole` is its size if that is known, else 0."""
        return listing.missing_bytes(self.settings, self.model_files(), whole)

    def check(self) -> None:  # noqa: B027
        """Refuse settings that this machine cannot run, before anything is downloaded."""

    def check_samples(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Refuse samples whose own settings or images the model cannot honour."""

    def check_negative_prompt(self) -> None:  # noqa: B027
        """Refuse the user's negative prompt if the model would not read it."""

    def parameters(self) -> dict[str, int]:
        """Return the size of each network. A family that can tell without downloading the weights does."""
        if self.settings.model is None:
            from genbench.models import random_weights

            return random_weights.parameters(architectures.find(self.settings.architecture))
        return self.model.parameters()

    def working_gb(self) -> float | None:
        """Return one sample's activations in a 16-bit dtype, where a family can tell them for any of its models."""
        return None

    def size(self, sample: Sample | None = None) -> tuple[int, int]:
        """Return the width and height of a sample's output."""
        return self.generation.size(sample)

    def prepare(self) -> dict[str, AssetRecord]:
        """Fetch and check all that `load` will need, or raise InputError."""
        return {"model": self.model.record}

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        """Return warnings about how the model will treat these samples."""
        return self.task.remarks()

    def request(self, sample: Sample) -> Request:
        """Bring a sample into memory. This is not timed."""
        return Request(sample.for_engine(), **self.task.load(sample))

    def request_from(self, sample: Sample, decoded: Mapping[str, np.ndarray]) -> Request:
        """Return the request of a sample whose media are in memory, as an earlier stage of a pipeline made them."""
        return Request(sample.for_engine(), **self.task.fit(sample, decoded))

    @contextmanager
    def live(self) -> Iterator[None]:
        """Inside this, a pipeline's stages read each other's outputs, and not those that a baseline recorded."""
        yield

    def use(self) -> EngineUse | None:
        """Return what the user's code has read and imported so far, if the family runs any."""
        return None

    @abstractmethod
    def load(self, placement: Placement) -> Engine: ...

    def trace(self, samples: Sequence[Sample]) -> tuple[list["Call"], list[str]]:
        """Return the reference engine's calls for one batch, and notes on what they assume, with no weights."""
        raise InputError("genbench cannot estimate this kind of model. Time a few --samples of it instead.")

    def stock(self, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
        """Yield the pixels that the library's own pipeline makes in fp32 on the CPU, without genbench's engines."""
        raise NotImplementedError(f"{self.settings.family} has no fidelity check")

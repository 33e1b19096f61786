"""What every checker offers, and the two loops that most of them are built on."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

from genbench.core.assets import Fetched
from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import AssetRecord, Measurement, Sample, SampleScores

T = TypeVar("T")
Outputs = Sequence[tuple[Sample, Path]]
Results = Iterator[tuple[int, Measurement | BrokenOutput]]
Found = Mapping[int, Measurement]  # by the sample's index; it may read from disk on every access
Shares = dict[str, tuple[float, float]]  # one sample's amount and weight in each score

BATCH_IMAGES = 16


class Checker(Protocol):
    """A checker is cheap to make: it reads no file and loads no network until a method needs it."""

    name: ClassVar[str]  # shown while it works. Stored measurements are found by it, so it never changes.

    @property
    def identity(self) -> dict[str, str]:
        """Return whatever decides the numbers, such as the scoring models. Scores compare only if it is equal."""
        return {}

    def prepare(self, samples: Sequence[Sample]) -> dict[str, AssetRecord]:
        """Fetch and verify all that these samples will need, or raise InputError. It is called before a run."""
        return {}

    def measure(self, outputs: Outputs, device: str) -> Results:
        """Yield each sample's index once, with its measurement or what is wrong with its output.

        The caller caches each measurement as it is yielded. Memory does not grow with the outputs.
        """

    def summarise(self, measured: Sequence[Sample], found: Found) -> dict[str, SampleScores]:
        """Return each score that these samples support."""


@runtime_checkable
class KeepsTexts(Protocol):
    """A checker whose samples may have no right answer, and are then compared with the baseline's: see `paired`."""

    def texts(self, measured: Sequence[Sample], found: Found) -> dict[int, str]:
        """Return those samples' outputs. They are kept in the scores, as the baseline's folder may go."""


class MeanChecker(Checker):
    """A checker whose scores are weighted means over the samples."""

    @abstractmethod
    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        """Return the sample's amount and weight in each score that it counts towards."""

    def summarise(self, measured: Sequence[Sample], found: Found) -> dict[str, SampleScores]:
        scores: dict[str, SampleScores] = {}
        for sample in measured:
            for name, share in self.shares(sample, found[sample.index]).items():
                scores.setdefault(name, {})[sample.index] = share
        return {name: one for name, one in scores.items() if any(weight for _, weight in one.values())}


def one_by_one(outputs: Outputs, measure: Callable[[Sample, Path], Measurement]) -> Results:
    """Yield what `measure` returns for each output, or the BrokenOutput that it raises."""
    return ((sample.index, _attempt(measure, sample, path)) for sample, path in outputs)


def in_batches(
    outputs: Outputs,
    read: Callable[[Path], Any],
    network: Callable[[Any, Sequence[Sample]], Any],
    record: Callable[[Any, Sample], Measurement],
) -> Results:
    """Pass the outputs through a scoring model, a few at a time.

    `read` gives a file's tensors, `network` gives a tensor with a row for each file of a batch of those, and
    `record` makes a measurement of a finite row.
    """
    import torch

    # On an accelerator, decoding and resizing take longer than the network does.
    with ThreadPoolExecutor(min(BATCH_IMAGES, torch.get_num_threads())) as pool:
        for start in range(0, len(outputs), BATCH_IMAGES):
            batch, readable = outputs[start : start + BATCH_IMAGES], []
            decoded = pool.map(partial(_attempt, read), [path for _, path in batch])
            for (sample, path), pixels in zip(batch, decoded, strict=True):
                if isinstance(pixels, BrokenOutput):
                    yield sample.index, pixels
                else:
                    readable.append((sample, path, pixels))
            if not readable:
                continue
            samples, paths, images = zip(*readable, strict=True)
            # cuDNN's default, TF32, would make a score depend on the device that computed it.
            with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                rows = network(torch.utils.data.default_collate(list(images)), samples).cpu()
            for sample, path, row in zip(samples, paths, rows, strict=True):
                fault = f"{path.name} cannot be measured: the network's output is all zeros or not finite"
                yield sample.index, record(row, sample) if row.isfinite().all() else BrokenOutput(fault)


def _attempt(function: Callable[..., T], *arguments: Any) -> T | BrokenOutput:
    try:
        return function(*arguments)
    except BrokenOutput as error:
        return BrokenOutput(str(error))  # without the traceback, which holds the decoded frames


def choose(table: Mapping[str, T], name: str, kind: str = "set of scoring models") -> T:
    if name not in table:
        raise InputError(f"There is no {kind} named {name!r}. Choose from: {', '.join(table)}.")
    return table[name]


def records(files: Iterable[Fetched]) -> dict[str, AssetRecord]:
    return {file.path.name: AssetRecord(sha256=file.sha256, pinned=file.pinned) for file in files}

"""A pipeline's family: the families of its stages, and the request that each is sent."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from genbench.core.engine_use import EngineUse
from genbench.core.names import RECORDED, Fed
from genbench.core.records import AssetRecord, Link, Media, Sample, Stage
from genbench.core.store import stage_outputs
from genbench.hardware import machine
from genbench.models.base import WARM_UP_INDEX, Family, Output, Placement, Request
from genbench.models.user import UserModel
from genbench.models.variation import vary
from genbench.tasks import pipeline
from genbench.tasks.audio import SAMPLE_RATE_HZ
from genbench.tasks.base import Task
from genbench.tasks.pipeline import Value

# A larger recorded output waits on disk, as all the timed samples are loaded at once.
MAX_HELD_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class PipelineRequest(Request):
    recorded: Mapping[str, Value] = field(default_factory=dict)  # read in place of those stages' own outputs
    fed: Fed | None = None
    # The sample's, which is recorded and sent to no stage.
    reference: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(request: Request) -> "PipelineRequest":
        assert isinstance(request, PipelineRequest)
        return request

    def values(self) -> dict[str, Value]:
        """Return all that the stages may read before any has run."""
        loaded = {"audio": self.audio[0] if self.audio else None, "image": self.image}
        return pipeline.own_values(self.sample, loaded)


class Member:
    """One stage, with its family."""

    def __init__(self, stage: Stage, family: Family, stages: Sequence[Stage]) -> None:
        assert stage.link
        self.name, self.link, self.family, settings = stage.name, stage.link, family, family.settings
        self.first, self.after = stage is stages[0], set(stage.link.after)
        self.is_read = any(one.link and self.name in one.link.after for one in stages)
        self.abridges = family.abridges_warm_up and not settings.endpoint
        self.capacity = settings.batch_size * settings.workers
        # A server queues requests itself, so only the user's batch_size holds them back.
        open_ended = settings.endpoint and "batch_size" not in settings.given
        self.at_once = max(self.capacity, family.task.requests_at_once) if open_ended else self.capacity

    def request(self, whole: PipelineRequest, values: Mapping[str, Value]) -> tuple[Sample, Request]:
        """Return the stage's sample and its request, or raise BrokenOutput for an input that it cannot take."""
        values = {**values, **{name: one for name, one in whole.recorded.items() if name in self.after}}
        inputs = pipeline.stage_inputs(self.link, self.family.task, values)
        sample = pipeline.stage_sample(
            whole.sample.replace(reference=whole.reference), self.link, inputs, self.first
        )
        decoded = {name: (inputs.get(name) or values[name]).data for name in sample.media}
        request = self.family.request_from(sample, decoded) if decoded else self.family.request(sample)
        # Varied recordings have the same transcript, so each stage's input is varied anew.
        return sample, vary(request, self.family.task) if whole.varied else request

    def value(self, whole: PipelineRequest, output: Output) -> Value | None:
        """Return the stage's output as later stages read it, if any does."""
        if not self.is_read:
            return None
        task, data = self.family.task, output.data
        name = f"{whole.sample.index:05}{task.suffix_for(data)}"
        if isinstance(data, bytes):  # as a server encoded it
            with tempfile.TemporaryDirectory() as scratch:
                (path := Path(scratch, name)).write_bytes(data)
                data = task.read(path)
        return _value(task, data, stage_outputs(self.name, whole.fed) / name)


def _value(task: Task, data: Any, file: Path) -> Value:
    kind, data = task.kind_of(data), task.as_input(data)
    seconds = len(data) / SAMPLE_RATE_HZ if kind == "audio" else None
    return Value(kind, data, None if kind == "text" else Media(files=(file.as_posix(),), seconds=seconds))


class PipelineFamily(Family):
    abridges_warm_up = True  # those of its stages that can, do

    def __init__(self, stages: Sequence[Stage], families: Sequence[Family], folder: Path) -> None:
        """`stages` ends with the whole. `folder` is the run's, which holds the baseline's recorded outputs."""
        super().__init__(stages[-1].settings)
        self.members = [Member(*pair, stages[:-1]) for pair in zip(stages[:-1], families, strict=True)]
        self.folder, self._live, self.output_task = folder, False, families[-1].task

    @property
    def devices(self) -> list[str]:
        """Those of this machine that the stages use."""
        local = [one.family.settings for one in self.members if not one.family.settings.endpoint]
        each = (machine.rank_devices(one.device, one.workers * one.ranks) for one in local)
        return sorted({device for devices in each for device in devices})

    @contextmanager
    def live(self) -> Iterator[None]:
        self._live = True
        try:
            yield
        finally:
            self._live = False

    def use(self) -> EngineUse | None:
        used = [use for one in self.members if (use := one.family.use())]
        return reduce(or_, used) if used else None

    def changes(self, then: EngineUse | None) -> list[str]:
        """Name each file and package of the user's engines that is not as it was."""
        engines = [one.family.code.imports for one in self.members if isinstance(one.family, UserModel)]
        each = [EngineUse(files={name: one}) for name, one in then.files.items()] if then else []
        each += [EngineUse(packages=then.packages)] if then else []
        # A file is noted by its path from the folder of one of the engines.
        return [text for use in each for text in min((list(one.changes(use)) for one in engines), key=len)]

    def prepare(self) -> dict[str, AssetRecord]:
        local = [one for one in self.members if not one.family.settings.endpoint]
        return {
            f"{key} of {one.name}": record for one in local for key, record in one.family.prepare().items()
        }

    def request(self, sample: Sample) -> Request:
        """Bring the sample into memory, with the baseline's outputs for it unless the pass is `live`."""
        request = PipelineRequest(sample.for_engine(), reference=sample.reference, **self.task.load(sample))
        if sample.index <= WARM_UP_INDEX or not all(sample.index in link.recorded for link in self._links):
            return request
        if self._live:
            return replace(request, fed="live")
        recorded = {one.name: self._recorded(one, sample.index) for one in self.members if one.is_read}
        return replace(request, recorded=recorded, fed="recorded")

    @property
    def _links(self) -> list[Link]:
        return [one.link for one in self.members]

    def _recorded(self, member: Member, index: int) -> Value:
        file, task = Path(RECORDED, member.name, member.link.recorded[index].file), member.family.task
        value = _value(task, task.read(self.folder / file), file)
        if value.media and value.data.nbytes > MAX_HELD_BYTES:
            with tempfile.TemporaryFile(dir=self.folder) as scratch:
                value.data.tofile(scratch)
                scratch.flush()
                return value._replace(data=np.memmap(scratch, value.data.dtype, "c", shape=value.data.shape))
        return value

    def load(self, placement: Placement) -> NoReturn:
        raise NotImplementedError("each stage's family loads its own model")

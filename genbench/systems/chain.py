"""A system that is made of systems: one for each stage of a pipeline.

One thread hands each request from stage to stage. Only a few requests are inside at once, which bounds every queue.
Stages that share a device take turns on it, and their models are swapped if they do not fit there together.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from genbench import systems
from genbench.core import threads
from genbench.core.errors import BrokenOutput, EngineError, GenbenchError, summarise
from genbench.core.history import Startup, Usage
from genbench.core.records import Sample
from genbench.hardware import energy, machine
from genbench.models.base import WARM_UP_INDEX, Chunk, Output, Request, StageOutput
from genbench.models.pipeline import Member, PipelineFamily, PipelineRequest
from genbench.systems.base import Job, System
from genbench.systems.local import LocalSystem
from genbench.tasks.pipeline import Value

MIN_INSIDE = 8  # requests, so that a swap is shared by several
CLOSE_WAIT_S = 2


@dataclass(eq=False)
class _Flight:
    """A request on its way through the stages."""

    job: Job
    request: PipelineRequest
    submitted: float
    values: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, StageOutput] = field(default_factory=dict)


@dataclass(eq=False)
class _Visit:
    """A request at one stage."""

    flight: _Flight
    sample: Sample  # with its reference, which the request lacks
    request: Request
    ready: float
    started: float = 0
    swap_s: float = 0
    chunks: list[tuple[float, float]] = field(default_factory=list)


@dataclass(eq=False)
class _Stage:
    member: Member
    memory_bytes: float
    rivals: list["_Stage"] = field(default_factory=list)  # those with which it takes turns
    system: System | None = None  # None while its model is swapped out
    waiting: deque[_Visit] = field(default_factory=deque)
    running: list[_Visit] = field(default_factory=list)
    loading: bool = False
    swap_s: float = 0  # of the swap that its next request has waited for
    last_used: float = 0

    @property
    def removable(self) -> list["_Stage"]:
        """The loaded rivals that can make room. One with an index stays, as its requests must search the timed one."""
        return [one for one in self.rivals if one.system and not one.member.family.task.ingests]


class _Ended(NamedTuple):
    at: float
    end: Output | BaseException
    value: Value | None


class ChainSystem:
    def __init__(self, family: PipelineFamily) -> None:
        self.family = family
        self._stages = [_Stage(one, one.link.memory_bytes or 0) for one in family.members]
        for stage in self._stages:
            own = set(stage.member.link.turns_on)
            stage.rivals = [
                one for one in self._stages if one is not stage and own & set(one.member.link.turns_on)
            ]
        self.capacity = sum(one.capacity for one in family.members)
        self._room = max(MIN_INSIDE, 2 * sum(one.at_once for one in family.members))
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outside: deque[_Flight] = deque()
        self._inside: set[_Flight] = set()
        self._closed = False
        self._peaks: list[Usage] = []
        self._timed: list[System] = []
        self._thread = threads.start(self._serve)

    @property
    def busy_with(self) -> str:
        """Where the request is that has run longest, for the message of a run that is stuck."""
        visits = [(visit, stage) for stage in self._stages for visit in stage.running[:1]]
        if not visits:
            return next((f"Stage {one.member.name} is loading." for one in self._stages if one.loading), "")
        visit, stage = min(visits, key=lambda pair: pair[0].started)
        return f"Stage {stage.member.name} has not finished {self._called(visit.flight)}."

    def start(self) -> Startup:
        began, startups = time.perf_counter(), {}
        self._meter = energy.Meter(self.family.devices)
        for stage in self._stages:
            try:
                startups[stage.member.name] = self._load(stage)
            except Exception as error:
                raise _named(error, stage, "while loading")  # noqa: B904, as it keeps the cause
        notes: dict[str, Any] = {
            key: [f"{name}: {text}" for name, one in startups.items() for text in getattr(one, key)]
            for key in ("optimisations", "left_out", "failed", "warnings")
        }
        accelerators = sum(device != "cpu" for device in self.family.devices)
        return Startup(
            load_s=time.perf_counter() - began, accelerators=accelerators, stages=startups, **notes
        )

    def submit(self, jobs: Sequence[Job]) -> None:
        now = time.perf_counter()
        flights = [_Flight(job, PipelineRequest.of(job.request), now) for job in jobs]
        self._events.put(partial(self._outside.extend, flights))

    def begin_timing(self) -> None:
        loaded = [one.system for one in self._stages if one.system]
        self._timed = [system for system in loaded if not isinstance(system, LocalSystem)]
        for system in self._timed:
            system.begin_timing()
        self._meter.start()

    def end_timing(self) -> Usage:
        """Return no energy if a stage is on a server, as this machine's would be only a part of it."""
        used = self._meter.stop()
        self._note_peaks()
        others = [one.system.end_timing() for one in self._stages if one.system and one.system in self._timed]
        on_devices = [one.peak_device_bytes for one in (*self._peaks, *others) if one.peak_device_bytes]
        return Usage(
            peak_host_bytes=max(one.peak_host_bytes or 0 for one in self._peaks)
            + sum(one.peak_host_bytes or 0 for one in others),
            peak_device_bytes=max(on_devices, default=None),
            energy=None if any(one.family.settings.endpoint for one in self.family.members) else used,
            telemetry=self._meter.telemetry if self._meter.telemetry.cards else None,
        )

    def close(self) -> None:
        self._closed = True
        self._events.put(lambda: None)
        closing = [threads.start(one.system.close) for one in self._stages if one.system]
        wait([self._thread], CLOSE_WAIT_S)
        wait(closing)

    def _note_peaks(self) -> None:
        """Keep the peaks so far, since loading a model resets them."""
        peaks = [machine.peak_device_bytes(device) or 0 for device in self.family.devices]
        usage = Usage(
            peak_host_bytes=machine.peak_host_bytes(), peak_device_bytes=max(peaks, default=0) or None
        )
        self._peaks.append(usage)

    def _load(self, stage: _Stage) -> Startup:
        """Load a stage's model, after unloading those that have gone unused longest until it fits."""
        family = stage.member.family
        while True:
            self._note_peaks()
            for rival in sorted(stage.removable, key=lambda one: one.last_used):
                held = sum(one.memory_bytes for one in stage.rivals if one.system)
                if stage.memory_bytes + held > stage.member.link.room_bytes:
                    _unload(rival)
            before = machine.held_bytes(family.settings.device)
            stage.system = systems.create(family, as_stage=True)
            try:
                startup = stage.system.start()
                break
            except Exception as error:
                _unload(stage)
                if not _make_room(stage, error):
                    raise
        here = isinstance(stage.system, LocalSystem)
        grown = max(0, machine.held_bytes(family.settings.device) - before)
        return startup.replace(held_bytes=grown if here else None)

    def _serve(self) -> None:
        while not self._closed:
            try:
                self._events.get()()
                if self._events.empty():  # else the rest of a batch would miss the next stage's
                    self._dispatch()
            except BaseException as error:
                for flight in (*self._inside, *self._outside):
                    flight.job.done(error)
                self._inside, self._outside = set(), deque()

    def _dispatch(self) -> None:
        while self._outside and len(self._inside) < self._room:
            self._inside.add(flight := self._outside.popleft())
            flight.values = flight.request.values()
            self._hand_on(flight, None)

        def priority(stage: _Stage) -> tuple[int, ...]:
            """A loaded model goes first, then a full batch, and then the later stage, which makes room for others."""
            return not stage.system, len(stage.waiting) < stage.member.capacity, -self._stages.index(stage)

        for stage in sorted(self._stages, key=priority):
            if not stage.waiting or any(one.loading for one in (stage, *stage.rivals)):
                continue
            if any(one.running or (stage.running and one.waiting and one.system) for one in stage.rivals):
                continue
            if stage.system:
                self._send(stage, stage.system)
            else:
                stage.loading = True
                threads.start(partial(self._swap_in, stage))

    def _hand_on(self, flight: _Flight, finished: str | None) -> None:
        """Queue the request at each stage for which that one was the last to wait for."""
        for stage in self._stages:
            member = stage.member
            if (
                finished in member.after if finished else not member.after
            ) and member.after <= flight.outputs.keys():
                try:
                    sample, request = member.request(flight.request, flight.values)
                except BrokenOutput as fault:
                    return self._finish(flight, _stopped(Output(None, str(fault)), member.name))
                stage.waiting.append(
                    _Visit(flight, sample, request, time.perf_counter() if finished else flight.submitted)
                )

    def _send(self, stage: _Stage, system: System) -> None:
        count = min(len(stage.waiting), stage.member.at_once - len(stage.running))
        visits, now = [stage.waiting.popleft() for _ in range(count)], time.perf_counter()
        for visit in visits:
            visit.started, visit.swap_s, stage.swap_s = now, stage.swap_s, 0
        stage.running += visits
        jobs = [
            Job(one.request, partial(self._done, stage, one), partial(self._chunk, stage, one))
            for one in visits
        ]
        # A server is sent each as a query of its own, so that none waits for another.
        for query in (
            [[job] for job in jobs] if stage.member.family.settings.endpoint else [jobs] * bool(jobs)
        ):
            system.submit(query)

    def _swap_in(self, stage: _Stage) -> None:
        began, failure = time.perf_counter(), None
        try:
            self._load(stage)
        except BaseException as error:
            failure = error
        if self._closed and stage.system:
            _unload(stage)
        self._events.put(partial(self._swapped, stage, time.perf_counter() - began, failure))

    def _swapped(self, stage: _Stage, took_s: float, failure: BaseException | None) -> None:
        stage.loading, stage.swap_s = False, took_s
        if failure:
            for visit in list(stage.waiting):
                self._finish(visit.flight, _named(failure, stage, "while loading again"))

    def _chunk(self, stage: _Stage, visit: _Visit, chunk: Chunk) -> None:
        visit.chunks.append(((chunk.at or time.perf_counter()) - visit.started, chunk.size))
        if stage is self._stages[-1]:
            visit.flight.job.chunk(chunk)

    def _done(self, stage: _Stage, visit: _Visit, end: Output | BaseException) -> None:
        """Stop the stage's clock and convert its output, in its own thread, before its engine reuses a buffer."""
        now, value = time.perf_counter(), None
        try:
            if isinstance(end, Output) and not (end := end.resolved()).problem:
                value = stage.member.value(visit.flight.request, end)
        except BrokenOutput as fault:
            end = Output(None, f"is unusable: {fault}")
        except BaseException as error:
            end = error
        self._events.put(partial(self._leave, stage, visit, _Ended(now, end, value)))

    def _leave(self, stage: _Stage, visit: _Visit, ended: _Ended) -> None:
        flight, name, end = visit.flight, stage.member.name, ended.end
        stage.running.remove(visit)
        stage.last_used = ended.at
        if flight not in self._inside:  # another of its stages has failed
            return None
        if not isinstance(end, Output):
            if _make_room(stage, end):
                for rival in stage.removable if not stage.running else ():  # once all of its batch has failed
                    _unload(rival)
                return stage.waiting.appendleft(replace(visit, chunks=[]))
            return self._finish(flight, _named(end, stage, f"on {self._called(flight)}"))
        if end.problem:
            return self._finish(flight, _stopped(end, name))
        flight.outputs[name] = StageOutput(
            visit.sample,
            end,
            visit.started - flight.submitted,
            ended.at - visit.started,
            visit.started - visit.ready,
            visit.swap_s,
            visit.chunks,
        )
        if ended.value:
            flight.values[name] = ended.value
        if len(flight.outputs) < len(self._stages):
            return self._hand_on(flight, name)
        return self._finish(flight, self._whole(flight))

    def _whole(self, flight: _Flight) -> Output:
        outputs = {one.name: flight.outputs[one.name] for one in self.family.members}
        seconds = {name: one.latency_s for name, one in outputs.items()}
        for member in self.family.members if flight.request.sample.index == WARM_UP_INDEX else ():
            if member.abridges:
                seconds[member.name] = sum(outputs[member.name].output.stages_s.values())
        last = outputs[self.family.members[-1].name].output
        skipped_s = sum(one.output.skipped_s for one in outputs.values())
        return replace(last, stages_s=seconds, skipped_s=skipped_s, stages=outputs, fed=flight.request.fed)

    def _finish(self, flight: _Flight, end: Output | BaseException) -> None:
        self._inside.discard(flight)
        for stage in self._stages if len(flight.outputs) < len(self._stages) else ():
            stage.waiting = deque(visit for visit in stage.waiting if visit.flight is not flight)
        flight.job.done(end)

    def _called(self, flight: _Flight) -> str:
        return f"sample {index}" if (index := flight.request.sample.index) >= 0 else "a sample of the warm-up"


def _unload(stage: _Stage) -> None:
    system, stage.system = stage.system, None
    if system:
        system.close()


def _make_room(stage: _Stage, error: BaseException) -> bool:
    """If memory ran out beside other stages' models, give the stage its device alone from now on, and say so."""
    if crowded := machine.is_out_of_memory(error.__cause__ or error) and bool(stage.removable):
        stage.memory_bytes = math.inf
    return crowded


def _stopped(output: Output, name: str) -> Output:
    return replace(output, data=None, problem=f"stopped in stage {name}, whose output {output.problem}")


def _named(error: BaseException, stage: _Stage, when: str) -> BaseException:
    """Return the error with the stage's name in its message."""
    lead = f"Stage {stage.member.name} failed {when}."
    if isinstance(error, GenbenchError):
        # A batch shares one error, so it is not changed.
        named: BaseException = type(error)(f"{lead} {error}")
        named.__dict__, named.__cause__ = vars(error), error.__cause__
        return named
    cause = "It ran out of memory" if machine.is_out_of_memory(error) else f"It raised {summarise(error)}"
    named = EngineError(f"{lead} {cause}")
    named.__cause__ = error
    return named

"""Timing passes within a budget: whole where that is affordable, else one distinct operation at a time."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from genbench import machine, progress
from genbench.run.estimate import operations, stand_ins
from genbench.run.estimate.operations import Operation
from genbench.run.estimate.passes import Pass
from genbench.run.estimate.stand_ins import StandIns

Clock = Callable[[], float]

MIN_READING_S = 0.002  # quicker calls are queued several at a time, as a device gets them in a run
READINGS = 3
QUICK_S = 0.005
WHOLE_SHARE = 0.25  # of a pass's allowance: once it has been timed for that long, more readings add little
WHOLE_READINGS = 100
OPERATION_SHARE = 1 / 8  # of the memory, for one operation's tensors
HOST_OPERATION_BYTES = 1e9  # beyond this a CPU is no slower per byte, and making the tensors takes seconds
MATMUL_SIDES = (256, 512, 1024, 2048, 4096, 8192)
MATMUL_ENOUGH_S = 0.1


@dataclass(frozen=True)
class Timed:
    """One call of a pass."""

    seconds: float
    flops: int
    whole: bool
    token_share: float = 1.0  # the least on which one of its operations was timed


@dataclass(frozen=True)
class Timer:
    device: torch.device
    memory_bytes: float
    clock: Clock

    def now(self) -> float:
        machine.synchronise(self.device)
        return self.clock()

    def reading(self, call: Callable[[], Any], calls: int = 1) -> float:
        began = self.now()
        for _ in range(calls):
            call()
        return (self.now() - began) / calls

    def readings(self, call: Callable[[], Any], first_s: float, until: float, most: int) -> list[float]:
        """Of a call that has been made once, which took `first_s`. At least one."""
        found = [self.reading(call, math.ceil(MIN_READING_S / max(first_s, 1e-5)))]
        while len(found) < most and self.now() + found[-1] < until:
            found.append(self.reading(call, math.ceil(MIN_READING_S / max(found[-1], 1e-5))))
        return found

    def matmul_flops_per_s(self, dtype: torch.dtype) -> float:
        """The best rate on square matrices."""
        best = 0.0
        for side in MATMUL_SIDES:
            left, right = (StandIns(self.device).tensor((side, side), dtype) for _ in range(2))
            call = lambda: torch.nn.functional.linear(left, right)  # noqa: B023, E731
            seconds = min(self.readings(call, self.reading(call), math.inf, READINGS))
            best = max(best, 2 * side**3 / seconds)
            if seconds > MATMUL_ENOUGH_S:
                break
        return best

    @torch.no_grad()
    def passes(self, passes: Sequence[Pass], budget_s: float, token_share: float | None) -> list[Timed]:
        """The lightest go first, and leave the time that they do not use to the rest."""
        with progress.task("Tracing the networks at full size"):
            traces = [operations.record(one.build(StandIns(operations.META))) for one in passes]
        work = [_work(trace) * one.count for one, trace in zip(passes, traces, strict=True)]
        order = sorted(range(len(passes)), key=lambda place: work[place])
        found, end = {}, self.now() + budget_s
        with progress.task("Timing them", len(passes)) as advance:
            for done, place in enumerate(order):
                share = _share(work[place], [work[later] for later in order[done:]], 1 / 4)
                allowance_s = (end - self.now()) * share
                found[place] = self._pass(passes[place], traces[place], allowance_s, token_share)
                advance(1)
        return [found[place] for place in range(len(passes))]

    def _pass(
        self, one: Pass, trace: dict[Operation, int], allowance_s: float, token_share: float | None
    ) -> Timed:
        end = self.now() + allowance_s
        fits = max(operation.bytes for operation in trace) <= self.memory_bytes * OPERATION_SHARE
        in_parts = self._in_parts(trace, end - allowance_s / 2 if fits else end, token_share or 1)
        if (token_share and in_parts.token_share < 1) or not fits or self.now() + 2 * in_parts.seconds > end:
            return in_parts
        try:
            call = one.build(StandIns(self.device))
            first_s = self.reading(call)
            until = min(end, self.now() + max(allowance_s * WHOLE_SHARE, READINGS * first_s))
            # A sample is the sum of its calls, the slow ones included, so a median would fall short.
            seconds = statistics.fmean(self.readings(call, first_s, until, WHOLE_READINGS))
        except RuntimeError as error:
            if not _out_of_memory(error):
                raise
            return in_parts
        return Timed(seconds, in_parts.flops, whole=True)

    def _in_parts(self, trace: dict[Operation, int], end: float, most_share: float) -> Timed:
        order = sorted(trace, key=lambda operation: operation.work * trace[operation])
        work = [operation.work * trace[operation] for operation in order]
        seconds, least_share = 0.0, 1.0
        for done, operation in enumerate(order):
            until = self.now() + (end - self.now()) * _share(work[done], work[done:], 1 / 2)
            each_s, share = self._operation(operation, until, most_share)
            seconds, least_share = seconds + each_s * trace[operation], min(least_share, share)
        flops = sum(operation.flops * count for operation, count in trace.items())
        return Timed(seconds, flops, whole=False, token_share=least_share)

    def _operation(self, operation: Operation, until: float, most_share: float) -> tuple[float, float]:
        """Its seconds at full size, from the largest size that there is time for, and that size's share."""
        room = self.memory_bytes * OPERATION_SHARE
        if self.device.type == "cpu":
            room = min(room, HOST_OPERATION_BYTES)
        *larger, (share, timed) = operation.sizes()
        larger = [(part, cut) for part, cut in larger if part <= most_share and cut.bytes <= room]
        call, making_s, seconds = self._warm(timed)
        while larger:
            # Quick sizes are always afforded: they show the cost of a call, which does not grow with the tokens.
            growth = max(QUICK_S / seconds, (until - self.now()) / (making_s + READINGS * seconds))
            if not (affordable := [size for size in larger if size[1].work <= growth * timed.work]):
                break
            larger = larger[: larger.index(affordable[0])]
            try:
                call, making_s, seconds = self._warm(affordable[0][1])
            except RuntimeError as error:
                if not _out_of_memory(error):
                    raise
                break
            share, timed = affordable[0]
        if self.now() + seconds < until:
            seconds = statistics.median([seconds, *self.readings(call, seconds, until, READINGS - 1)])
        return seconds * operation.work / max(timed.work, 1), share

    def _warm(self, operation: Operation) -> tuple[Callable[[], Any], float, float]:
        """A call, the seconds to make its tensors, and its own once it has chosen and loaded its kernel."""
        began = self.now()
        call = operation.bind(self.device, stand_ins.values)
        making_s = self.now() - began
        return call, making_s, max(self.readings(call, self.reading(call), 0, 1)[0], 1e-9)


def _out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA and XPU have a class for it."""
    return any(words in str(error).lower() for words in ("out of memory", "allocate", "buffer size"))


def _work(trace: dict[Operation, int]) -> int:
    return sum(operation.work * count for operation, count in trace.items())


def _share(work: float, remaining: Sequence[float], power: float) -> float:
    """Of the time left. What matters more gets more, but less than in proportion."""
    return work**power / (sum(other**power for other in remaining) or 1)

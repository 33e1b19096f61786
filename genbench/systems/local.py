"""One engine in this process. A thread of its own loads and runs it, so that the main one can stop the run."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

import torch

from genbench import energy, machine, threads
from genbench.models.base import Engine, Family, Placement, Request
from genbench.records import Startup, Usage
from genbench.systems.base import Job

CLOSE_WAIT_S = 1


def load(family: Family, placement: Placement) -> tuple[Engine, Startup]:
    """Load an engine for the calling thread."""
    device = placement.device
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).set_device(device)
    machine.use_threads(family.settings.threads)
    machine.reset_peak(device)
    warning = machine.other_users(device)
    began = time.perf_counter()
    engine = family.load(placement)
    machine.synchronise(device)
    return engine, Startup(
        load_s=time.perf_counter() - began,
        optimisations=engine.optimisations,
        left_out=engine.left_out,
        warnings=[warning] if warning else [],
        accelerators=int(device.type != "cpu"),
    )


def usage(meter: energy.Meter, device: torch.device) -> Usage:
    """Stop the meter, and read this process's peaks."""
    return Usage(
        energy=meter.stop(),
        peak_host_bytes=machine.peak_host_bytes(),
        peak_device_bytes=machine.peak_device_bytes(device),
    )


class LocalSystem:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.capacity = family.settings.batch_size
        self.placement = Placement(torch.device(family.settings.device))
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: dict[Request, Job] = {}
        self._closed = False
        self._thread: Future[None] | None = None

    def start(self) -> Startup:
        loaded: Future[Startup] = Future()
        self._meter = energy.Meter([self.family.settings.device])
        self._thread = threads.start(lambda: self._serve(loaded))
        return threads.finish([loaded])[0]

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify()

    def begin_timing(self) -> None:
        self._meter.start()

    def end_timing(self) -> Usage:
        return usage(self._meter, self.placement.device)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify()
        if self._thread and wait([self._thread], CLOSE_WAIT_S).done:
            machine.release(self.placement.device)

    def _serve(self, loaded: "Future[Startup]") -> None:
        try:
            engine, startup = load(self.family, self.placement)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(startup)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
            try:
                for request, output in engine.run(self._take):
                    self._running.pop(request).done(output)
                    del output  # a video is too large to hold while the next is made
            except BaseException as error:
                while self._running:
                    self._running.popitem()[1].done(error)

    def _take(self, running: int) -> list[Request]:
        with self._changed:
            jobs = [self._waiting.popleft() for _ in range(min(self.capacity - running, len(self._waiting)))]
        taken = {replace(job.request): job for job in jobs}  # a copy each, as one request may come twice
        self._running |= taken
        return list(taken)

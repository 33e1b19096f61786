"""One engine in this process. A thread of its own loads and runs it, so that the main one can stop the run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from genbench.core import cold_start, threads
from genbench.core.errors import EngineError, first_line, summarise
from genbench.core.history import Ingestion, Startup, Usage
from genbench.core.masking import mask
from genbench.core.names import Dtype
from genbench.core.records import Sample
from genbench.core.telemetry import Arithmetic
from genbench.hardware import energy, machine
from genbench.models.base import Chunk, Engine, Family, Output, Placement, Request
from genbench.systems.base import Job

log = logging.getLogger(__name__)

CLOSE_WAIT_S = 1
MATMUL_S = 1.0
MIN_SIDE, MAX_SIDE = 512, 8192
MIN_PRODUCT_S = 0.005  # a product that takes this long is large enough to fill the device
PRODUCTS_AT_ONCE = 8  # between waits for the device, so that launching them costs nothing


class LocalSystem:
    def __init__(self, family: Family, as_stage: bool = False) -> None:
        self._as_stage = as_stage  # of a pipeline, where measuring the device would lengthen every swap
        self.family, self.device, self.capacity = family, family.settings.device, family.settings.batch_size
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: dict[Request, Job] = {}
        self._errors: set[str] = set()  # those that were survived, each of which is told once
        self._closed = False
        self._thread: Future[None] | None = None
        self._arithmetic: Arithmetic | None = None
        # The timed samples with their outputs, where the FLOPs depend on the lengths of both.
        self._timed: dict[int, tuple[Sample, object]] | None = None

    def start(self) -> Startup:
        loaded: Future[Startup] = Future()
        self._meter = self._new_meter()
        self._thread = threads.start(lambda: self._serve(loaded))
        return threads.finish([loaded])[0]

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify()

    def begin_timing(self) -> None:
        if self.family.task.work_unit and self._arithmetic and self._arithmetic.flops_per_sample:
            self._timed = {}
        self._meter.start()

    def end_timing(self) -> Usage:
        used, arithmetic = self._meter.stop(), self._arithmetic
        peak_host, peak_device = machine.peak_host_bytes(), machine.peak_device_bytes(self.device)
        timed, self._timed = self._timed, None
        if arithmetic and timed:
            # A trace takes the length of an output from the reference, so it is given what the model wrote.
            written = [one.model_copy(update={"reference": {"text": text}}) for one, text in timed.values()]
            flops = flops_per_sample(self.family, written)
            arithmetic = arithmetic.model_copy(update={"flops_per_sample": flops, "clips_traced": True})
        telemetry = self._meter.telemetry.model_copy(update={"arithmetic": arithmetic})
        return Usage(
            energy=used,
            peak_host_bytes=peak_host,
            peak_device_bytes=peak_device,
            telemetry=telemetry if telemetry.cards or arithmetic else None,
        )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify()
        if self._thread and wait([self._thread], CLOSE_WAIT_S).done:
            machine.release(self.device)

    def _new_meter(self) -> energy.Meter:
        return energy.Meter([self.device])

    def _place(self) -> Placement:
        """Make the device the calling thread's own, and return where the engine is to load."""
        if self.device.startswith(("cuda", "xpu")):
            import torch

            torch.get_device_module(device := torch.device(self.device)).set_device(device)
        return Placement(self.device)

    def _load(self) -> tuple[Engine, Startup]:
        with cold_start.counted():  # a device's context takes a second or more
            placement = self._place()
        machine.use_threads(self.family.settings.threads)
        warning = machine.other_users(self.device)
        measured = None if self._as_stage else _matmul_rate(self.device, self.family.settings.dtype)
        machine.reset_peak(self.device)
        began = time.perf_counter()
        engine = self.family.load(placement)
        machine.synchronise(self.device)
        load_s = time.perf_counter() - began
        if measured:
            self._arithmetic = measured.model_copy(update={"flops_per_sample": flops_per_sample(self.family)})
        ingestion, warnings = self._ingest(engine) if self.family.task.ingests else (None, [])
        return engine, Startup(
            load_s=load_s,
            ingestion=ingestion,
            optimisations=engine.optimisations,
            left_out=engine.left_out,
            failed=engine.failed,
            warnings=[warning, *warnings] if warning else warnings,
            accelerators=int(self.device != "cpu"),
        )

    def _ingest(self, engine: Any) -> tuple[Ingestion, list[str]]:
        """Time the task's documents from the disk into the engine's index. Return that, and the engine's warnings."""
        began = time.perf_counter()
        documents = self.family.task.documents(afresh=True)
        read_s, ingested = time.perf_counter() - began, engine.ingest(documents)
        machine.synchronise(self.device)
        duration_s = time.perf_counter() - began
        return Ingestion(
            documents=len(documents),
            characters=sum(map(len, documents.values())),
            passages=ingested.passages,
            duration_s=duration_s,
            documents_per_s=len(documents) / duration_s,
            stages_s={"read": read_s} | ingested.stages_s,
        ), ingested.warnings

    def _serve(self, loaded: "Future[Startup]") -> None:
        try:
            engine, startup = self._load()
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
                self._run(engine)
            except BaseException as error:
                if not self._survives(error):
                    self._fail(error)

    def _run(self, engine: Engine) -> None:
        """Run the engine until it has nothing left to do."""
        for request, event in engine.run(self._take):
            if isinstance(event, Chunk):
                self._running[request].chunk(event)
                continue
            if (timed := self._timed) is not None:
                timed[request.sample.index] = request.sample, event.data
            self._running.pop(request).done(event)
            del event  # a video is too large to hold while the next is made

    def _survives(self, error: BaseException) -> bool:
        """Fail only the requests that were running, if the run has an error rate and can go on."""
        settings = self.family.settings
        if not (settings.survives_errors and self._running and isinstance(error, Exception)):
            return False
        # Ranks that share a sample are now out of step, and a lack of memory calls for a smaller plan.
        if settings.ranks > 1 or machine.is_out_of_memory(error):
            return False
        cause = (error.__cause__ if isinstance(error, EngineError) else None) or error
        if (problem := f"failed: the engine raised {summarise(cause)}") not in self._errors:
            self._errors.add(problem)
            log.warning("A request %s\n%s", problem, mask(first_line(cause)))
        while self._running:
            self._running.popitem()[1].done(Output(None, problem, failed=True))
        return True

    def _fail(self, error: BaseException) -> None:
        while self._running:
            self._running.popitem()[1].done(error)

    def _take(self, running: int) -> list[Request]:
        with self._changed:
            jobs = [self._waiting.popleft() for _ in range(self._next_batch_size(running))]
        taken = {replace(job.request): job for job in jobs}  # a copy each, as one request may come twice
        self._running |= taken
        return list(taken)

    def _next_batch_size(self, running: int) -> int:
        return min(self.capacity - running, len(self._waiting))


def _matmul_rate(device: str, dtype: Dtype) -> Arithmetic | None:
    """Measure an accelerator while its memory is still free. A CPU is not measured."""
    measured, dtype = None, "bf16" if dtype == "fp8" else dtype  # as the rest of an fp8 model runs
    if device != "cpu":
        with suppress(RuntimeError):  # if the device cannot run the model either, loading will say why
            measured = Arithmetic(dtype=dtype, matmul_flops_per_s=matmul_flops_per_s(device, dtype))
            machine.release(device)
    return measured


def matmul_flops_per_s(device: str, dtype: Dtype) -> float:
    """Return the rate that large square products sustain for about a second."""
    import torch

    from genbench.models.dtypes import TORCH_DTYPES

    generator = torch.Generator(device).manual_seed(0)

    def product_s(matrix: Any) -> float:
        machine.synchronise(device)
        began = time.perf_counter()
        for _ in range(PRODUCTS_AT_ONCE):
            torch.nn.functional.linear(matrix, matrix)
        machine.synchronise(device)
        return (time.perf_counter() - began) / PRODUCTS_AT_ONCE

    side = MIN_SIDE
    while True:
        # Random values draw the power that a model's do. With zeros, a card keeps a higher clock.
        matrix = torch.randn(side, side, generator=generator, device=device, dtype=TORCH_DTYPES[dtype])
        product_s(matrix)  # the first call chooses a kernel
        if side >= MAX_SIDE or product_s(matrix) > MIN_PRODUCT_S:
            break
        side *= 2
    times = [product_s(matrix)]
    while sum(times) * PRODUCTS_AT_ONCE < MATMUL_S:
        times.append(product_s(matrix))
    return 2 * side**3 * len(times) / sum(times)


def flops_per_sample(family: Family, samples: Sequence[Sample] = ()) -> float | None:
    """Return the stock model's FLOPs, traced on the meta device, or None where the engine's are not those."""
    settings = family.settings
    if settings.user_engine or settings.step_cache:
        return None
    try:
        calls, _ = family.trace(samples)
    except Exception:  # not every model can be traced, and its run goes on without this figure
        log.debug("Cannot count a sample's FLOPs.", exc_info=True)
        return None
    return sum(call.count * call.total(lambda one: one.flops) for call in calls) / settings.batch_size

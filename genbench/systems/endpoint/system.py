"""Sends samples to a server, from an event loop in a thread of its own."""

import asyncio
import logging
import sys
import time
from array import array
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from genbench.core import stats, threads
from genbench.core.errors import RunError
from genbench.core.history import Startup, Usage
from genbench.models.base import Family, Output, Request
from genbench.systems.base import Job
from genbench.systems.endpoint import discovery
from genbench.systems.endpoint.client import Disconnected, Failure, Reply, Unserved
from genbench.systems.endpoint.exchanges import Tidying

log = logging.getLogger(__name__)

# Half of what stops a whole run as stuck, so that one lost request is a failed sample first.
MIN_TIMEOUT_S = 300
TIMEOUT_WARM_UPS = 5
TIDY_S = 2
TICK_S = 0.01


class EndpointSystem:
    """The samples of one query go `batch_size` at a time. Queries never wait for each other, so Server's
    arrivals reach the server as LoadGen times them."""

    def __init__(self, family: Family) -> None:
        self.settings = family.settings
        self.capacity = self.settings.batch_size
        self._thread: Future[None] | None = None
        self._samples: set[asyncio.Task[None]] = set()
        self._tidying: set[asyncio.Task[None]] = set()
        self._delivering = ThreadPoolExecutor(sys.maxsize)  # it starts a thread only when none is idle
        self._warm_up_s: float | None = None
        self._last_said = ""
        self._lags_s = array("f")

    def start(self) -> Startup:
        server = discovery.reach(self.settings)
        self._client, route = server.client, server.route
        model = server.card.id if server.card else discovery.model_of(self.settings)
        self._exchange = route.exchange(self._client, self.settings, route, model, server.stated or {})
        self._loop, self._closing = _new_loop(), asyncio.Event()
        self._thread = threads.start(self._run)
        return Startup(server=server.description)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._loop.call_soon_threadsafe(self._begin, list(jobs), time.perf_counter())

    def begin_timing(self) -> None:
        self._lags_s = array("f")

    def end_timing(self) -> Usage:
        """Return only this client's lag, as its memory and energy are not the server's."""
        lags_s = self._lags_s.tolist()
        return Usage(client_lag_s=stats.statistic(lags_s, "p90") if lags_s else None)

    def close(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._loop.call_soon_threadsafe(self._closing.set)
            wait([thread], TIDY_S + 1)
            self._delivering.shutdown(wait=False)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        due = time.perf_counter()
        while not self._closing.is_set():
            # A timer waits as long for its turn as a reply does. Every tick that a stall hides is counted.
            await asyncio.sleep(max(0, (due := due + TICK_S) - time.perf_counter()))
            if self._samples:
                self._lags_s.append(max(0, time.perf_counter() - due))
        for task in self._samples:
            task.cancel()
        await asyncio.gather(*self._samples, return_exceptions=True)
        if self._tidying:
            await asyncio.wait(self._tidying, timeout=TIDY_S)
        await self._client.close()

    def _spawn(self, work: Coroutine[Any, Any, None], tasks: "set[asyncio.Task[None]]") -> None:
        tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(tasks.discard)

    def _begin(self, jobs: list[Job], submitted: float) -> None:
        waiting = iter(jobs)

        async def lane() -> None:
            for job in waiting:
                if not await self._complete(job, submitted):
                    return

        for _ in range(min(self.capacity, len(jobs))):
            self._spawn(lane(), self._samples)

    async def _complete(self, job: Job, submitted: float) -> bool:
        """Make the job's output and deliver it. Return whether the run can go on."""
        tidying: Tidying = []
        end: Output | Exception
        try:
            try:
                end = await self._output(job, submitted, tidying)
            except Exception as error:
                end = error
            # In a thread, as it may block, and the clocks of the other samples are running.
            await self._loop.run_in_executor(self._delivering, job.done, end)
        finally:
            for request in tidying:
                self._spawn(_tidy(request), self._tidying)
        return isinstance(end, Output)

    async def _output(self, job: Job, submitted: float, tidying: Tidying) -> Output:
        if job.sent:
            job.sent()
        sent, timeout_s = time.perf_counter(), self._timeout_s(job.request)
        try:
            async with asyncio.timeout(timeout_s):
                output = await self._exchange.make(job, tidying)
        except TimeoutError:
            late = f"did not finish it in {timeout_s:g} s (--request-timeout)"
            return Output(None, f"failed: the server {late}", failed=True)
        except Failure as failure:
            await self._check_server(failure)
            if failure.said not in ("", self._last_said):
                self._last_said = failure.said
                log.warning("%s", failure.explained(f"The server {failure}."))
            return Output(None, f"failed: the server {failure}", failed=isinstance(failure, Unserved))
        took, claimed = time.perf_counter() - sent, output.stages_s
        if timeout_s is None:
            self._warm_up_s = max(took, self._warm_up_s or 0)
        rest = took - sum(claimed.values())
        stages = claimed | {"transport": rest} if claimed and rest >= 0 else {"request": took}
        output = replace(output, stages_s=stages if job.sent else {"client_queue": sent - submitted} | stages)
        return replace(output, pending=cache(partial(self._exchange.for_keeping, output)))

    def _timeout_s(self, request: Request) -> float | None:
        """Return None until a request has succeeded, as nothing is known yet of how long they take."""
        each = self.settings.request_timeout_s
        if each is None and self._warm_up_s is not None:
            each = max(MIN_TIMEOUT_S, TIMEOUT_WARM_UPS * self._warm_up_s)
        return each and each * max(1, len(request.audio))

    async def _check_server(self, failure: Failure) -> None:
        """Stop the run, so that it can be resumed, if the server has gone or no longer takes the key."""
        if failure.status in (401, 403):
            raise RunError(discovery.refusal(self._client, failure))
        if isinstance(failure, Disconnected) or (failure.status or 0) >= 500:  # it may be shutting down
            try:
                async with asyncio.timeout(discovery.ANSWER_S):
                    await self._client.probe("models")
            except (Disconnected, TimeoutError):
                gone = f"The server at {self._client.base} has gone: it {failure}. Start it again."
                raise RunError(failure.explained(gone)) from None
            except Failure:
                pass


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop  # with which a streamed token takes a fifth less CPU

    return uvloop.new_event_loop()


async def _tidy(request: Callable[[], Awaitable[Reply]]) -> None:
    """Free the server's disk, or stop a job that was given up."""
    with suppress(Failure, TimeoutError):
        async with asyncio.timeout(discovery.ANSWER_S):
            await request()

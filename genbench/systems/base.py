"""What every system offers."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from genbench.core import threads
from genbench.core.errors import RunError
from genbench.core.history import Startup, Usage
from genbench.models.base import Chunk, Output, Request


@dataclass(frozen=True)
class Job:
    request: Request
    # Called once, from any thread, when the output is in host memory, or with an error that ends the run.
    # It may block, which holds the system back while outputs are saved.
    done: Callable[[Output | BaseException], None]
    # Called as each part of a streamed output arrives. The first that holds anything is the first output.
    chunk: Callable[[Chunk], None] = lambda chunk: None
    # If given, a system that sends the request to a server calls it then, and the request's clock starts again.
    sent: Callable[[], None] | None = None


class System(Protocol):
    capacity: int  # how many samples it takes to keep all of it busy

    def start(self) -> Startup:
        """Load the model, or reach the server."""

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs and return at once."""

    def begin_timing(self) -> None:
        """Start to measure what the system uses."""

    def end_timing(self) -> Usage:
        """Return the peaks of memory, and the energy used since `begin_timing`."""

    def close(self) -> None:
        """Drop waiting jobs and free the devices, within seconds even if a sample is stuck."""


def stuck(system: System, timeout_s: float) -> RunError:
    """Return the error for a system that has finished nothing in that long."""
    where = getattr(system, "busy_with", "")  # a pipeline knows its stage
    fact = f"No sample finished in {timeout_s:g} s. {where}".strip()
    return RunError(f"{fact} If the system is slow rather than stuck, raise --sample-timeout.")


def _settle(future: "Future[Output]", end: Output | BaseException) -> None:
    """Give a job's end to a future, as its result or its exception."""
    if isinstance(end, Output):
        future.set_result(end)
    else:
        future.set_exception(end)


def complete(
    system: System,
    requests: Sequence[Request],
    timeout_s: float,
    chunk: Callable[[Chunk], None] = lambda chunk: None,
) -> list[Output]:
    """Return the outputs of a few requests, which are made outside any scenario."""
    futures: list[Future[Output]] = [Future() for _ in requests]
    deadline = time.monotonic() + timeout_s

    def watch() -> None:
        if time.monotonic() > deadline:
            raise stuck(system, timeout_s)

    system.submit(
        [Job(one, partial(_settle, end), chunk) for one, end in zip(requests, futures, strict=True)]
    )
    return threads.finish(futures, watch)

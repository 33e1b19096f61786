"""Runs a genbench command in a process of its own, so that no run inherits another's memory or compiled code."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from genbench.core import threads

PROGRAM = [sys.executable, "-m", "genbench"]
PARENT = "GENBENCH_PARENT"
STOP_WAIT_S = 30


@contextmanager
def _running(arguments: Sequence[str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a command. If it outlasts the block, it is stopped cleanly."""
    environment = os.environ | {PARENT: str(os.getpid())}
    with subprocess.Popen([*PROGRAM, *arguments], stdout=subprocess.DEVNULL, env=environment) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(STOP_WAIT_S)
            finally:
                process.kill()


def launch(arguments: Sequence[str]) -> int:
    """Return the command's exit code. If this process is stopped, the child is stopped cleanly first."""
    with _running(arguments) as process:
        while (code := process.poll()) is None:
            time.sleep(threads.POLL_S)
    return code if code >= 0 else 3


def launch_together(commands: Sequence[Sequence[str]]) -> int | None:
    """Run the commands at once. If one fails, stop the others and return its place."""
    with ExitStack() as stack:
        processes = [stack.enter_context(_running(one)) for one in commands]
        while None in (codes := [one.poll() for one in processes]) and not any(codes):
            time.sleep(threads.POLL_S)
    return next((place for place, code in enumerate(codes) if code), None)


def end_with_parent() -> None:
    """If `launch` started this process, end it when its parent is killed: it would keep its run folder locked."""
    if not (pid := os.environ.pop(PARENT, None)):
        return

    import psutil

    def watch() -> None:
        with suppress(psutil.Error):
            parent = psutil.Process(int(pid))
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(threads.POLL_S)
        os._exit(3)

    threads.start(watch)

"""The program of one rank. It reads its invitation from standard input, and does what the leader asks."""

import json
import logging
import os
import platform
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from genbench import threads
from genbench.errors import GenbenchError
from genbench.systems.ranks.launch import Invitation
from genbench.systems.ranks.link import Link, silence_s
from genbench.systems.ranks.replica import Member


def main() -> None:
    invitation = Invitation(**json.loads(sys.stdin.readline()))
    threads.start(_end_with_parent)
    if invitation.local_rank == 0:
        logging.basicConfig(format=f"{platform.node()}: %(message)s")
        logging.getLogger("genbench").setLevel(logging.INFO)
    try:
        link = Link(socket.create_connection((invitation.host, invitation.port), silence_s()))
    except OSError as error:
        sys.exit(f"Rank {invitation.rank} cannot reach port {invitation.port} of {invitation.host}: {error}.")
    link.send(
        "hello", token=invitation.token, rank=invitation.rank, node=invitation.node, host=platform.node()
    )
    member = Member(link, invitation)
    with suppress(OSError):  # this thread only listens, so it notices a lost leader even if the work is stuck
        while True:
            message, arrays = link.expect()
            try:
                member.handle(message, arrays, lambda error: _report(link, error))
            except Exception as error:
                _report(link, error)
    _end()


def _report(link: Link, error: BaseException) -> None:
    """The leader ends the run, and with it this process."""
    explained = isinstance(error, GenbenchError)
    first_line = str(error).strip().partition("\n")[0]
    trace = f"{type(error).__name__}: {first_line}\n{''.join(traceback.format_exception(error))}"
    link.send("error", explained=explained, text=str(error) if explained else trace)


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    _end()


def _end() -> NoReturn:
    """At once: a thread may be waiting in a collective that will never complete."""
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()

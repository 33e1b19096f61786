"""Starting and ending the ranks' processes, here or, under torchrun, on every machine.

torchrun's process 0 is the leader. Each of its others only starts a rank whenever the leader posts an
invitation in torchrun's store, so a rank is the same program in both cases.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch.distributed as dist

from genbench import machine
from genbench.errors import RunError

STORE_TIMEOUT = timedelta(minutes=5)
POLL_S = 0.2
REAP_S = 3

_orders = count()


@dataclass(frozen=True)
class Invitation:
    """Where a rank finds the leader, and its own place."""

    host: str
    port: int
    token: str
    rank: int = 0
    node: int = 0
    local_rank: int = 0
    local_ranks: int = 1


def start_rank(invitation: Invitation) -> "subprocess.Popen[bytes]":
    """The rank ends when its standard input closes, so it cannot outlive this process."""
    quiet = {} if os.environ.get("GENBENCH_DEBUG") else {"PYTHONWARNINGS": "ignore"}
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "genbench.systems.ranks.rank"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,  # gloo and NCCL print there
        env=os.environ | quiet | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is the leader's to handle
        bufsize=0,
    )
    assert child.stdin is not None
    child.stdin.write(json.dumps(asdict(invitation)).encode() + b"\n")
    return child


def end_ranks(children: "list[subprocess.Popen[bytes]]") -> None:
    """With the processes that they started, such as compilers. A rank holds nothing that needs saving."""
    for child in children:
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
    deadline = time.monotonic() + REAP_S
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))


def invite(invitation: Invitation, count: int) -> "list[subprocess.Popen[bytes]]":
    """Have `count` ranks started. Returns those that are this process's children."""
    if not machine.torchrun():
        places = (replace(invitation, rank=n, local_rank=n, local_ranks=count) for n in range(count))
        return [start_rank(place) for place in places]
    _order(asdict(invitation))
    return [start_rank(_placed(invitation))]


def recall() -> None:
    """Have torchrun's other processes end their ranks, even stuck ones."""
    if machine.torchrun():
        with suppress(dist.DistError):
            _order({})


def take_part(command: Callable[[], int]) -> int:
    """Under torchrun: run the command as the leader, or start ranks for it. All end with its exit code."""
    if not machine.torchrun():
        return command()
    try:
        _store()
        if os.environ["RANK"] != "0":
            return _follow()
    except dist.DistError as error:
        reason = str(error).partition("\n")[0]
        raise RunError(f"Lost touch with the first machine, which holds the run ({reason}).") from None
    code = 3
    try:
        code = command()
    finally:
        with suppress(dist.DistError):
            _order({"exit": code})
    return code


@cache
def _store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=STORE_TIMEOUT))
    return dist.PrefixStore(f"genbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _order(order: dict[str, Any]) -> None:
    _store().set(str(next(_orders)), json.dumps(order))


def _placed(invitation: Invitation) -> Invitation:
    names = {
        "rank": "RANK",
        "node": "GROUP_RANK",
        "local_rank": "LOCAL_RANK",
        "local_ranks": "LOCAL_WORLD_SIZE",
    }
    place: dict[str, Any] = {field: int(os.environ[name]) for field, name in names.items()}
    return replace(invitation, **place)


def _follow() -> int:
    children: list[subprocess.Popen[bytes]] = []
    try:
        while True:
            key = str(next(_orders))
            while not _store().check([key]):
                time.sleep(POLL_S)
            order = json.loads(_store().get(key))
            end_ranks(children)
            if "exit" in order:
                return order["exit"]
            children = [start_rank(_placed(Invitation(**order)))] if order else []
    finally:
        end_ranks(children)

"""The program of one rank. It reads its rendezvous from standard input, and does what the leader asks."""

import json
import logging
import os
import platform
import signal
import socket
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import NoReturn

import psutil

from genbench.core import cold_start, threads
from genbench.core.engine_use import EngineUse
from genbench.core.errors import EngineError, GenbenchError, frames, summarise
from genbench.core.records import Sample, Settings
from genbench.hardware import energy, machine
from genbench.models import user
from genbench.models.base import Chunk, Engine, Family, Output, Placement, Request
from genbench.systems.base import Job
from genbench.systems.local import LocalSystem
from genbench.systems.ranks import scoring
from genbench.systems.ranks.launch import Rendezvous
from genbench.systems.ranks.link import Link, Message, check_same, silence_s

# One rank may download the weights while the others wait. Finding a dead or hung one is the leader's job.
GROUP_TIMEOUT = timedelta(hours=12)


def main() -> None:
    cold_start.process_began()
    place = Rendezvous(**json.loads(sys.stdin.readline()))
    threads.start(_end_with_parent)
    if place.local_rank == 0:
        logging.basicConfig(format=f"{platform.node()}: %(message)s")
        logging.getLogger("genbench").setLevel(logging.INFO)
    try:
        link = Link(socket.create_connection((place.host, place.port), silence_s()))
    except OSError as error:
        sys.exit(f"Rank {place.rank} cannot reach port {place.port} of {place.host}: {error}.")
    link.send("hello", token=place.token, rank=place.rank, node=place.node, host=platform.node())
    inbox: SimpleQueue[Message] = SimpleQueue()
    threads.start(partial(_obey, link, place, iter(inbox.get, None)))
    with suppress(OSError):  # this thread only listens, so it notices a lost leader even if the work is stuck
        while True:
            inbox.put(link.expect())
    _end()


def _obey(link: Link, place: Rendezvous, orders: Iterator[Message]) -> None:
    """Generate or score, as the first order says."""
    try:
        first = next(orders)
        {"load": _generate, "score": scoring.serve}[first["kind"]](link, place, first, orders)
    except BaseException as error:
        _report(link, error)


def _report(link: Link, error: BaseException) -> None:
    """Send an error to the leader, which ends the run and with it this process."""
    explained = isinstance(error, GenbenchError)
    traced = isinstance(error, EngineError) or not explained
    link.send(
        "error",
        out_of_memory=not explained and machine.is_out_of_memory(error),
        text=str(error) if explained else summarise(error),
        traceback="".join(traceback.format_exception(error)) if traced else None,
        frames=frames(error) if traced else None,
    )


def _generate(link: Link, place: Rendezvous, load: Message, orders: Iterator[Message]) -> None:
    with cold_start.counting_imports():
        member = Member(_family(place, load), link, place)
    describes = place.local_rank == 0 and machine.several_machines()
    startup = member.start().replace(imports_s=cold_start.take()[0])
    member.tell_use()
    link.send("answer", startup=startup, machine=machine.describe() if describes else None)
    for order in orders:
        match order["kind"]:
            case "jobs":
                member.accept(order["requests"])
            case "begin":
                member.begin_timing()
                link.send("answer")
            case "end":
                link.send("answer", usage=member.end_timing())


def _family(place: Rendezvous, load: Message) -> Family:
    """Return the leader's family, with this rank's own device, share of the cores and copy of the latent."""
    check_same(load["fingerprint"], {})  # before anything is downloaded
    settings = Settings(**load["settings"])
    cores = settings.threads or max(machine.default_threads() // place.local_ranks, 1)
    if settings.user_engine:  # it may not use torch, which would otherwise be imported to set its threads
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(cores)
    own = {
        "device": machine.rank_devices(settings.device, place.local_ranks)[place.local_rank],
        "threads": settings.threads if settings.user_engine else cores,
    }
    if load["latent"] is not None:
        own["latent"] = copy = str(Path(place.scratch, f"{place.rank}-{Path(settings.latent or '').name}"))
        load["latent"].tofile(copy)
    settings = settings.model_copy(update=own)
    family: Family = (
        user.UserModel(settings, user.from_name(settings.engine))  # the user named it, and not a run folder
        if settings.user_engine
        else resolve_name(load["family"])(settings)
    )
    family.check()
    check_same(load["fingerprint"], family.prepare())
    return family


class Member(LocalSystem):
    """A rank's part in a replica. The replica's first rank asks the leader for work, and returns the outputs."""

    def __init__(self, family: Family, link: Link, place: Rendezvous) -> None:
        super().__init__(family)
        self.link, self.place = link, place
        self.speaks = place.rank % family.settings.ranks == 0
        self._batch_sizes: deque[int] = deque()
        self._asked = True  # being ready is the first request for work
        self._told = EngineUse()

    def tell_use(self) -> None:
        """Tell the leader what a user's engine has read and imported, if that is more than it knows."""
        if isinstance(self.family, user.UserModel) and (use := self.family.use()) != self._told:
            self._told = use
            self.link.send("use", use=use)

    def accept(self, requests: dict[str, Message]) -> None:
        """Queue one of the leader's batches, whose requests it has given keys."""
        jobs = []
        for key, fields in requests.items():
            fields.update(sample=Sample(**fields["sample"]), audio=tuple(fields["audio"]))
            jobs.append(Job(Request(**fields), partial(self._deliver, key), partial(self._deliver, key)))
        with self._changed:
            self._batch_sizes.append(len(jobs))
            self.submit(jobs)

    def _deliver(self, key: str, event: Output | Chunk | BaseException) -> None:
        if self.speaks and isinstance(event, Chunk):
            self.link.send("chunk", key=key, chunk=vars(event))
        elif self.speaks and isinstance(event, Output):
            self.tell_use()
            self.link.send("output", key=key, output=vars(event.resolved()))

    def _fail(self, error: BaseException) -> None:
        _report(self.link, error)

    def _survives(self, error: BaseException) -> bool:
        if survived := super()._survives(error):
            self._ask(0)
        return survived

    def _run(self, engine: Engine) -> None:
        super()._run(engine)
        self._ask(0)

    def _next_batch_size(self, running: int) -> int:
        """Take the leader's batches whole, so that all the ranks of a replica work on the same samples."""
        if not self._batch_sizes:
            self._ask(running)
            return 0
        self._asked = False
        return self._batch_sizes.popleft()

    def _ask(self, running: int) -> None:
        if self.speaks and not self._asked and running < self.capacity:
            self._asked = True
            self.link.send("want", count=self.capacity - running)

    def _new_meter(self) -> energy.Meter:
        """Have a machine's first rank read the counters of all its ranks' devices."""
        first = self.place.local_rank == 0
        devices = machine.rank_devices(self.device, self.place.local_ranks) if first else []
        return energy.Meter(devices, cpu=first)

    def _place(self) -> Placement:
        """Join the replica's other ranks. Each replica is a world of its own, so none waits for another."""
        alone, ranks = super()._place(), self.family.settings.ranks
        if ranks == 1:
            return alone
        import torch.distributed as dist

        replica, rank = divmod(self.place.rank, ranks)
        store: dist.Store
        if machine.torchrun():
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            shared = dist.TCPStore(*address, timeout=GROUP_TIMEOUT)
            store = dist.PrefixStore(f"{self.place.token}/{replica}", shared)
        else:  # a TCP store would listen on every interface
            store = dist.FileStore(str(Path(self.place.scratch, f"replica-{replica}")), ranks)
            store.set_timeout(GROUP_TIMEOUT)
        _choose_interface(self.link.connection.getsockname()[0])
        backend = dist.get_default_backend_for_device(alone.device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=GROUP_TIMEOUT)
        return Placement(self.device, dist.group.WORLD)


def _choose_interface(address: str) -> None:
    """Have the collectives use loopback on one machine, and on several the interface that has this address."""
    if not machine.several_machines():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    elif not ip_address(address).is_loopback:  # gloo would go by the host's name, often wrongly
        for name, found in psutil.net_if_addrs().items():
            if any(one.address == address for one in found):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    _end()


def _end() -> NoReturn:
    """End this process at once, as a thread may be waiting in a collective that will never complete."""
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()

"""Replicas of one or more ranks each, fed from one queue, and the totals of what the ranks report."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from genbench import models
from genbench.core import threads
from genbench.core.engine_use import EngineUse
from genbench.core.errors import RunError
from genbench.core.history import Energy, Startup, Usage, Work
from genbench.core.telemetry import Telemetry
from genbench.hardware import machine
from genbench.models.base import Chunk, Family, Output
from genbench.models.user import UserModel
from genbench.systems.base import Job
from genbench.systems.ranks.launch import Peer, RankGroup
from genbench.systems.ranks.link import Message, fingerprint

# The run's own timeout sees only that no replica finishes anything. These find one that hangs while others work.
MIN_PATIENCE_S = 600
PATIENCE = 10  # times the longest that it has taken before


@dataclass
class _Replica:
    peers: list[Peer]  # the first asks for work, and returns the outputs
    wants: int
    jobs: dict[str, Job] = field(default_factory=dict)
    last_sign: float = 0.0
    longest_s: float = 0.0

    def check(self) -> None:
        waited_s = time.monotonic() - self.last_sign
        if self.jobs and self.longest_s and waited_s > max(MIN_PATIENCE_S, PATIENCE * self.longest_s):
            raise RunError(f"{self.peers[0]} has finished nothing in {waited_s:.0f} s. Check its devices.")


class RankSystem:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.capacity = family.settings.workers * family.settings.batch_size
        self._group = RankGroup()
        self._lock = threading.Lock()
        self._replicas: list[_Replica] = []
        self._waiting: deque[Job] = deque()
        self._keys = map(str, count())
        self._answers: dict[int, Future[Message]] = {}
        self._failure: BaseException | None = None

    def start(self) -> Startup:
        settings = self.family.settings
        machine.check_processes(settings.device, settings.workers * settings.ranks)
        self._group.gather(settings.workers * settings.ranks)
        peers = self._group.peers
        for first in range(0, len(peers), settings.ranks):
            replica = _Replica(peers[first : first + settings.ranks], wants=settings.batch_size)
            self._replicas.append(replica)
            for peer in replica.peers:
                threads.start(partial(self._listen, peer, replica))
        latent = Path(settings.latent or "")
        answers = self._ask_all(
            "load",
            family=models.FAMILIES.get(settings.family or ""),
            settings=settings,
            latent=np.fromfile(latent, np.uint8) if latent.is_file() else None,
            fingerprint=fingerprint(self.family.prepare()),
        )
        return _total_startup(peers, answers)

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._waiting.extend(jobs)
            self._hand_out()
        if self._failure:
            self._fail(self._failure)

    def begin_timing(self) -> None:
        self._ask_all("begin")

    def end_timing(self) -> Usage:
        return total_usage(self._group.peers, [Usage(**answer["usage"]) for answer in self._ask_all("end")])

    def close(self) -> None:
        self._drop_jobs(RunError("The ranks were dismissed."))
        self._group.dismiss()

    def _ask_all(self, kind: str, **fields: object) -> list[Message]:
        def watch() -> None:
            if self._failure:
                raise self._failure

        self._answers = {peer.rank: Future() for peer in self._group.peers}
        for peer in self._group.peers:
            peer.link.send(kind, **fields)
        return threads.finish(list(self._answers.values()), watch)

    def _hand_out(self) -> None:
        """Share what waits among the replicas that have asked, the least busy first."""
        asking = sorted((each for each in self._replicas if each.wants), key=lambda each: len(each.jobs))
        for place, replica in enumerate(asking):
            if not self._waiting:
                return
            share = min(replica.wants, math.ceil(len(self._waiting) / (len(asking) - place)))
            jobs = {next(self._keys): self._waiting.popleft() for _ in range(share)}
            if not replica.jobs:
                replica.last_sign = time.monotonic()
            replica.wants = 0
            replica.jobs |= jobs
            for peer in replica.peers:
                peer.link.send("jobs", requests={key: vars(job.request) for key, job in jobs.items()})

    def _listen(self, peer: Peer, replica: _Replica) -> None:
        try:
            while True:
                self._handle(peer, replica, peer.receive())
        except BaseException as error:
            self._fail(error)

    def _handle(self, peer: Peer, replica: _Replica, message: Message) -> None:
        match message["kind"]:
            case "beat" if peer is replica.peers[0]:
                replica.check()
            case "answer":
                self._answers[peer.rank].set_result(message)
            case "want":  # read only after its outputs were taken, so a slow writer holds the replica back
                with self._lock:
                    replica.wants = message["count"]
                    self._hand_out()
            case "use" if isinstance(self.family, UserModel):
                with self._lock:
                    self.family.elsewhere |= EngineUse(**message["use"])
            case "chunk":
                replica.jobs[message["key"]].chunk(Chunk(**_with_tuples(message["chunk"])))
            case "output":
                with self._lock:
                    job = replica.jobs.pop(message["key"])
                    replica.longest_s = max(replica.longest_s, time.monotonic() - replica.last_sign)
                job.done(
                    Output(**_with_tuples(message["output"] | {"work": Work(**message["output"]["work"])}))
                )
                replica.last_sign = time.monotonic()

    def _fail(self, error: BaseException) -> None:
        for job in self._drop_jobs(error):
            job.done(self._failure or error)

    def _drop_jobs(self, reason: BaseException) -> list[Job]:
        """Note the first failure, hand out no more work, and return the jobs that are not done."""
        with self._lock:
            self._failure = self._failure or reason
            jobs = [*self._waiting, *(job for replica in self._replicas for job in replica.jobs.values())]
            self._waiting.clear()
            for replica in self._replicas:
                replica.jobs.clear()
                replica.wants = 0
        return jobs


def _total_startup(peers: Sequence[Peer], answers: Sequence[Message]) -> Startup:
    each = [Startup(**answer["startup"]) for answer in answers]
    everywhere = [name for name in each[0].optimisations if all(name in one.optimisations for one in each)]
    return Startup(
        load_s=max(one.load_s or 0 for one in each),
        imports_s=max(one.imports_s or 0 for one in each),
        ingestion=max(
            (one.ingestion for one in each if one.ingestion), key=lambda one: one.duration_s, default=None
        ),
        optimisations=everywhere,
        left_out=list(dict.fromkeys(remark for one in each for remark in one.left_out)),
        failed=list(dict.fromkeys(name for one in each for name in one.failed)),
        warnings=[f"{peer}: {text}" for peer, one in zip(peers, each, strict=True) for text in one.warnings],
        accelerators=sum(one.accelerators or 0 for one in each),
        nodes=[answer["machine"] for answer in answers if answer["machine"]],
    )


def total_usage(peers: Sequence[Peer], usages: Sequence[Usage]) -> Usage:
    """Return the whole system's usage. Its memory is that of the fullest machine and the fullest accelerator."""
    hosts = Counter({0: machine.peak_host_bytes()})
    nodes: dict[int, Usage] = {}  # a machine's first rank reads the counters and sensors of all its devices
    for peer, one in zip(peers, usages, strict=True):
        hosts[peer.node] += one.peak_host_bytes or 0
        nodes.setdefault(peer.node, one)
    devices = [one.peak_device_bytes for one in usages if one.peak_device_bytes is not None]
    return Usage(
        peak_host_bytes=max(hosts.values()),
        peak_device_bytes=max(devices, default=None),
        energy=_total_energy({node: one.energy for node, one in nodes.items()}),
        telemetry=_total_telemetry(nodes, usages) if any(one.telemetry for one in usages) else None,
    )


def _total_telemetry(nodes: dict[int, Usage], ranks: Sequence[Usage]) -> Telemetry:
    """Return every machine's readings, with the sum of the rates that the ranks measured for themselves."""
    named = {f"node {node} " * (len(nodes) > 1): one.telemetry or Telemetry() for node, one in nodes.items()}
    rates = [one.telemetry.arithmetic for one in ranks if one.telemetry and one.telemetry.arithmetic]
    summed = {"matmul_flops_per_s": sum(rate.matmul_flops_per_s for rate in rates)}
    return Telemetry(
        cards=[
            card.model_copy(update={"device": node + card.device})
            for node, one in named.items()
            for card in one.cards
        ],
        series={node + name: points for node, one in named.items() for name, points in one.series.items()},
        arithmetic=rates[0].model_copy(update=summed) if len(rates) == len(ranks) else None,
    )


def _total_energy(nodes: dict[int, Energy | None]) -> Energy | None:
    read = {node: energy for node, energy in nodes.items() if energy}
    if len(nodes) == 1 or not read:
        return read.get(0)
    return Energy(
        joules=sum(energy.joules for energy in read.values()),
        seconds=max(energy.seconds for energy in read.values()),
        scope=". ".join(
            f"Node {node}: {energy.scope if energy else 'not measured, so not in this figure'}"
            for node, energy in nodes.items()
        ),
        sources={
            f"node {node} {name}": joules
            for node, energy in read.items()
            for name, joules in energy.sources.items()
        },
    )


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn the lists that JSON made of tuples back."""
    return {name: tuple(one) if isinstance(one, list) else one for name, one in fields.items()}

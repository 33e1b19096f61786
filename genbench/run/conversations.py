"""Recorded conversations. Each turn is sent when the one before it is answered, as in MLPerf's edge agent."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from genbench.core.errors import InputError
from genbench.core.options import Options
from genbench.core.records import Sample, Traffic
from genbench.models.base import Output
from genbench.models.variation import new_number, vary
from genbench.run import selection
from genbench.run.exchange import Exchange, Issued
from genbench.systems.base import Job


def plan(traffic: Traffic, samples: Sequence[Sample], options: Options, batch_size: int) -> Traffic:
    """Return the traffic as a number of conversations in flight, if the samples are their turns."""
    if not any(sample.conversation for sample in samples):
        return traffic
    if traffic.rules == "mlperf" or traffic.scenario not in ("single-stream", "offline", "concurrency"):
        raise InputError(
            "A turn of a conversation waits for the reply before it, so LoadGen or a log cannot say when it arrives. "
            "Give --concurrency, the number of conversations at once."
        )
    count = len({samples[index].conversation for index in selection.order(samples)[: options.samples]})
    if (traffic.concurrency or 0) > count:
        raise InputError(
            f"--concurrency {traffic.concurrency} needs that many conversations, and these turns are of {count}. "
            "Lower it, or give more inputs or --samples."
        )
    at_once = min(batch_size * options.workers, count) if traffic.scenario == "offline" else 1
    return traffic.replace(scenario="concurrency", concurrency=traffic.concurrency or at_once, in_turns=True)


def turns_in(ordered: Iterable[Sample], conversations: int) -> int:
    """Return how many turns the first conversations have."""
    turns = [sample.conversation for sample in ordered]
    first = set(list(dict.fromkeys(turns))[:conversations])
    return sum(name in first for name in turns)


class Conversations(Exchange):
    """Keeps a number of conversations in flight, until all have ended."""

    def run(self) -> None:
        samples, turns = self.library.samples, defaultdict[str | None, deque[int]](deque)
        # The turns of a conversation are varied alike, so that each still begins with the one before.
        family, numbers = self.library.family, defaultdict[str | None, int](new_number)
        for place, sample in enumerate(samples):
            request = family.request(sample)
            if self.library.varied:
                request = vary(request, family.task, numbers[sample.conversation])
            self.library.requests[place] = request
            turns[sample.conversation].append(place)
        self.turns, self.unbegun, self.keys = turns, deque(turns.values()), itertools.count()
        self.sink.begin()
        self.first_issue = time.perf_counter()
        first = [self.next_turn(None, self.first_issue) for _ in range(self.test.traffic.concurrency or 1)]
        self.system.submit([job for job in first if job])
        self.settle()

    def next_turn(self, conversation: str | None, now: float) -> Job | None:
        """Open a conversation's next turn, or else the first of another."""
        with self.changed:
            waiting = self.turns.get(conversation) or (self.unbegun.popleft() if self.unbegun else None)
            if self.failure or not waiting:
                return None
            place, key = waiting.popleft(), next(self.keys)
            self.expect([key], now)
        return self.job(
            Issued(key, place, self.library.samples[place], key, now, []), self.library.requests[place]
        )

    def respond(self, job: Issued, end: Output, now: float) -> bool:
        if following := self.next_turn(self.library.samples[job.place].conversation, now):
            self.system.submit([following])
        return False

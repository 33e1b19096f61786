"""Tells whether a prefix cache held the timed prompts before the run. It shortens little but the TTFT."""

import time

from genbench.core.history import Finished
from genbench.core.records import Sample
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.models.variation import vary
from genbench.run.driver import Driver
from genbench.systems.base import complete

CACHED_SHARE = 0.9  # of a prompt; less may be only the chat template, or a system prompt that all share
PROBES = 3  # that must all be slow, as a busy machine may stall one
SPEED_UP, GAIN_S = 2, 0.02


def replies(folder: RunFolder) -> list[Finished]:
    """Return the timed lines that a language model wrote, alone or as a stage."""
    timed = derive.timed_lines(folder, folder.history())
    return [one for line in timed for one in line.stages.values() or [line] if "ttft" in one.times_s]


def were_cached(folder: RunFolder, driver: Driver) -> bool:
    """Go by the cached tokens that a server reports, or else by how much later a varied prompt's reply starts."""
    timed = [line for line in derive.timed_lines(folder, folder.history()) if "ttft" in line.times_s]
    turns = {index: sample.inputs.get("turn", 1) for index, sample in folder.samples.items()}
    if reported := [line for line in replies(folder) if "cached_tokens" in line.counts]:
        return any(_was_whole(line, turns[line.index]) for line in reported)
    # A later turn may rightly find its history in the cache.
    if not (first := sorted((line for line in timed if turns[line.index] == 1), key=_ttft_s)):
        return False
    line = first[len(first) // 4]  # one that met little load, and not the luckiest
    limit_s = SPEED_UP * _ttft_s(line) + GAIN_S
    return all(_varied_ttft_s(driver, folder.samples[line.index]) > limit_s for _ in range(PROBES))


def _was_whole(line: Finished, turn: int) -> bool:
    cached, prompt = line.counts["cached_tokens"], line.counts.get("prompt_tokens", 0)
    return cached > 0 and cached >= (CACHED_SHARE * prompt if turn == 1 else prompt - 1)


def _ttft_s(line: Finished) -> float:
    return line.times_s["ttft"] - line.stages_s.get("client_queue", 0)


def _varied_ttft_s(driver: Driver, sample: Sample) -> float:
    request, arrivals = vary(driver.family.request(driver.spare(sample)), driver.family.task), list[float]()
    began = time.perf_counter()
    complete(driver.system, [request], driver.timeout_s, lambda chunk: arrivals.append(time.perf_counter()))
    return (arrivals[0] if arrivals else time.perf_counter()) - began

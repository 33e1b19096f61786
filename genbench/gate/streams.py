"""The figures of replies that come token by token, and of conversations turn by turn."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from genbench.core import stats
from genbench.core.history import Finished, History
from genbench.core.records import Run, Sample
from genbench.core.result import Turn

STALL_RATIO, MIN_STALL_S = 5, 0.02


def figures(samples: Mapping[int, Sample], timed: Sequence[Finished]) -> dict[str, Any]:
    """Return the fields of Performance that only a language model's replies have."""
    if not (replies := [line for line in timed if "ttft" in line.times_s]):
        return {}
    gaps, turns = [gap for line in replies for gap in _gaps(line)], defaultdict(list)
    for line in replies:
        if turn := samples[line.index].inputs.get("turn"):
            turns[turn].append(line)
    return {
        "chunk_gap_s": stats.distribution(gaps) if gaps else None,
        "output_tokens": sum(line.last.tokens or 0 for line in replies),
        "prompt_tokens": _total(replies, "prompt_tokens"),
        "cached_tokens": _total(replies, "cached_tokens"),
        "turns": [_turn(number, turns[number]) for number in sorted(turns)] or None,
    }


def _gaps(line: Finished) -> list[float]:
    return [later - earlier for earlier, later in pairwise(at_s for at_s, size in line.last.chunks if size)]


def _total(lines: Sequence[Finished], name: str) -> int | None:
    counts = [line.last.counts[name] for line in lines if name in line.last.counts]
    return sum(counts) if counts else None


def _turn(number: int, lines: Sequence[Finished]) -> Turn:
    return Turn(
        turn=number,
        requests=len(lines),
        latency_s=stats.distribution([line.latency_s or 0 for line in lines]),
        ttft_s=stats.distribution([line.times_s["ttft"] for line in lines]),
        prompt_tokens=_total(lines, "prompt_tokens"),
        cached_tokens=_total(lines, "cached_tokens"),
    )


def warnings(run: Run, history: History, timed: Sequence[Finished]) -> Iterator[str]:
    """Say so if TTFT or TPOT is not what a reader would take it for."""
    read = history.engine.read if history.engine else ()
    if "prompt" in read and "messages" not in read and any("messages" in one.inputs for one in run.samples):
        yield "Your engine never read request.messages, so it answered each last prompt without the chat before it."
    replies = [line for line in timed if "tpot" in line.times_s and (line.last.tokens or 0) > 2]
    streamed = [gaps for line in replies if (gaps := _gaps(line))]
    if 2 * len(streamed) < len(replies):
        yield "Most replies came whole, so their TTFT is their latency, and TPOT is that over their tokens."
    elif later := [gap for gaps in streamed for gap in gaps[1:]]:
        pause_s, ttft_s = (
            median(gaps[0] for gaps in streamed),
            median(line.times_s["ttft"] for line in replies),
        )
        if pause_s > max(STALL_RATIO * fmean(later), ttft_s, MIN_STALL_S):
            yield f"Replies pause for {pause_s:.3g} s after their first token, so TTFT is less than a reader waits."

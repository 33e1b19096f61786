"""How far the figures of a replay, or of a fixed concurrency, can be trusted."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from genbench.core import stats
from genbench.core.history import Finished
from genbench.core.records import Replay, Run, SizeMatch
from genbench.core.result import Performance

MAX_LATE_S, MAX_LATE_SHARE = 0.005, 0.05  # the share is of the median time that it adds to
MAX_GAP = 0.2


def summary(run: Run, timed: Sequence[Finished]) -> Replay | None:
    """Return what was replayed. Counts of tokens are the system's, since a model may stop short of its limit."""
    if not (replay := run.traffic.replay):
        return None
    counted = {
        "output_tokens": [line.tokens for line in timed if line.tokens],
        "prompt_tokens": [count for line in timed if (count := line.counts.get("prompt_tokens"))],
    }
    sizes = dict(replay.sizes)
    for size, counts in counted.items():
        if counts and (match := sizes.get(size)):
            gap = max(match.gap or 0, abs(fmean(counts) / match.logged - 1))
            sizes[size] = SizeMatch(logged=match.logged, replayed=fmean(counts), gap=gap)
    return replay.replace(sizes=sizes)


def unlike(replay: Replay) -> Iterator[str]:
    """Say in which sizes the replayed requests are not like the logged ones."""
    for size, match in replay.sizes.items():
        logged = f"The requests in {replay.name} have {match.logged:,.1f} {size.replace('_', ' ')} on average"
        if match.gap is None:
            yield f"{logged}, which this run does not set or count."
        elif match.gap > MAX_GAP:
            yield (
                f"{logged}, and those replayed {match.replayed:,.1f}; one by one they differ by {match.gap:.0%}. "
                "For latencies that speak for this traffic, use inputs and settings of its sizes."
            )


def warnings(timed: Sequence[Finished], figures: Performance, complete: bool) -> Iterator[str]:
    if not (timed and figures.lateness_s):
        return
    # A replay's latencies include its lateness. At a fixed concurrency, only the throughput does.
    times_s = [(one.latency_s if figures.concurrency else one.first_output_s) or 0 for one in timed]
    late_s = figures.lateness_s.p99 or 0
    if late_s > max(MAX_LATE_S, MAX_LATE_SHARE * stats.statistic(times_s, "p50")):
        harm = "The throughput is the lower" if figures.concurrency else "The latencies are the longer"
        yield (
            f"genbench itself issued requests late, by {1000 * late_s:,.0f} ms at p99. {harm} for it. "
            "Leave this process more CPU, or lower the load."
        )
    if figures.replay:
        yield from unlike(figures.replay)
    if figures.replay and not complete:
        yield (
            f"The replay stopped with {len(timed):,} of its {figures.replay.requests:,} requests done. These figures "
            "lack those that were still waiting, which are the slowest. `genbench resume` replays the whole stretch."
        )

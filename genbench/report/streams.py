"""The parts of a run's report on outputs that are streamed, and on conversations."""

from collections.abc import Iterator

from genbench.core.limits import MEASURES
from genbench.core.result import Latency
from genbench.report.blocks import Axis, Block, Chart, Column, Group, Heading, Line, Row, Table, Tile
from genbench.report.explanation import RunView
from genbench.report.numbers import figure, seconds

MAX_TURNS = 12  # rows of a table; the page also draws them all


def tiles(view: RunView) -> Iterator[Tile]:
    figures = view.result.performance
    times = {MEASURES[name]: getattr(figures, f"{name}_s") for name in view.task.measures}
    if view.result.scenario == "offline":  # where the wait for a first output is mostly the queue's
        times = {MEASURES["tpot"]: figures.tpot_s}
    for name, one in (times | {"gap between chunks": figures.chunk_gap_s}).items():
        if one:
            yield Tile(f"Mean {name}", seconds(one.mean), _spread(one))
    if figures.output_tokens:
        counts = {"in the prompts": figures.prompt_tokens, "of those cached": figures.cached_tokens}
        detail = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count is not None)
        yield Tile("Tokens", f"{figures.output_tokens:,} written", detail)


def _spread(times: Latency) -> str:
    return ", ".join(f"{name} {figure(getattr(times, name))}" for name in ("p50", "p90", "p99", "max"))


def turns(view: RunView) -> Iterator[Block]:
    if not (every := view.result.performance.turns):
        return
    rows = []
    for one in [*every[: -1 : (len(every) - 1) // MAX_TURNS + 1], every[-1]]:
        counts = (
            "" if total is None else f"{total / one.requests:,.0f}"
            for total in (one.prompt_tokens, one.cached_tokens)
        )
        rows.append(
            Row(
                [
                    str(one.turn),
                    f"{one.requests:,}",
                    seconds(one.latency_s.mean),
                    seconds(one.ttft_s.mean),
                    *counts,
                ]
            )
        )
    titles = ("Turn", "Requests", "Latency", "TTFT", "Prompt tokens", "Cached")
    yield Heading(
        "The means by turn" + f", for {len(rows)} of {len(every)} turns" * (len(rows) < len(every)), 3
    )
    yield Table([Column(title, "number") for title in titles], rows)
    lines = [
        Line([(one.turn, one.latency_s.mean or 0) for one in every], "Latency"),
        Line([(one.turn, one.ttft_s.mean or 0) for one in every], "TTFT", 1),
    ]
    note = "A TTFT that grows with the history shows that no prefix cache keeps the earlier turns."
    if len(every) > MAX_TURNS:
        yield Group([Chart("Latency by turn", Axis("Turn"), Axis("Seconds", "zero"), note, lines)], "page")

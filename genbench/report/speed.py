"""The sections of a run's report on its speed, and on its GPUs while it was timed."""

from collections.abc import Iterator

from genbench.core import limits
from genbench.core.result import Result
from genbench.core.telemetry import MAX_THROTTLED, Card, GpuSummary, Telemetry
from genbench.report import charts, equipment, numbers
from genbench.report.blocks import (
    Axis,
    Bar,
    Block,
    Cell,
    Chart,
    Column,
    Facts,
    Group,
    Heading,
    Line,
    Row,
    Table,
    Tile,
    on_page,
)
from genbench.report.explanation import RunView, limited
from genbench.report.numbers import figure, seconds, stretch

# Each reading's title, unit and note.
READINGS = {
    "busy_percent": ("Utilisation", "% of the time", "Well under 100%, the GPU is waiting for the host."),
    "clock_mhz": ("Clock", "MHz", "A fall during the run shows throttling."),
    "watts": ("Power", "W", "A busy card often runs at its limit, which is normal."),
    "celsius": ("Temperature", "°C", "A plateau, with a falling clock, shows that the cooling is too weak."),
}
TIME_UNITS = {"Hours": 3600, "Minutes": 60, "Seconds": 1}
MIN_TIME_UNITS = 5


def tiles(view: RunView) -> Iterator[Tile]:
    figures, unit = view.result.performance, view.task.unit
    if not figures.samples:
        return
    if view.result.scenario != "offline":
        latency = figures.latency_s
        spread = [f"{name} {figure(getattr(latency, name))}" for name in ("p50", "p90", "p99", "max")]
        estimate = latency.p90_early_stopping or latency.p99_early_stopping
        if estimate and equipment.concerns_mlperf(view.run):
            spread.append(f"MLPerf's early-stopping estimate {figure(estimate)}")
        yield Tile("Mean latency", seconds(latency.mean), ", ".join(spread))
    rates = {
        "audio seconds/s": figures.audio_s_per_s,
        "tokens/s": figures.tokens_per_s,
        f"{unit}s/s offered": figures.target_qps,
    }
    parts = [f"{figure(rate)} {name}" for name, rate in rates.items() if rate]
    parts.append(f"{figures.samples:,} in {seconds(figures.duration_s)}, {view.result.scenario}")
    if figures.failed:
        parts.append(f"not counting {figures.failed:,} that failed")
    if figures.rate_is_upper_bound:
        parts.append("an upper bound: a long run may not hold this rate")
    yield Tile("Throughput", f"{figure(figures.samples_per_s)} {unit}s/s", ", ".join(parts))
    if figures.real_time_factor:
        stalled = f"playback would stall in {figures.underruns:,} of {figures.samples:,} {unit}s"
        yield Tile("Real-time factor", figure(figures.real_time_factor), stalled)
    if figures.within_limits is not None:
        bounds = view.run.traffic.limits.items()
        each = (f"{limited(figures, name)}, limit {limits.amount(name, bound)}" for name, bound in bounds)
        yield Tile(
            "Within the limits",
            f"{numbers.share(figures.within_limits)} of requests",
            "; ".join(each),
        )
    if late := figures.lateness_s:
        load = f"{figures.concurrency} in flight" if figures.concurrency else "replayed"
        parts = [stretch(figures.replay)] if figures.replay else []
        parts.append(f"genbench's own lateness {figure(1000 * (late.p99 or 0), 2)} ms at p99")
        yield Tile("Traffic", load, "; ".join(parts))
    if ingestion := figures.ingestion:
        passages = f" as {ingestion.passages:,} passages" if ingestion.passages else ""
        steps = ", ".join(f"{name} {seconds(took)}" for name, took in ingestion.stages_s.items())
        detail = f"{ingestion.documents:,}{passages} in {seconds(ingestion.duration_s)}: {steps}"
        yield Tile("Ingestion", f"{figure(ingestion.documents_per_s)} documents/s", detail)
    if figures.energy:
        detail = f"{figure(figures.mean_watts)} W on average: {figures.energy.scope}"
        yield Tile(f"Energy per {unit}", f"{figure(figures.joules_per_sample)} J", detail)


def stages(result: Result, unit: str) -> Iterator[Block]:
    """Yield each stage's time for one sample, beside the baseline's if it has any. The largest change is first."""
    if result.stages or not (ours := result.performance.stages_s):  # a pipeline has a table of its own
        return
    theirs = (result.baseline and result.baseline.stages_s) or {}
    rows, lines = [], []
    for name in sorted(ours | theirs, key=lambda name: -abs(ours.get(name, 0) - theirs.get(name, 0))):
        label, after = name.replace("_", " "), seconds(ours.get(name))
        before = seconds(theirs.get(name)) if theirs else ""
        bars = [Bar(theirs.get(name, 0), look="other")] * bool(theirs) + [Bar(ours.get(name, 0))]
        share = f"{ours.get(name, 0) / (sum(ours.values()) or 1):.0%}"
        rows.append(Row([label, before, after, share, Cell(bars=bars)]))
        lines.append(f"{label} {after}, was {before}" if theirs else f"{label} {after}")
    figures = (Column(title, "number") for title in ("Baseline", "This run", "Share"))
    table = Table([Column(f"For one {unit}"), *figures, Column("")], rows)
    yield on_page(Heading("Where the time went", 2 if theirs else 3), table, half=True)
    yield Group([Facts([("Stages", lines if theirs else ", ".join(lines))])], ("terminal", "markdown"))


def own_stages(view: RunView) -> Iterator[Block]:
    if not view.result.baseline:  # whose section has them
        yield from stages(view.result, view.task.unit)


def gpus(view: RunView) -> Iterator[Block]:
    if summary := view.result.performance.gpus:
        yield on_page(Heading("The GPU during the timed phase"))
        yield Facts(list(describe(summary)))
        yield from plots(view.history.timings[-1].usage.telemetry)


def time_line(view: RunView) -> Iterator[Block]:
    timed = [line for line in view.lines if line.timing == len(view.history.timings) - 1 and not line.failed]
    if len(timed) < charts.MIN_SAMPLES:
        return
    yield Heading("Speed")
    since = Axis("Seconds since the first query", "zero")
    if view.result.scenario == "offline":
        ends = sorted((line.issued_s or 0) + (line.latency_s or 0) for line in timed)
        note = "All are issued at once, so there is no latency. A straight line is a steady rate."
        done = Line([(0, 0), *((end, count) for count, end in enumerate(ends, 1))])
        yield Chart("Time line", since, Axis(f"{view.task.unit.capitalize()}s done", "zero"), note, [done])
        return
    slowest: dict[object, tuple[float, float]] = {}  # a query lasts until its last sample is done
    for place, line in sorted(enumerate(timed), key=lambda pair: pair[1].latency_s or 0):
        query = line.query if view.result.scenario == "multi-stream" else place
        slowest[query] = (line.issued_s or 0, line.latency_s or 0)
    pairs, latency = sorted(slowest.values()), view.result.performance.latency_s
    marks = [(name, value) for name in ("p50", "p90") if (value := getattr(latency, name))]
    axes = Axis("Latency (s)", marks=marks), Axis("Queries", "zero")
    yield Chart("Latency distribution", *axes, histogram=[took for _, took in pairs])
    note = "A slope shows throttling or a growing queue."
    note += " Each dot is the slowest of several queries." if len(pairs) > charts.MAX_DOTS else ""
    yield Chart("Time line", since, Axis("Latency (s)", "zero"), note, [Line(pairs, style="dots")])


def describe(gpus: GpuSummary) -> Iterator[tuple[str, str]]:
    """Yield a label and a sentence for each card, and for the share of the matrix rate."""
    for card in gpus.cards:
        yield "GPU", f"{card.device}, {card.name}: {_card(card)}"
    if gpus.flops_per_s and gpus.matmul_flops_per_s:
        reached, measured = (f"{rate / 1e12:,.1f}" for rate in (gpus.flops_per_s, gpus.matmul_flops_per_s))
        basis = f"the {measured} that {gpus.matmul_dtype} matrix products reach here"
        yield "Matrix rate", f"{reached} TFLOP/s, {gpus.matmul_share:.0%} of {basis}"


def _card(card: Card) -> str:
    def out_of(value: float | None, limit: float | None, unit: str) -> str:
        return "" if value is None else f"{value:,.0f}{f' of {limit:,.0f}' if limit else ''}{unit}"

    capped = card.limited_by.get("power_cap", 0)
    usual = ", which is normal" if card.power_limit_w == card.default_power_limit_w else ""
    parts = (
        out_of(card.mean.busy_percent, None, "% busy"),
        out_of(card.mean.clock_mhz, card.max_clock_mhz, " MHz"),
        out_of(card.mean.watts, card.power_limit_w, " W"),
        out_of(card.max_celsius, None, " °C at most"),
    )
    text = ", ".join(filter(None, parts))
    return f"{text}; at its power limit {capped:.0%} of the time{usual}" if capped > MAX_THROTTLED else text


def plots(telemetry: Telemetry | None) -> Iterator[Chart]:
    """Yield a chart of each reading, with a line for each card."""
    if not telemetry or not telemetry.series:
        return
    end_s = max(points[-1][0] for points in telemetry.series.values())
    period = next((name for name, size in TIME_UNITS.items() if end_s >= MIN_TIME_UNITS * size), "Seconds")
    ceilings = {
        "clock_mhz": {card.max_clock_mhz for card in telemetry.cards},
        "watts": {card.power_limit_w for card in telemetry.cards},
    }
    for name, (title, unit, note) in READINGS.items():
        lines = []
        for colour, (device, points) in enumerate(telemetry.series.items()):
            pairs = [(at_s / TIME_UNITS[period], getattr(reading, name)) for at_s, reading in points]
            label = device if len(telemetry.series) > 1 else ""
            lines.append(Line([pair for pair in pairs if pair[1] is not None], label, colour))
        marks = [("", limit) for limit in sorted(filter(None, ceilings.get(name, ())))]
        note += " The dashed line is the card's limit." if marks else ""
        marks += [("", 100)] if name == "busy_percent" else []
        if any(len(line.pairs) > 1 for line in lines):
            yield Chart(
                title, Axis(f"{period} since the first query", "zero"), Axis(unit, "zero", marks), note, lines
            )

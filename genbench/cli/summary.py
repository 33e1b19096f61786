"""The table at the end of a run: the verdict first."""

import shlex
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from genbench.cli.console import plain
from genbench.result import Accuracy, Performance, Result, Setup
from genbench.store import RunFolder

STYLES = {"pass": "bold green", "ungated": "bold yellow", "fail": "bold red", "incomplete": "bold magenta"}
UNITS = {"video": "videos", "image": "images", "speech": "clips"}
DEVIATIONS_SHOWN = 4


def table(folder: RunFolder, result: Result) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, style="bold")
    grid.add_column(overflow="fold")
    grid.add_row("", "")
    grid.add_row(plain(result.verdict.upper(), STYLES[result.verdict]), plain("\n".join(result.reasons)))
    grid.add_row("", "")
    for label, text in (*_speed(result), *_setup(result.setup), *_quality(result), *_standing(result)):
        grid.add_row(plain(label), plain(text))
    for warning in result.warnings:
        grid.add_row(plain("Warning", "yellow"), plain(warning))
    return grid


def last_lines(folder: RunFolder, result: Result) -> Iterator[Text]:
    """Outside the table, so that they are never folded and can be copied."""
    yield plain(f"\nRun folder: {folder.path}")
    if result.verdict == "incomplete":
        yield plain(f"To finish it: genbench resume {shlex.quote(str(folder.path))}", "bold")
    elif folder.run.traffic.rules == "mlperf" and folder.run.timed and result.verdict != "fail":
        name = shlex.quote(str(folder.path))
        yield plain(f"For a submission: genbench audit {name} && genbench export {name}")


def seconds(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.0f} s" if value >= 1000 else f"{value:.3g} s"


def _speed(result: Result) -> Iterator[tuple[str, str]]:
    figures: Performance = result.performance
    if figures.samples is None:
        return
    unit, latency = UNITS[result.workload], figures.latency_s
    yield "Timings", f"{figures.standing}: {figures.samples} {unit} in {result.scenario}"
    if result.scenario != "offline":
        parts = [f"{name} {seconds(getattr(latency, name))}" for name in ("mean", "p50", "p90", "p99", "max")]
        if estimate := latency.p90_early_stopping or latency.p99_early_stopping:
            parts.append(f"MLPerf's early-stopping estimate {seconds(estimate)}")
        yield "Latency", ", ".join(parts)
    rates = {
        unit: figures.samples_per_s,
        "tokens": figures.tokens_per_s,
        "audio seconds": figures.audio_s_per_s,
    }
    offered = f" ({figures.target_qps:.4g} offered)" if figures.target_qps else ""
    yield "Throughput", ", ".join(f"{rate:.4g} {name}/s" for name, rate in rates.items() if rate) + offered
    if figures.stages_s:
        yield (
            "Stages",
            ", ".join(f"{name.replace('_', ' ')} {seconds(took)}" for name, took in figures.stages_s.items()),
        )
    if figures.energy:
        yield (
            "Energy",
            f"{figures.joules_per_sample:.4g} J each, {figures.mean_watts:.0f} W: {figures.energy.scope}",
        )


def _setup(setup: Setup) -> Iterator[tuple[str, str]]:
    parts = [
        f"{name} {seconds(took)}"
        for name, took in (("load", setup.load_s), ("warm-up", setup.warm_up_s))
        if took
    ]
    for name, size in (("host", setup.peak_host_bytes), ("device", setup.peak_device_bytes)):
        if size:
            parts.append(f"peak {name} memory {size / 1e9:.1f} GB")
    if setup.accelerators_used is not None and setup.accelerators_present is not None:
        parts.append(f"{setup.accelerators_used} of {setup.accelerators_present} accelerators")
    if parts:
        yield "Setup", ", ".join(parts)
    if setup.optimisations:
        yield "Optimisations", ", ".join(setup.optimisations)
    if setup.left_out:
        yield "Left out", "; ".join(setup.left_out)


def _quality(result: Result) -> Iterator[tuple[str, str]]:
    accuracy: Accuracy = result.accuracy
    if not accuracy.scores:
        return
    words = (
        f": {accuracy.scores['errors']:,} errors in {accuracy.scores['words']:,} words"
        if "words" in accuracy.scores
        else ""
    )
    yield "Scores", f"{accuracy.samples} samples{words}. {accuracy.note or ''}"
    for name, value in accuracy.scores.items():
        if name in ("errors", "words"):
            continue
        text = f"{value:.4f}" if value <= 1 else f"{value:.2f}"
        if interval := (accuracy.intervals or {}).get(name):
            text += " (95%: {:.{digits}f} to {:.{digits}f})".format(*interval, digits=4 if value <= 1 else 2)
        for check in result.checks:
            if check.score == name and check.margin is not None:
                text += f"; {check.name} {check.target}, margin {check.margin:+.2f}"
        if name != "word_accuracy" and (worst := (accuracy.worst or {}).get(name)):
            text += f"; worst: {', '.join(map(str, worst[:3]))}"
        yield f"  {name}", text


def _standing(result: Result) -> Iterator[tuple[str, str]]:
    shown, more = result.deviations[:DEVIATIONS_SHOWN], len(result.deviations) - DEVIATIONS_SHOWN
    lines = [f"{'comparable' if result.mlperf_comparable else 'not comparable'} with published results"]
    lines += [f"- {text}" for text in shown] + ([f"- and {more} more, in result.json"] if more > 0 else [])
    yield "MLPerf", "\n".join(lines)
    if result.audits:
        yield "Audits", ", ".join(f"{test} {outcome}" for test, outcome in result.audits.items())

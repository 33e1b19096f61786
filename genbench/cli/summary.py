"""The table at the end of a run: the verdict first."""

import shlex
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from genbench import metrics
from genbench.cli.console import plain
from genbench.result import Accuracy, Performance, Result, Setup
from genbench.store import RunFolder
from genbench.tasks import TASKS

STYLES = {"pass": "bold green", "ungated": "bold yellow", "fail": "bold red", "incomplete": "bold magenta"}
UNUSABLE = {"fail": ", rejected", "incomplete": ", incomplete"}
HEADINGS = {"ungated": "QUALITY NOT CHECKED"}


def show(folder: RunFolder, result: Result, screen: Console) -> None:
    heading = HEADINGS.get(result.verdict, result.verdict.upper())
    screen.print(
        plain(f"\n{heading}", STYLES[result.verdict]) + plain(f"  {_headline(result)}".rstrip(), "bold")
    )
    screen.print(plain("\n".join(result.reasons) + "\n"))
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, style="bold")
    grid.add_column(overflow="fold")
    official = folder.run.traffic.rules == "mlperf"
    for label, text in (
        *_speed(result),
        *_setup(result.setup),
        *_quality(result),
        *_mlperf(result, official),
    ):
        grid.add_row(plain(label), plain(text))
    for warning in result.warnings:
        grid.add_row(plain("Warning", "yellow"), plain(warning))
    screen.print(grid)
    for line in _last_lines(folder, result):
        screen.print(line, soft_wrap=True)


def _headline(result: Result) -> str:
    """The one figure that matters: the scenario's, or the main score where no timing stands."""
    task, figures, scores = TASKS[result.workload], result.performance, result.accuracy.scores or {}
    if figures.samples is None or result.verdict in ("fail", "incomplete"):
        names = [name for name in task.main_scores if name in scores]
        return ", ".join(
            f"{metrics.find(name).label} {scores[name]:.2f}{metrics.find(name).unit}" for name in names
        )
    if result.scenario in ("single-stream", "multi-stream"):
        each = task.unit if result.scenario == "single-stream" else "query"
        return f"{seconds(figures.latency_s.mean)} per {each}"
    if figures.audio_s_per_s:
        return f"{figures.audio_s_per_s:,.1f} seconds of audio per second"
    return f"{figures.samples_per_s:.4g} {task.unit}s per second"


def _last_lines(folder: RunFolder, result: Result) -> Iterator[Text]:
    """Outside the table, so that they are never folded and can be copied."""
    settings, name = folder.run.settings, shlex.quote(str(folder.path))
    engine = f" --engine {shlex.quote(settings.engine)}" if settings.user_engine else ""
    yield plain(f"\nRun folder: {folder.path}")
    if result.verdict == "incomplete":
        yield plain(f"To finish it: genbench resume {name}{engine}", "bold")
    elif folder.run.traffic.rules == "mlperf" and folder.run.timed and result.verdict != "fail":
        yield plain(f"For a submission: genbench audit {name}{engine} && genbench export {name}")


def seconds(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.0f} s" if value >= 1000 else f"{value:.3g} s"


def _speed(result: Result) -> Iterator[tuple[str, str]]:
    figures: Performance = result.performance
    if figures.samples is None:
        return
    unit, latency = f"{TASKS[result.workload].unit}s", figures.latency_s
    yield "Timings", f"{figures.samples} {unit} in {result.scenario}{UNUSABLE.get(result.verdict, '')}"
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
        if name not in metrics.METRICS:  # a count, such as that of the words
            continue
        text = f"{value:.4f}" if value <= 1 else f"{value:.2f}"
        if interval := (accuracy.intervals or {}).get(name):
            text += " (95%: {:.{digits}f} to {:.{digits}f})".format(*interval, digits=4 if value <= 1 else 2)
        for check in result.checks:
            if check.score == name and check.margin is not None:
                text += f"; {check.name} {check.target}, margin {check.margin:+.2f}"
        if metrics.find(name).by_sample and (worst := (accuracy.worst or {}).get(name)):
            text += f"; worst: {', '.join(map(str, worst[:3]))}"
        yield f"  {name}", text


def _mlperf(result: Result, official: bool) -> Iterator[tuple[str, str]]:
    standing = f"{'comparable' if result.mlperf_comparable else 'not comparable'} with published results"
    if official:
        yield "MLPerf", "\n".join([standing, *(f"- {text}" for text in result.deviations)])
    else:
        yield "MLPerf", f"not comparable; deviations in result.json: {len(result.deviations)}"
    if result.audits:
        yield "Audits", ", ".join(f"{test} {outcome}" for test, outcome in result.audits.items())

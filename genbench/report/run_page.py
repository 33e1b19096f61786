"""A run's report.html."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from genbench import derive
from genbench.records import Finished, History
from genbench.report import charts, gallery, pages, rows, wording
from genbench.report.comparison import MAIN_SCORES, OUTPUTS
from genbench.report.wording import figure
from genbench.result import Result
from genbench.store import RunFolder


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    detail: str = ""


def write(folder: RunFolder, result: Result) -> None:
    history = folder.history()
    startup, _ = derive.timed_startup(history)
    equipment = rows.equipment(folder.run, startup, result)
    shown, total = gallery.items(folder)
    text = pages.render(
        "run.html",
        name=folder.path.resolve().name,
        run=folder.run,
        result=result,
        equipment=equipment,
        model=rows.model_name(folder.run),
        tiles=list(_tiles(result)),
        charts=list(_charts(result, derive.timed_lines(folder, history))),
        gallery=shown,
        total=total,
        setup=[(label, value) for label, value in _setup(folder, history, result, equipment) if value],
        say=wording,
        outputs=OUTPUTS[result.workload],
    )
    pages.save(folder.path / "report.html", text)


def _tiles(result: Result) -> Iterator[Tile]:
    figures, accuracy, unit = result.performance, result.accuracy, OUTPUTS[result.workload]
    latency = figures.latency_s
    if figures.samples and result.scenario != "offline":
        spread = ", ".join(
            f"{name} {figure(getattr(latency, name))}" for name in ("p50", "p90", "p99", "max")
        )
        if estimate := latency.p90_early_stopping or latency.p99_early_stopping:
            spread += f"; MLPerf's early-stopping estimate {figure(estimate)}"
        yield Tile(f"Mean latency, {figures.standing}", f"{figure(latency.mean)} s", spread)
    if figures.samples:
        rates = {"audio s": figures.audio_s_per_s, "tokens": figures.tokens_per_s}
        parts = [f"{figure(rate)} {name}/s" for name, rate in rates.items() if rate]
        parts.append(f"{figures.samples:,} {unit} in {figure(figures.duration_s)} s")
        yield Tile(
            f"Throughput, {figures.standing}", f"{figure(figures.samples_per_s)} {unit}/s", ", ".join(parts)
        )
    for name in MAIN_SCORES[result.workload]:
        if accuracy.scores and name in accuracy.scores:
            detail = accuracy.note or f"on {accuracy.samples:,} {unit}"
            yield Tile(wording.score_name(name), wording.score(name, accuracy.scores[name]), detail)
    if figures.energy:
        detail = f"{figure(figures.mean_watts)} W on average: {figures.energy.scope}"
        yield Tile(f"Energy per {unit[:-1]}", f"{figure(figures.joules_per_sample)} J", detail)


def _charts(result: Result, timed: Sequence[Finished]) -> Iterator[charts.Chart]:
    if len(timed) < 2:
        return
    if result.scenario == "offline":
        ends = sorted((line.issued_s or 0) + (line.latency_s or 0) for line in timed)
        note = "All are issued at once, so there is no latency. A straight line is a steady rate."
        pairs = [(0.0, 0.0), *((end, float(count)) for count, end in enumerate(ends, 1))]
        yield charts.time_line(
            "Time line", pairs, f"{OUTPUTS[result.workload].capitalize()} done", joined=True, note=note
        )
        return
    queries: dict[object, tuple[float, float]] = {}
    for place, line in enumerate(timed):
        key = line.query if result.scenario == "multi-stream" else place
        queries[key] = max(
            queries.get(key, (0, 0)), (line.issued_s or 0, line.latency_s or 0), key=lambda pair: pair[1]
        )
    pairs, latency = sorted(queries.values()), result.performance.latency_s
    marks = {name: value for name in ("p50", "p90") if (value := getattr(latency, name))}
    yield charts.histogram("Latency distribution", [took for _, took in pairs], "Latency (s)", marks)
    note = "A slope shows throttling or a growing queue."
    yield charts.time_line("Time line", pairs, "Latency (s)", joined=False, note=note)


def _setup(
    folder: RunFolder, history: History, result: Result, equipment: dict
) -> Iterator[tuple[str, object]]:
    run, setup = folder.run, result.setup
    settings, (startup, _) = run.settings, derive.timed_startup(history)
    yield "System", equipment["system"]
    if equipment.get("accelerator"):
        yield "Accelerators", f"{equipment['accelerators'] or '?'} x {equipment['accelerator']}"
    yield "Server", ", ".join(f"{key} {value}" for key, value in startup.server.items())
    yield "Software", equipment.get("software")
    if "precision" in equipment:
        yield "Operating system", run.machine.os
        shape = {"batch size": settings.batch_size, "workers": settings.workers, "ranks": settings.ranks}
        parts = [
            equipment["engine"],
            equipment["precision"],
            settings.device,
            *(f"{key} {n}" for key, n in shape.items()),
        ]
        yield "Engine", ", ".join(parts)
    yield "Optimisations", ", ".join(setup.optimisations)
    yield "Left out", "; ".join(setup.left_out)
    generation = rows.generation_fields(settings.generation)
    generation.pop("negative_prompt", None)
    yield "Settings", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in generation.items())
    yield "Inputs", f"{run.inputs.name}, {run.inputs.size:,} samples"
    yield "Network passes", ", ".join(f"{name} {count}" for name, count in (result.work.passes or {}).items())
    waits = {"load": setup.load_s, "warm-up": setup.warm_up_s}
    yield "Start-up", ", ".join(f"{name} {figure(took)} s" for name, took in waits.items() if took)
    peaks = {"host": setup.peak_host_bytes, "device": setup.peak_device_bytes}
    yield "Peak memory", ", ".join(f"{name} {size / 1e9:.1f} GB" for name, size in peaks.items() if size)
    yield "Command", run.command

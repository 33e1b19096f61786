"""A run's report.html, and those of its sections that the terminal and a Markdown summary show too."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from genbench import metrics
from genbench.core.result import Check, Result
from genbench.core.store import RunFolder
from genbench.report import (
    baseline,
    equipment,
    explanation,
    gallery,
    numbers,
    pages,
    pipeline,
    speed,
    statistics,
    streams,
)
from genbench.report.blocks import (
    Block,
    Cell,
    Column,
    Command,
    Facts,
    Form,
    Group,
    Heading,
    Items,
    Row,
    Sentence,
    Span,
    Table,
    Text,
    Tile,
    Tiles,
    on_page,
)
from genbench.report.explanation import RunView, badge, headline_scores
from genbench.report.numbers import SCENARIOS, score, seconds

MAX_UNFOLDED = 10


def write(folder: RunFolder, result: Result) -> None:
    view = RunView(folder, result)
    title = f"{folder.path.resolve().name}: {explanation.heading(result)}"
    pages.save(folder.path / "report.html", pages.document(title, report(view, "page")))
    # Until the scores are whole, a copy that the page will need may be the last one.
    if view.scores and not view.scores.problems:
        gallery.remove_unused(view)


def report(view: RunView, form: Form) -> list[Block]:
    shown = [section for section, forms in SECTIONS.items() if form in forms]
    return [
        block for section in shown for block in section(view.final if section in OF_THE_OUTPUTS else view)
    ]


def _title(view: RunView) -> Iterator[Block]:
    result = view.result
    scenario = f"{SCENARIOS[result.scenario]} ({result.scenario})" if view.run.timed else ""
    labels = (f"{key}={value}" for key, value in result.labels.items())
    parts = [_subject(view), f"profile {result.profile}", scenario, view.run.created[:10], *labels]
    yield Heading(f"{view.task.title}: {view.folder.path.resolve().name}", 1)
    yield Sentence(" · ".join(filter(None, parts)), "soft")


def _subject(view: RunView) -> str:
    """Name the model, its precision, the engine and the inputs."""
    if (run := view.run).imported:
        return f"another tool's outputs for {run.inputs.name}"
    if run.links:
        return f"{run.settings.model} on {run.inputs.name}"
    known = equipment.describe(run, view.startup, view.result)
    precision = f" in {known['precision']}" if known.get("precision") else ""
    engine = "an endpoint" if run.settings.endpoint else f"the {known['engine']} engine"
    return f"{equipment.model_name(run)}{precision} on {run.inputs.name}, with {engine}"


def _verdict(view: RunView) -> Iterator[Block]:
    result, lines = view.result, list(view.result.reasons)
    if result.performance.standing and result.verdict == "ungated":
        until = "speed is decided" if explanation.quality_passed(result) else "quality passes"
        lines.append(f"The timings are not ranked until the {until}.")
    elif result.performance.standing and result.verdict != "pass":
        lines.append(f"The timings are {result.performance.standing}.")
    if view.scores and view.scores.early and result.verdict != "incomplete":
        made = f"{len(view.scores.samples):,} of {len(view.run.scored):,} {view.task.unit}s"
        subject = "The quality" if result.verdict == "ungated" else "That"
        lines.append(f"{subject} was clear after {made}, so the run stopped there.")
    yield explanation.verdict(result, *lines)
    if view.stopped_early or result.verdict == "incomplete":  # a terminal ends with the command itself
        yield Group(
            [Command("To finish the run, give its folder to", "genbench resume")], ("page", "markdown")
        )


def _figures(view: RunView) -> Iterator[Block]:
    accuracy, tiles = view.result.accuracy, [*speed.tiles(view), *streams.tiles(view)]
    scores, detail = (
        accuracy.scores or {},
        accuracy.note or f"on {numbers.count(accuracy.samples or 0, view.task.unit)}",
    )
    names = [name for name in headline_scores(view.final.task, scores) if metrics.find(name).module]
    scored = [Tile(metrics.find(name).label, score(name, scores[name]), detail) for name in names]
    yield on_page(*[Heading("This run")] * bool(view.result.baseline), Tiles([*tiles, *scored]))
    yield Group([Facts([("Model", _subject(view))]), Tiles(tiles)], ("terminal", "markdown"))


def _warnings(view: RunView) -> Iterator[Block]:
    return (Sentence(f"Warning: {warning}", "ungated") for warning in view.result.warnings)


def _checks(view: RunView) -> Iterator[Block]:
    def facts(checks: Iterable[Check]) -> Facts:
        return Facts([((f"{explanation.check_name(one)} ", badge(one.status)), one.detail) for one in checks])

    result = view.result
    said = {*result.reasons, *result.warnings}
    yield on_page(Heading("Checks and scores"), facts(result.checks))
    yield Group([facts(one for one in result.checks if not one.score and one.detail not in said)], "markdown")


def score_rows(result: Result) -> Iterator[Row]:
    """Yield a row for each score that was measured or gated, with every check on it."""
    accuracy, earlier = result.accuracy, result.baseline.scores if result.baseline else {}
    values = accuracy.scores or {}
    for name, metric in metrics.METRICS.items():
        checks = [check for check in result.checks if check.score == name]
        if (
            (checks or (name in values and (values[name] or not metric.ceiling)))
            and name != metrics.ALL_STATISTICS
            and not metric.statistic
        ):
            value = Span(score(name, values[name]), style="bold") if name in values else "not measured"
            before = score(name, earlier[name]) if name in earlier else ""
            interval = " to ".join(score(name, end) for end in (accuracy.intervals or {}).get(name, ()))
            yield Row([metric.label, value, before, interval, *_limits(checks)])
    if checks := [check for check in result.checks if check.name == "fidelity"]:
        yield Row(
            ["Fidelity", Span(f"{accuracy.fidelity_db:.1f} dB", style="bold"), "", "", *_limits(checks)]
        )


def _limits(checks: Sequence[Check]) -> tuple[Cell, Cell]:
    """Return how each check on a score ended with what it asks for, and then by what margin."""
    asked: list[Text] = []
    margins = []
    for check in checks:
        source = "shipped baseline" if check.against == "shipped" else check.name
        asked.append((badge(check.status), f": {check.target} ({source})" if check.target else f": {source}"))
        margin = "" if check.margin is None else f"{check.margin:+.3g}"
        margins.append(margin + ", within noise of the limit" * check.within_noise)
    return (Cell(asked[0], asked[1:]), Cell(margins[0], margins[1:])) if checks else (Cell(), Cell())


def _scores(view: RunView) -> Iterator[Block]:
    if not (rows := list(score_rows(view.result))):
        return
    accuracy = view.result.accuracy
    scores, title = accuracy.scores or {}, f"Scores on {numbers.count(accuracy.samples or 0, view.task.unit)}"
    for name, metric in metrics.METRICS.items():
        if name in scores and metric.counts:
            title += ": " + " in ".join(f"{scores[count]:,} {count}" for count in metric.counts)
    yield Heading(f"Final outputs: s{title[1:]}" if view.run.links else title, 3)
    yield Sentence(accuracy.note or "", "ungated")
    figures = (Column(name, "number") for name in ("This run", "Baseline", "95% interval"))
    yield Table([Column("Score"), *figures, Column("Checks"), Column("Margin", page_only=True)], rows)


def _faulty(view: RunView) -> Iterator[Block]:
    faults = {"repeat themselves in a loop": view.result.looped, "were cut off": view.result.cut_off}
    for fault, indices in faults.items():
        names = Sentence(", ".join(f"{view.label(index)} (sample {index})" for index in indices))
        yield Group(
            [names], folded=f"Outputs that {fault}: {len(indices)}", open=len(indices) <= MAX_UNFOLDED
        )


def _machine(view: RunView) -> Iterator[Block]:
    run, result, settings = view.run, view.result, view.run.settings
    known = equipment.describe(run, view.startup, result)
    is_local = "precision" in known
    shape = f"batch size {settings.batch_size}, workers {settings.workers}, ranks {settings.ranks}"
    rows = {
        "System": known["system"],
        "Accelerators": known.get("accelerator")
        and f"{known['accelerators'] or '?'} x {known['accelerator']}",
        "Server": ", ".join(f"{key} {value}" for key, value in view.startup.server.items()),
        "Software": known.get("software"),
        "Operating system": is_local and run.machine.os,
        "Engine": is_local and not run.links and f"{known['engine']}, {settings.device}, {shape}",
        "Settings": equipment.generation(settings, result),
        "Inputs": f"{run.inputs.name}, {run.inputs.size:,} samples",
        "Network passes": ", ".join(f"{name} {count}" for name, count in (result.work.passes or {}).items()),
        "Command": run.command,
    }
    yield Heading("Machine and settings")
    yield Facts([(label, value or "") for label, value in rows.items()])


def _setup(view: RunView) -> Iterator[Block]:
    setup = view.result.setup
    cold = "cold start at least" if setup.cold_start_is_lower_bound else "cold start"
    waits = {"load": setup.load_s, "warm-up": setup.warm_up_s, cold: setup.cold_start_s}
    peaks = {"host": setup.peak_host_bytes, "device": setup.peak_device_bytes}
    parts = [f"{name} {seconds(took)}" for name, took in waits.items() if took]
    parts += [f"peak {name} memory {size / 1e9:.1f} GB" for name, size in peaks.items() if size]
    if setup.accelerators_used is not None and setup.accelerators_present:
        parts.append(f"{setup.accelerators_used} of {setup.accelerators_present} accelerators")
    rows = {"Setup": parts, "Optimisations": setup.optimisations}
    yield Facts([*((label, ", ".join(texts)) for label, texts in rows.items()), ("Left out", setup.left_out)])


def _mlperf(view: RunView) -> Iterator[Block]:
    result = view.result
    audits = ("Audits", ", ".join(f"{test} {outcome}" for test, outcome in result.audits.items()))
    if not equipment.concerns_mlperf(view.run):
        yield Facts([audits])
        return
    standing = f"{'comparable' if result.mlperf_comparable else 'not comparable'} with published results"
    count = f"; deviations: {len(result.deviations)}" if result.deviations else ""
    yield on_page(Heading("Against MLPerf's definition"))
    yield Facts([audits, ("MLPerf", f"{standing}, in the {result.division} division{count}")])
    deviations = Items(result.deviations)
    yield deviations if view.run.traffic.rules == "mlperf" else on_page(deviations)


def _next_steps(view: RunView) -> Iterator[Block]:
    run, result, path = view.run, view.result, view.folder.path
    name = shlex.quote(str(path))
    engine = f" --engine {shlex.quote(run.settings.engine)}" if run.settings.user_engine else ""
    engine += " --workflow FILE" if run.settings.workflow_sha256 else ""
    engine += f" --pipeline {shlex.quote(str(run.pipeline))}" if run.needs_its_file else ""
    yield Command("Run folder", str(path))
    if result.baseline:
        yield Command("Side by side with the baseline", str(path / "report.html"))
    if view.stopped_early or result.verdict == "incomplete":
        yield Command(
            "To finish it anyway" if view.stopped_early else "To finish it", f"genbench resume {name}{engine}"
        )
    elif run.traffic.rules == "mlperf" and run.timed and result.verdict != "fail":
        yield Command("For a submission", f"genbench audit {name}{engine} && genbench export {name}")


EVERYWHERE: tuple[Form, ...] = ("terminal", "markdown", "page")
# In their order, each with the forms for which it is made.
SECTIONS: dict[Callable[[RunView], Iterable[Block]], tuple[Form, ...]] = {
    _title: ("page",),
    _verdict: EVERYWHERE,
    _warnings: EVERYWHERE,
    statistics.worst_pairs: ("page",),
    baseline.differences: EVERYWHERE,
    gallery.beside_the_baseline: ("page",),
    baseline.movement: ("page",),
    _figures: EVERYWHERE,
    pipeline.stages: EVERYWHERE,
    pipeline.timeline: ("page",),
    speed.time_line: ("page",),
    streams.turns: EVERYWHERE,
    speed.own_stages: EVERYWHERE,
    speed.gpus: ("terminal", "page"),
    _checks: ("markdown", "page"),
    _scores: EVERYWHERE,
    statistics.summary: EVERYWHERE,
    _faulty: ("page",),
    pipeline.followed: ("page",),
    gallery.worst_first: ("page",),
    _machine: ("page",),
    _setup: ("terminal", "page"),
    _mlperf: ("terminal", "page"),
    _next_steps: ("terminal",),
}
OF_THE_OUTPUTS = (
    *(statistics.worst_pairs, statistics.summary, baseline.movement),
    *(gallery.beside_the_baseline, gallery.worst_first),
)

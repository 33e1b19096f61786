"""The sections of a pipeline's report: its stages, a timeline, and one sample followed through them."""

from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import quote

from genbench import tasks
from genbench.core.errors import BrokenOutput
from genbench.core.history import Finished
from genbench.core.names import STAGES
from genbench.core.records import Stage
from genbench.core.result import PipelineResult, StageResult
from genbench.core.store import stage_outputs
from genbench.gate import derive
from genbench.report import equipment, gallery
from genbench.report.blocks import (
    Axis,
    Bar,
    Block,
    Cell,
    Chart,
    Column,
    Facts,
    Gallery,
    Heading,
    Line,
    Output,
    Row,
    Sentence,
    Span,
    Table,
    Text,
)
from genbench.report.explanation import RunView, badge, headline_scores
from genbench.report.numbers import count, figure, named_score, seconds
from genbench.report.pages import kind_of

TIMELINE_REQUESTS = 12
FED = {
    "recorded": "each stage was given the baseline's recorded outputs",
    "live": "each stage was given the outputs of this run's own stages",
    "both": "each stage was given the baseline's recorded outputs, for the samples that it has",
}


def stages(view: RunView) -> Iterator[Block]:
    if not (whole := view.result.pipeline):
        return
    yield Heading("Stages")
    columns = [
        Column("Stage", "name"),
        Column("Device", optional=True),
        *(Column(title, "number") for title in ("Time", "Against the\nbaseline", "Wait")),
        *(Column(title, "number", optional=True) for title in ("Swaps", "Memory", "Share of\nthe cost")),
        Column("Quality"),
        Column("", page_only=True),
    ]
    yield Table(columns, [_row(view, *pair) for pair in zip(view.run.links, view.result.stages, strict=True)])
    yield Facts(list(_findings(view, whole)))


def _row(view: RunView, stage: Stage, own: StageResult) -> Row:
    scored = bool(view.scores and stage.name in view.scores.stages)
    name = Span(own.name, style="bold", link=f"{STAGES}/{quote(own.name)}/report.html" if scored else "")
    status = next(
        (one.status for one in view.result.checks if (one.name, one.stage) == ("stage", own.name)), None
    )
    scores = own.scores or {}
    shown = [named_score(one, scores[one]) for one in headline_scores(tasks.find(own.task), scores)[:1]]
    verdict: Text = (
        "not checked" if status == "undecided" and not view.run.baseline else badge(status) if status else ""
    )
    slower = any(
        (one.name, one.stage, one.status) == ("speed", own.name, "missed") for one in view.result.checks
    )
    timed = own.latency_s.mean is not None
    return Row(
        [
            Cell(name, [equipment.stage_model(view.run.of_stage(stage))]),
            "a server" if stage.settings.endpoint else own.device,
            Cell(seconds(own.latency_s.mean), [f"p95 {figure(own.latency_s.p95)}"]) if timed else "",
            "" if own.slowdown is None else Span(f"{own.slowdown:+.1%}", "fail" if slower else ""),
            seconds(own.wait_s.mean and round(own.wait_s.mean, 4)) if timed else "",
            Cell(f"{own.swaps:,}", [f"{seconds(own.swap_s / own.swaps)} each"]) if own.swaps else "",
            f"{own.memory_bytes / 1e9:.2f} GB" if own.memory_bytes is not None else "",
            f"{own.cost_share:.0%}" if own.cost_share is not None else "",
            Cell(verdict, shown),
            Cell(bars=[Bar(own.latency_s.mean or 0)] * timed),
        ]
    )


def _findings(view: RunView, whole: PipelineResult) -> Iterator[tuple[str, str]]:
    if whole.bottleneck:
        gain = f"{whole.worker_gain or 0:.0%}"
        yield (
            "Bottleneck",
            (
                f"{whole.bottleneck}. Another worker there, on a device of its own, would add about {gain} to the "
                "throughput at full load."
            ),
        )
        yield "Remainder", f"{seconds(whole.remainder_s)} of each request was in no stage and no queue."
    for own in view.result.stages:
        if indexed := own.ingestion:
            documents = count(indexed.documents, "document")
            took = f"{seconds(indexed.duration_s)} ({figure(indexed.documents_per_s)} documents/s)"
            yield (
                "Ingestion",
                f"Before the timing, {own.name} indexed {documents} in {took}.",
            )
    turns = [one.name for one in view.run.links if one.link and one.link.turns_on]
    devices = [device for one in view.run.links if one.link for device in one.link.turns_on]
    if len(devices) > len(set(devices)):
        swaps = sum(one.swaps for one in view.result.stages)
        swapped = (
            f" Their models do not fit together, and the waits include {count(swaps, 'swap')}."
            if swaps
            else ""
        )
        yield "Turns", f"{', '.join(turns)} run one at a time where they share a device.{swapped}"
    if view.run.origin:
        fed = whole.timed_inputs or whole.stage_scores_inputs or "live"
        figures = " and ".join(
            ["times"] * bool(whole.timed_inputs) + ["stages' scores"] * bool(whole.stage_scores_inputs)
        )
        final = " The final output's scores are of a live pass." if whole.final_scores_inputs else ""
        yield "Equal work", f"For the {figures}, {FED[fed]}.{final}"


def timeline(view: RunView) -> Iterator[Block]:
    timed = [line for line in derive.timed_lines(view.folder, view.history) if line.stages]
    shown = sorted(timed, key=lambda line: (line.issued_s or 0, line.latency_s or 0))[:TIMELINE_REQUESTS]
    if not shown:
        return
    spans: dict[str, list[Line]] = {name: [] for name in (*shown[0].stages, "waiting", "swapping models")}
    for row, line in enumerate(shown, 1):
        for colour, (name, one) in enumerate(line.stages.items()):
            start = (line.issued_s or 0) + (one.issued_s or 0)
            spans[name].append(Line([(start, row), (start + (one.latency_s or 0), row)], "", colour, "bar"))
            for what, took, style in (
                ("waiting", one.wait_s, "solid"),
                ("swapping models", one.swap_s, "dashed"),
            ):
                if took > (line.latency_s or 0) / 200:
                    spans[what].append(Line([(start - took, row), (start, row)], "", -1, style))  # type: ignore[arg-type]
    lines = [
        replace(one, label="" if place else name)
        for name, own in spans.items()
        for place, one in enumerate(own)
    ]
    title = f"The first {count(len(shown), 'request')}, stage by stage"
    yield Chart(title, Axis("Seconds since the first request", "zero"), Axis("Request", "count"), lines=lines)


def followed(view: RunView) -> Iterator[Block]:
    """Yield one sample's input, and what each stage made of it in a live pass."""
    kept = [line for line in view.folder.kept().values() if line.stages]
    if not kept:
        return
    line = min(kept, key=lambda line: (not line.problem, line.index))
    first = view.run.links[0]
    label = tasks.create(first.settings).label(view.folder.samples[line.index])
    yield Heading("One sample through every stage")
    yield Sentence("Each stage's name leads to its own page, with all its scores and outputs.", "soft")
    outputs = [_output(view, stage, line) for stage in view.run.links]
    yield Gallery(outputs, Span(gallery.cut(label), style="bold"), gallery.recording(view, line.index))


def _output(view: RunView, stage: Stage, whole: Finished) -> Output:
    line, task = whole.stages[stage.name], tasks.create(stage.settings)
    page = f"{STAGES}/{quote(stage.name)}/report.html" if view.scores else ""
    prompt = line.sample.prompt if line.sample else ""
    output = Output(
        Span(stage.name, style="bold", link=page), details=[prompt and f"Prompt: {gallery.cut(prompt)}"]
    )
    if not line.file:
        return replace(output, text=Span(f"This output {line.problem}.", "fail"))
    file = stage_outputs(stage.name, whole.fed) / line.file
    if kind_of(line.file) in ("video", "image", "audio"):
        return replace(output, files=[file.as_posix()])
    try:
        return replace(output, text=gallery.cut(task.as_input(task.read(view.folder.path / file))))
    except (BrokenOutput, OSError):
        return replace(output, text=Span("This output is no longer there.", "fail"))

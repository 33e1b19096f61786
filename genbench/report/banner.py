"""What a run is about to do, said before it loads anything."""

import logging
from collections.abc import Iterator
from pathlib import Path

from genbench.core import limits
from genbench.core.records import Run
from genbench.gate import checks as gate
from genbench.gate import quality
from genbench.gate.replay import unlike
from genbench.report import equipment, numbers

log = logging.getLogger(__name__)

EARLY_STOPPING_SAMPLES = 64


def announce(run: Run, path: Path) -> None:
    for label, text in _lines(run, path):
        log.info("  %-8s %s", label, text)


def _lines(run: Run, path: Path) -> Iterator[tuple[str, object]]:
    traffic, timed, scored = run.traffic, run.timed, run.scored
    official = traffic.rules == "mlperf" and timed
    timing = f"{len(timed)} timed in {traffic.scenario}" if timed else "none timed"
    timing = f"600 s or more of {traffic.scenario}" if official else timing
    for part in run.parts if run.links else ():
        yield "Stage", f"{part.stages[0].name}: {equipment.stage_model(part)}, on {_system(part)}"
    if not run.links:
        yield "Model", equipment.model_name(run)
        yield "Profile", ": ".join(filter(None, [run.profile.name, equipment.generation(run.settings)]))
        yield "System", _system(run)
    yield "Samples", f"{timing}, {len(scored)} scored, from {run.inputs.name}"
    if traffic.limits:
        yield "Limits", limits.in_words(traffic.limits)
    if replay := traffic.replay:
        yield "Traffic", numbers.stretch(replay)
        yield from (("Note", text) for text in unlike(replay))
    elif traffic.concurrency:
        what = f"conversation{'s' * (traffic.concurrency > 1)} " if traffic.in_turns else ""
        at_once = run.settings.batch_size * run.settings.workers
        queued = f", of which the engine takes {at_once} at once (--batch-size, --workers)"
        yield "Traffic", f"{traffic.concurrency} {what}in flight{queued * (at_once < traffic.concurrency)}"
    yield "Folder", path
    if run.origin:
        yield "Baseline", run.origin.folder
    gap = run.baseline and gate.coverage_gap(scored, run.baseline.samples, quality.context(run, {}))
    if gap and scored:
        yield "Note", f"The baseline can fail this run, but not pass it. {gap}"
    too_few = traffic.scenario == "single-stream" and 0 < len(timed) < EARLY_STOPPING_SAMPLES
    if too_few and run.mlperf_model and not official:
        yield (
            "Note",
            f"MLPerf's figure, the early-stopping p90, needs {EARLY_STOPPING_SAMPLES} timed samples.",
        )


def _system(run: Run) -> str:
    settings, here = run.settings, run.machine
    if settings.endpoint:
        return f"the server at {settings.endpoint}, in the {settings.dialect} dialect"
    cards = {card.device: card.name for card in here.accelerators}
    used = settings.workers * settings.ranks if settings.device in cards else 0
    parts = [
        f"{cards.get(settings.device, here.cpu)} ({settings.device})",
        equipment.precision(settings, None),
    ]
    parts += [f"{equipment.engine_name(settings)} engine", f"batch {settings.batch_size}"]
    text = ", ".join(filter(None, parts))
    if cards:
        text += f"; {used} of {len(cards)} accelerators here"
    if settings.offload != "none":
        text += f"; {settings.offload} offload to host memory, which is slower"
    return text

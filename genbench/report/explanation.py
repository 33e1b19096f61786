"""A run's verdict in words, and the view of a run that each section of its report is made from."""

from collections.abc import Container
from functools import cached_property
from pathlib import Path

from genbench import metrics, tasks
from genbench.core import limits
from genbench.core.history import Finished, History, Startup
from genbench.core.records import Scores
from genbench.core.result import Check, Performance, Result
from genbench.core.store import RunFolder
from genbench.gate import checks as gate
from genbench.gate import derive
from genbench.report.blocks import Span, Tone, Verdict
from genbench.report.numbers import figure, named_score, score, seconds
from genbench.report.pages import kind_of
from genbench.tasks import TASKS
from genbench.tasks.base import Task

QUALITY_CHECKS = ("threshold", "baseline", "fidelity", "alignment", "stage")
TONES: dict[str, Tone] = {"met": "pass", "missed": "fail", "undecided": "ungated"}


class RunView:
    """A run and its result. Each record is read once, when a section first asks for it."""

    def __init__(self, folder: RunFolder, result: Result) -> None:
        self.folder, self.run, self.result = folder, folder.run, result
        self.task = tasks.create(folder.run.settings)
        first = None if self.task.suffix else next(iter(folder.kept().values()), None)  # a step's may be any
        self.suffix = Path(first.file).suffix if first and first.file else self.task.suffix
        self.kind = kind_of(f"output{self.suffix}")  # of its outputs, such as video or text
        self.attached: set[str] = set()  # the names of the files in report/ that the page shows

    @cached_property
    def final(self) -> "RunView":
        """The view of its outputs, which for a pipeline are its last stage's."""
        view = RunView(self.folder.final(), self.result) if self.run.links else self
        view.attached = self.attached
        return view

    @cached_property
    def history(self) -> History:
        return self.folder.history()

    @cached_property
    def scores(self) -> Scores | None:
        return self.folder.scores()

    @cached_property
    def lines(self) -> list[Finished]:
        return self.folder.lines()

    @property
    def startup(self) -> Startup:
        return derive.timed_startup(self.history)[0]

    @property
    def stopped_early(self) -> bool:
        """Whether it failed before it had made all its outputs, which `resume` would still make."""
        early = self.result.verdict == "fail" and bool(self.scores and self.scores.early)
        return early and not derive.is_decided(self.folder)

    def label(self, index: int) -> str:
        return self.task.label(self.folder.samples[index])


def headline_scores(task: Task | type[Task], scores: Container[str]) -> list[str]:
    """Return the main scores or their stand-ins, then those of other checkers. Their parts are left out."""
    covered = {metrics.find(name).module for name in task.main_scores}
    others = [name for name, metric in metrics.METRICS.items() if metric.module not in covered]
    stand_ins = [name for name, metric in metrics.METRICS.items() if metric.stands_in_for in task.main_scores]
    return [name for name in (*task.main_scores, *stand_ins, *others) if name in scores]


def quality_passed(result: Result) -> bool:
    in_doubt = any((check.name, check.status) == ("outputs", "undecided") for check in result.checks)
    return gate.quality_is_vouched_for(result.checks) and not in_doubt


def heading(result: Result) -> str:
    """Return the verdict in words. Those for `ungated` say whether the quality was checked, and how that ended."""
    if result.verdict != "ungated":
        return result.verdict
    if quality_passed(result):
        return "speed undecided"
    was_checked = any(
        check.name in ("threshold", "baseline")
        or (
            check.status == "undecided"
            and check.asked >= bool(check.stage)
            and check.name in (*QUALITY_CHECKS, "outputs")
        )
        for check in result.checks
    )
    return "undecided" if was_checked else "not checked"


def verdict(result: Result, *lines: str) -> Verdict:
    """Return the verdict and the one figure that matters, above these lines."""
    return Verdict(heading(result).upper(), result.verdict, headline(result), lines)


def headline(result: Result) -> str:
    """Return the one figure that matters: that of the check which kept the run from passing, else the scenario's."""
    task, figures, scores = TASKS[result.workload], result.performance, result.accuracy.scores or {}
    status = {"fail": "missed", "ungated": "undecided"}.get(result.verdict)
    for check in result.checks:
        if check.status == status and (own := _figure_of(check, result)):
            return own
    if figures.samples is None or result.verdict in ("fail", "incomplete"):
        names = [name for name in scores if name in metrics.METRICS and _is_main(name, task.main_scores)]
        return ", ".join(named_score(name, scores[name]) for name in names)
    if result.scenario in ("single-stream", "multi-stream"):
        each = task.unit if result.scenario == "single-stream" else "query"
        return f"{seconds(figures.latency_s.mean)} per {each}"
    if figures.replay:
        return f"p95 latency {seconds(figures.latency_s.p95)} over {figures.samples:,} requests"
    if figures.turns and figures.concurrency == 1:
        return f"{seconds(figures.latency_s.mean)} per turn"
    if figures.output_tokens:
        return f"{figure(figures.tokens_per_s, 4)} tokens per second"
    if figures.audio_s_per_s:
        return f"{figures.audio_s_per_s:,.1f} seconds of audio per second"
    return f"{figure(figures.samples_per_s, 4)} {task.unit}s per second"


def _is_main(name: str, main_scores: tuple[str, ...]) -> bool:
    return name in main_scores or metrics.find(name).stands_in_for in main_scores


def _figure_of(check: Check, result: Result) -> str | None:
    scores, baseline, setup = result.accuracy.scores or {}, result.baseline, result.setup
    if check.stage and (check.status == "missed" or check.asked):
        own = next(one for one in result.stages if one.name == check.stage)
        fault = f"takes {time_taken(own.slowdown or 0)}" if check.name == "speed" else "is undecided"
        return f"Stage {check.stage} {'fails its gate' if (check.name, check.status) == ('stage', 'missed') else fault}"
    if check.name == "speed" and baseline and baseline.slowdown is not None:
        return f"{time_taken(baseline.slowdown)} than the baseline"
    if check.score in scores and (check.status == "missed" or check.against == "named"):
        before = baseline.scores.get(check.score) if baseline and check.against != "shipped" else None
        was = "" if before is None else f", against the baseline's {score(check.score, before)}"
        return named_score(check.score, scores[check.score]) + was
    if check.status != "missed":
        return None
    if check.score and metrics.find(check.score).statistic:
        return f"{metrics.find(check.score).label} is not as in the baseline"
    if check.name == "latency":
        return limited(result.performance, check.limit or limits.SERVER_LIMIT)
    return {
        "outputs": "Broken or missing outputs",
        "fidelity": f"{result.accuracy.fidelity_db or 0:.1f} dB PSNR against the stock pipeline",
        "errors": "Too many requests failed",
        "memory": f"Peak memory {(setup.peak_device_bytes or setup.peak_host_bytes or 0) / 1e9:.3g} GB",
    }.get(check.name)


def limited(figures: Performance, name: str) -> str:
    """Return the figure that a limit is set on, after its name."""
    if name == limits.ERROR_RATE:
        return f"error rate {figures.error_rate or 0:.1%}"
    value = (figures.limited or {}).get(name)
    unknown = "falls on a failed request" if name in (figures.limited or ()) else "not measured"
    return f"{limits.subject(name)} {unknown if value is None else seconds(value)}"


def time_taken(slowdown: float) -> str:
    return f"{abs(slowdown):.1%} {'more' if slowdown > 0 else 'less'} time"


def badge(status: str) -> Span:
    return Span(status, TONES[status], "badge")


def check_name(check: Check) -> str:
    """Return a name that no other check of the run has."""
    if check.name == "latency" and check.limit not in (None, limits.SERVER_LIMIT):
        return f"Limit {check.limit}"
    kind = f"shipped {check.name}" if check.against == "shipped" else check.name
    if check.stage:
        return f"Stage {check.stage}: {'quality' if check.name == 'stage' else kind}"
    return f"{metrics.find(check.score).label}: {kind}" if check.score else kind.capitalize()

"""How a run differs from the baseline that it names, and which samples lost most."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from genbench import metrics
from genbench.core.records import SampleScores, Scores
from genbench.core.result import Baseline, Change, Check, Result
from genbench.gate import quality, statistics
from genbench.gate.scores import ScoreTable, worst
from genbench.metrics.similarity import IDENTICAL_DB
from genbench.report import charts, speed
from genbench.report.blocks import (
    Axis,
    Block,
    Cell,
    Chart,
    Column,
    Facts,
    Group,
    Heading,
    Row,
    Sentence,
    Table,
    on_page,
)
from genbench.report.explanation import RunView, time_taken
from genbench.report.numbers import named_score, score

MAX_CHANGES = 6
MAX_LOSSES = 3
MAX_NAME = 60  # characters
NEGLIGIBLE = 1e-9  # of a score: rounding


@dataclass(frozen=True)
class Losses:
    ours: Scores
    theirs: Scores
    score: str  # the one by which the samples are ordered
    indices: list[int]  # those that lost in it, worst first
    gained: int
    compared: int

    def change(self, index: int) -> str:
        """Say what a sample's own score was and is, naming the one that fell by the largest share."""
        falls = []
        for name, metric in metrics.METRICS.items():
            before, after = (
                own_score(one.per_sample.get(name, {}), index) for one in (self.theirs, self.ours)
            )
            related = metric.module and metric.module == metrics.find(self.score).module
            if related and metric.by_sample and before is not None and after is not None:
                fall = (before - after if metric.higher_is_better else after - before) / (abs(before) or 1)
                falls.append((fall, f"{named_score(name, after)}, was {score(name, before)}"))
        return max(falls)[1] if falls else ""


def missed_statistics(view: RunView) -> list[Check]:
    """Return the checks of picture statistics that are missed against the named baseline, the worst first."""
    missed = (check for check in view.result.checks if (check.status, check.against) == ("missed", "named"))
    return [check for check in missed if check.score and metrics.find(check.score).statistic]


def losses(view: RunView) -> Losses | None:
    """Order the samples by the score whose check was missed, or else by the task's main one.

    There is no order where only picture statistics were missed, as the scores did not see the fault.
    """
    if not (scores := view.scores) or not (theirs := quality.baselines(view.run, scores).get("named")):
        return None
    scores, theirs = metrics.paired(scores, theirs)
    shared = sorted(set(scores.samples) & set(theirs.samples))
    after, before = ScoreTable(scores.per_sample, shared), ScoreTable(theirs.per_sample, shared)
    missed = [check.score for check in view.result.checks if check.status == "missed" and check.score]
    if missed and len(missed) == len(missed_statistics(view)):
        return None
    for name in (*missed, *view.task.main_scores, *after.columns):
        metric = metrics.find(name)
        # A distance between whole sets does not say which sample is worse.
        if name in after.columns and name in before.columns and metric.module and not metric.needs_reference:
            change = after.shares(name) - before.shares(name)
            fell = change.sum() <= 0 if metric.two_sided else metric.higher_is_better
            loss = dict(zip(shared, -change if fell else change, strict=True))
            lost = sorted((index for index in shared if loss[index] > NEGLIGIBLE), key=lambda i: -loss[i])
            gained = sum(bool(one < -NEGLIGIBLE) for one in loss.values())
            return Losses(scores, theirs, name, lost, gained, len(shared))
    return None


def moved_most(scores: Scores) -> list[int]:
    """Return the samples whose pixels are not the baseline's, furthest first."""
    sample_scores = scores.per_sample.get("psnr", {})
    return [index for index in worst("psnr", sample_scores) if sample_scores[index][0] < IDENTICAL_DB]


def own_score(sample_scores: SampleScores, index: int) -> float | None:
    amount, weight = sample_scores.get(index, (0, 0))
    return amount / weight if weight else None


def differences(view: RunView) -> Iterator[Block]:
    if not (baseline := (result := view.result).baseline):
        return
    every = Table(
        [Column(""), Column("Baseline"), Column("This run")],
        [
            Row([Cell(one.name, [one.kind]), one.before or "none", one.after or "none"])
            for one in baseline.changes
        ],
        small=True,
    )
    folded = Group(
        [Sentence(baseline.folder, "soft"), every], "page", "The baseline's folder, and every difference"
    )
    is_a_reason = any(check.name == "speed" and check.detail in result.reasons for check in result.checks)
    facts = Facts([("What differs", changes(baseline)), ("Speed", "" if is_a_reason else _speed(result))])
    yield Group([on_page(Heading("Against the baseline")), facts, folded], half=True)
    yield from speed.stages(result, view.task.unit)
    lines = []
    if lost := losses(view):
        lines = [
            f"{shortened(view.label(index))}: {lost.change(index)}" for index in lost.indices[:MAX_LOSSES]
        ]
    elif (missed := missed_statistics(view)) and (scores := view.scores):
        plainest = statistics.worst(
            str(missed[0].score), scores, quality.baselines(view.run, scores)["named"]
        )
        lines = [shortened(view.label(index)) for index in plainest[:MAX_LOSSES]]
    # A page shows these samples themselves.
    yield Group([Facts([("Lost most", lines), ("Outputs moved", _moved(result))])], ("terminal", "markdown"))


def movement(view: RunView) -> Iterator[Block]:
    """Yield how far the pixels are from the baseline's."""
    if not (view.result.baseline and view.scores and view.kind in ("image", "video")):
        return
    yield Heading("How far the outputs moved")
    if not (text := _moved(view.result)):
        yield Sentence(
            "That was not measured: the baseline's outputs are of another size, or were gone.", "soft"
        )
        return
    yield Sentence(text)
    yield Sentence(
        "A higher PSNR or SSIM, or a lower LPIPS, is closer, and equal pixels count as 100 dB. "
        "An output can move far and be just as good.",
        "soft",
    )
    values = [view.scores.per_sample["psnr"][index][0] for index in moved_most(view.scores)]
    if len(values) >= charts.MIN_SAMPLES:
        title = f"The {len(values):,} outputs that moved"
        yield Chart(title, Axis("PSNR (dB)"), Axis("Outputs", "zero"), histogram=values)


def changes(baseline: Baseline) -> list[str]:
    """Return the main differences, other hardware first. Another model has other files as a matter of course."""
    renamed = any((one.kind, one.name) == ("model", "model") for one in baseline.changes)
    main = [one for one in baseline.changes if not (renamed and one.kind == "model" and _is_of_files(one))]
    # A new image of the system changes many libraries, which must not crowd out a changed setting.
    main.sort(key=lambda one: (one.kind != "hardware", one.kind in ("driver", "library")))
    lines = [_change(one) for one in main[:MAX_CHANGES]]
    lines += [f"and {len(main) - MAX_CHANGES} more"] if len(main) > MAX_CHANGES else []
    return lines or ["Nothing in the hardware, driver, libraries, model or settings."]


def _is_of_files(change: Change) -> bool:
    return change.name in ("revision", "architecture") or change.name.startswith("model ")


def _change(change: Change) -> str:
    before, after = change.before or "none", change.after or "none"
    name = change.name if change.kind == "library" else change.name.replace("_", " ")
    return f"{'Other hardware: ' if change.kind == 'hardware' else ''}{name} {after}, was {before}"


def _speed(result: Result) -> str:
    """Say how the speed changed, if the run was timed."""
    if not (baseline := result.baseline) or not result.performance.samples:
        return ""
    if baseline.slowdown is None:
        return "Not compared: that takes two complete timings, in the same scenario and under the same load."
    spread = ""
    if interval := baseline.slowdown_interval:
        noise = ", which may be noise" if interval[0] <= 0 <= interval[1] else ""
        spread = f" (95%: {interval[0]:+.1%} to {interval[1]:+.1%}){noise}"
    return f"The same work takes {time_taken(baseline.slowdown)}{spread}."


def _moved(result: Result) -> str:
    scores = result.accuracy.scores or {}
    names = [name for name, metric in metrics.METRICS.items() if name in scores and not metric.module]
    if scores.get("psnr") == IDENTICAL_DB:
        return "The pixels that were compared are the baseline's, bit for bit."
    means = ", ".join(named_score(name, scores[name]) for name in names)
    return means and f"{means} against the baseline's outputs, on average."


def shortened(text: str) -> str:
    first, *rest = textwrap.wrap(text, MAX_NAME) or [""]
    return f"{first} ..." if rest else first

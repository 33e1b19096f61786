"""What the runs of a comparison show about each other: which did the same work, and whose outputs are worse."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from genbench.core.records import Scores
from genbench.core.store import RunFolder
from genbench.gate import checks, quality
from genbench.metrics.statistics import STATISTICS
from genbench.run import gate_plan
from genbench.studies.comparison.rows import Row


def with_assumed_settings(rows: Sequence[Row]) -> list[Row]:
    """Give each unknown setting a value to be ranked by: that of the run's kin, or one that only they share."""

    def assumed(row: Row) -> Iterator[tuple[str, Any]]:
        kin = _kin(row, [one for one in rows if (one.workload, one.inputs) == (row.workload, row.inputs)])
        for name in row.raw.unknown_work:
            known = (one.generation.get(name) for one in kin if name not in one.raw.unknown_work)
            yield name, next(known, f"unknown for {min(one.name for one in kin)}")

    return [
        row.replace(raw=row.raw.replace(assumed=dict(assumed(row)))) if row.raw.unknown_work else row
        for row in rows
    ]


def _kin(row: Row, rows: Sequence[Row]) -> list[Row]:
    """Return the runs with this one's code, its outputs or its baseline, and so on. A baseline comes first."""

    def ties(one: Row) -> set[str | None]:
        outputs = one.raw.scores.outputs if one.raw.scores else None
        return {one.raw.code, outputs, _passed_against(one)} - {None}

    kin = {row.name: row}
    while shared := set().union(*(ties(one) for one in kin.values() if one.raw.unknown_work)):
        if not (more := {one.name: one for one in rows if one.name not in kin and ties(one) & shared}):
            break
        kin |= more
    return sorted(kin.values(), key=lambda one: (not _is_baseline(one, rows), one.name))


def _passed_against(row: Row) -> str | None:
    """Return the digest of the baseline's outputs, if the run met every check against them."""
    found = [check for check in row.raw.checks if check.name == "baseline"]
    baseline = row.raw.scores and row.raw.scores.baseline
    met = all(check.status == "met" for check in found) and checks.quality_is_vouched_for(found)
    return baseline.outputs if baseline and met else None


def _is_baseline(row: Row, rows: Sequence[Row]) -> bool:
    others = (one.raw.scores.baseline for one in rows if one is not row and one.raw.scores)
    return any(one and row.raw.scores and one.outputs == row.raw.scores.outputs for one in others)


def without_worse(rows: Sequence[Row], free: Sequence[str] = ()) -> list[Row]:
    """Bar each run that fails the gate against the yardstick of its kind. Runs of one kind may differ in `free`."""
    kinds: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        verdict = row.but_for_limits.verdict
        accepted = verdict == "pass" or (verdict == "ungated" and _is_baseline(row, rows))
        if accepted and not row.barred and row.raw.scores and row.raw.folder:
            work = sorted((name, value) for name, value in row.work.items() if name not in free)
            kinds[repr((row.workload, row.model, row.inputs, work))].append(row)
    reasons = {name: text for kind in kinds.values() if kind[1:] for name, text in _worse(kind)}
    return [
        row.replace(barred=reasons[row.name]) if row.raw.folder and row.name in reasons else row
        for row in rows
    ]


def _worse(rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """Yield the name of each run that is barred, and why."""
    folders = {row.name: RunFolder(row.raw.folder) for row in rows if row.raw.folder}
    if len({row.raw.scores and row.raw.scores.outputs for row in rows}) == 1:
        return
    scores = {name: one for name, folder in folders.items() if (one := gate_plan.with_statistics(folder))}
    if _share_a_baseline(rows, scores):
        return

    @cache
    def fault(name: str, yardstick: str) -> str | None:
        ours, theirs = scores[name], scores[yardstick]
        if ours.outputs == theirs.outputs:
            return None
        if quality.scoring_difference(theirs.judges, ours.judges):  # the statistics need no scoring model
            ours = ours.replace(
                per_sample={key: one for key, one in ours.per_sample.items() if key in STATISTICS}
            )
        found = checks.baseline(ours, theirs, quality.context(folders[name].run, ours.tolerances))
        return next((check.detail for check in found if check.status == "missed"), None)

    leaders, why = _yardsticks(rows, fault)
    is_split = any(fault(one, other) for one in leaders for other in leaders)
    for name in folders:
        against = next((one for one in (leaders if is_split else leaders[:1]) if fault(name, one)), None)
        if against and is_split:
            yield (
                name,
                f"its outputs are unlike those of {against}, and nothing shows which are right. With that run as the "
                f"baseline: {fault(name, against)} Gate one against the run that you trust, with --baseline",
            )
        elif against:
            yield (
                name,
                f"its outputs fail with {against} as the baseline, which {why}. {fault(name, against)}",
            )


def _share_a_baseline(rows: Sequence[Row], scores: dict[str, Scores]) -> bool:
    """Return whether all have passed against one baseline on every score, so that it is their yardstick already."""

    def vouched_by(row: Row) -> str | None:
        own = scores[row.name]
        whole = own.baseline and own.per_sample.keys() <= own.baseline.per_sample.keys()
        return (whole and _passed_against(row)) or own.outputs

    return len(set(map(vouched_by, rows))) == 1


def _yardsticks(rows: Sequence[Row], fault: Callable[[str, str], str | None]) -> tuple[list[str], str]:
    """Return the names of the runs with the best claim to be right, and the reason that set them apart.

    Many statistics are wrong on both sides, so a difference alone does not say which of two runs is at fault.
    """

    def pairs(row: Row) -> Iterator[tuple[str | None, str | None]]:
        return ((fault(row.name, other.name), fault(other.name, row.name)) for other in rows)

    claims: dict[str, Callable[[Row], float]] = {
        "you named as a baseline": lambda row: _is_baseline(row, rows),
        "took the most steps": lambda row: steps if isinstance(steps := row.work.get("steps"), int) else 0,
        "ran the reference engine": lambda row: row.engine == "reference" and 1 + (row.precision == "fp32"),
        "passed against a baseline": lambda row: bool(_passed_against(row)),
        "scores better": lambda row: not any(ours and not theirs for ours, theirs in pairs(row)),
        "most of the runs agree with": lambda row: sum(not any(both) for both in pairs(row)),
    }
    best, why = rows, ""
    for reason, claim in claims.items():
        if best[1:] and len(set(values := [claim(row) for row in best])) > 1:
            best, why = (
                [row for row, one in zip(best, values, strict=True) if one == max(values)],
                why or reason,
            )
    return sorted(row.name for row in best), why or "the others agree with"

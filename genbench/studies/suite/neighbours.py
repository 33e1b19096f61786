"""Times a suite's workloads at the same time on one machine, and says how much each slows the others."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import Field

from genbench.core import children, limits, progress, store
from genbench.core.errors import InputError
from genbench.core.records import Record
from genbench.core.result import Interval, Latency
from genbench.core.store import RunFolder
from genbench.gate import derive, speed
from genbench.report.blocks import Block, Column, Heading, Row, Sentence, Span, Table
from genbench.report.numbers import figure
from genbench.run import beside, parsing
from genbench.studies.series import Series
from genbench.studies.suite.plan import NEIGHBOURS, Entry

log = logging.getLogger(__name__)

MEETING = ".neighbours"
UNFINISHED = "The workloads have not all been timed together. The messages above say why."


class Round(Record):
    workloads: list[str]
    timed: dict[str, beside.Timed] = Field(default_factory=dict)  # empty until all of them have been


class Rounds(Record):
    """neighbours.json."""

    rounds: list[Round]


class Effect(Record):
    """What some neighbours did to one workload."""

    workload: str
    beside: list[str]
    slowdown: float  # 0.25: the same work takes 25% longer than alone
    slowdown_interval: Interval | None
    latency_s: Latency | None  # None in Offline
    latency_alone_s: Latency | None
    error_rate: float
    missed: list[str]  # the names of its limits that it did not hold

    @property
    def name(self) -> str:
        return f"{self.workload} beside {' and '.join(self.beside)}"


def groups(names: Sequence[str]) -> list[list[str]]:
    """Return all of them, and then each pair, which shows who slows whom."""
    return [list(names), *(map(list, combinations(names, 2)) if len(names) > 2 else ())]


def check(entries: Sequence[Entry]) -> None:
    if len(entries) < 2:
        raise InputError("--together needs two workloads or more. Add one to the plan.")
    for entry in entries:
        chosen = parsing.parse(entry.workload.options, entry.workload.task)
        if chosen.mode == "accuracy" or chosen.rules == "mlperf":
            with entry.blamed("mode" if chosen.mode == "accuracy" else "rules"):
                raise InputError(
                    "--together times the same samples again. Leave out mode = accuracy and rules = mlperf."
                )


def ask_for(root: Path, names: Sequence[str]) -> None:
    """Note that the suite is not finished until its workloads have been timed together."""
    if not _read(root):
        _save(root, [Round(workloads=group) for group in groups(names)])


def _read(root: Path) -> list[Round]:
    return store.read_record(root / NEIGHBOURS, Rounds).rounds if (root / NEIGHBOURS).exists() else []


def _save(root: Path, rounds: list[Round]) -> None:
    store.write_whole(
        root / NEIGHBOURS, lambda file: file.write_text(Rounds(rounds=rounds).model_dump_json(), "utf-8")
    )


def carry_out(series: Series) -> None:
    """Time each round that is lacking. One that was interrupted is repeated whole."""
    root, members = series.root, {one.name: one for one in series.members}
    rounds, meeting = _read(root), root / MEETING
    for number, due in enumerate(rounds):
        if due.timed:
            continue
        if unfit := [name for name in due.workloads if members[name].refusal or not _is_timed(root / name)]:
            log.warning(
                "%s",
                members[unfit[0]].refusal or f"{unfit[0]} has no sound timing of its own to compare with.",
            )
            continue
        log.info("\nTogether: %s", ", ".join(due.workloads))
        shutil.rmtree(meeting, ignore_errors=True)
        commands = []
        for name in due.workloads:
            (meeting / name).mkdir(parents=True)
            flags = parsing.as_flags(series.options_to_resume(members[name]) | {"quiet": True})
            commands.append([beside.COMMAND, *flags, "--", str(root / name), str(meeting / name)])
        try:
            with progress.task("Loading them, and timing them at once"):
                failed = children.launch_together(commands)
            if failed is not None:
                log.error(
                    "%s could not run beside the others. They may not fit in memory together.",
                    due.workloads[failed],
                )
                continue
            timed = {
                name: store.read_record(meeting / name / beside.TIMED, beside.Timed) for name in due.workloads
            }
            rounds[number] = due.replace(timed=timed)
            _save(root, rounds)
        finally:
            shutil.rmtree(meeting, ignore_errors=True)


def _is_timed(path: Path) -> bool:
    if not (path / "run.json").exists():
        return False
    return bool(derive.sample_times(folder := RunFolder(path))) and not derive.is_lost(folder)


class Findings:
    """What a suite's folder says of its neighbours. All of it is empty unless they were asked for."""

    def __init__(self, root: Path) -> None:
        rounds = _read(root)
        self.unfinished = not all(one.timed for one in rounds)
        found = [_effect(RunFolder(root / name), name, one) for one in rounds for name in one.timed]
        self.effects = sorted(found, key=lambda one: rounds[0].workloads.index(one.workload))

    @property
    def exit_code(self) -> int:
        return 3 if self.unfinished else int(any(one.missed for one in self.effects))

    def fields(self) -> list[dict[str, Any]]:
        return [one.model_dump(mode="json") for one in self.effects]

    def faults(self) -> dict[str, str]:
        """Return, for a summary, each thing that keeps the suite from passing."""
        missed = {one.name: f"It misses its limit on {_missed(one)}." for one in self.effects if one.missed}
        return missed | ({"neighbours": UNFINISHED} if self.unfinished else {})

    def report(self) -> Iterator[Block]:
        if self.effects:
            columns = [Column("Workload", "name"), Column("Beside"), Column("Time against\nalone", "number")]
            columns += [Column("95% interval", "number", optional=True)]
            columns += [Column(f"p95 latency\n{how} (s)", "number") for how in ("alone", "beside")]
            yield Heading("Neighbours")
            yield Table([*columns, Column("Limits missed")], list(map(_row, self.effects)))
        yield from [Sentence(UNFINISHED, "incomplete")] * self.unfinished


def _effect(folder: RunFolder, name: str, done: Round) -> Effect:
    timed, has_latency = done.timed[name], folder.run.traffic.scenario != "offline"
    slowdown, interval = speed.slowdown([timed.times], derive.all_sample_times(folder))
    return Effect(
        workload=name,
        beside=[other for other in done.workloads if other != name],
        slowdown=slowdown,
        slowdown_interval=interval,
        latency_s=timed.latency_s if has_latency else None,
        latency_alone_s=derive.performance(folder).latency_s if has_latency else None,
        error_rate=timed.error_rate,
        missed=timed.missed,
    )


def _missed(effect: Effect) -> str:
    return ", ".join(map(limits.subject, effect.missed))


def _row(effect: Effect) -> Row:
    return Row(
        [
            effect.workload,
            ", ".join(effect.beside),
            Span(f"{effect.slowdown:+.0%}", style="bold"),
            " to ".join(f"{end:+.0%}" for end in effect.slowdown_interval or ()),
            *(figure(one.p95) if one else "" for one in (effect.latency_alone_s, effect.latency_s)),
            Span(_missed(effect), "fail"),
        ]
    )

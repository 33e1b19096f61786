"""What a sweep and a suite share: runs that are made one after another, each in its own process and folder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genbench.core import children
from genbench.core.errors import InputError, Interrupted
from genbench.core.options import Options
from genbench.core.result import Result
from genbench.core.stopping import stoppable
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.report import summaries
from genbench.report.blocks import Block
from genbench.run import parsing
from genbench.run.execution import exit_code
from genbench.run.parsing import Given
from genbench.studies import relay

log = logging.getLogger(__name__)

OF_THE_PARENT = ("output", "sweep", "summary", "time_limit")  # options of a whole sweep or suite
PASSED_ON = ("quiet", "sample_timeout")  # options that every run gets from the series
REFUSED, NOT_BEGUN = "It was refused before it began. The messages above say why.", "It has not begun."


@dataclass(frozen=True)
class StudyResult:
    """What `genbench.benchmark` returns for a sweep or a suite."""

    folder: Path
    results: dict[str, Result | None]  # by the name of the point or workload; None if it did not begin
    fastest: str | None = None  # of a sweep: the name of the fastest point that passed, or highest load
    neighbours: Sequence[dict[str, Any]] = ()  # of a suite with `together`, as --json lists them


@dataclass(frozen=True)
class Ended:
    result: StudyResult
    exit_code: int
    json: dict[str, Any]
    report: list[Block]
    answer: list[Block]  # the part of the report that --quiet keeps


@dataclass(frozen=True)
class Member:
    """One run of a series."""

    name: str  # of its folder
    task: str
    given: Given
    refusal: str = ""  # why it may not be started or resumed now


class Series:
    """Does what the folders under `root` still lack, so that the same command goes on after a stop."""

    def __init__(self, root: Path, members: Sequence[Member], options: Options) -> None:
        self.root, self.members, self.options = root, members, options
        self.results: dict[str, Result | None] = {}
        self.exit_codes: dict[str, int] = {}  # of the members that had their turn
        self.stop_code = 0

    def run(
        self,
        noun: str,
        own_process: bool,
        baselines: Sequence[Member] = (),
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Finish the baselines, which must not fail, and each member, whose failure stops no other. Call `then`."""
        with stoppable(self.options.time_limit, own_process):
            try:
                for baseline in baselines:
                    log.info("\nFirst, a baseline on the engine %s", baseline.given["engine"])
                    if not (made := self._finish(baseline)[1]) or made.verdict in ("fail", "incomplete"):
                        raise InputError("The baseline did not finish. Mend that, and run the command again.")
                for number, member in enumerate(self.members, 1):
                    log.info("\n%s %d of %d: %s", noun, number, len(self.members), member.name)
                    self.exit_codes[member.name], self.results[member.name] = self._finish(member)
                then()
            except Interrupted as stop:
                log.warning("%s To go on, run the same command with --output %s", stop, self.root)
                self.stop_code = stop.exit_code
        for member in self.members[len(self.results) :]:
            self.results[member.name] = self._result(member)

    def _result(self, member: Member) -> Result | None:
        path = self.root / member.name
        return derive.result(RunFolder(path)) if (path / "run.json").exists() else None

    def _given(self, member: Member) -> Given:
        return member.given | {name: value for name in PASSED_ON if (value := getattr(self.options, name))}

    def options_to_resume(self, member: Member) -> Given:
        return {name: one for name, one in self._given(member).items() if name in parsing.accepted("resume")}

    def _finish(self, member: Member) -> tuple[int, Result | None]:
        """Start or resume a run unless it has ended, and return its exit code and its result."""
        path, result = self.root / member.name, self._result(member)
        given = self._given(member)
        if not result or result.verdict == "incomplete" or RunFolder(path).history().interim_sha256:
            if member.refusal:
                log.error("%s", member.refusal)
                return 2, result
            if result:
                again = self.options_to_resume(member)
                command = ["resume", *parsing.as_flags(again), "--json", "--", str(path)]
            else:
                command = [member.task, *parsing.as_flags(given | {"output": path}), "--json"]
            with relay.answering(len(self.members) - len(self.results) + (member not in self.members)):
                code = children.launch(command)
            if not (result := self._result(member)) or code:
                return code or 3, result
        return exit_code(result, self.options.require_pass or bool(given.get("require_pass"))), result

    def outcomes(self) -> summaries.Outcomes:
        """Return each member's result, or why it has none."""
        return {
            name: result or (REFUSED if name in self.exit_codes else NOT_BEGUN)
            for name, result in self.results.items()
        }

    def write_summaries(self, lead: str = "") -> None:
        summaries.write(self.options.summary, self.outcomes(), self.options.require_pass, lead)

    def rows(self, name_key: str) -> list[dict[str, Any]]:
        """Return the members as --json lists them."""
        return [
            {name_key: name, "folder": str(self.root / name), "result": one and one.model_dump(mode="json")}
            for name, one in self.results.items()
        ]


def without(given: Mapping[str, Any], *names: str) -> Given:
    return {name: value for name, value in given.items() if name not in names}

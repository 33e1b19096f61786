"""The commands that make a result stand up to others: audit, export and verify."""

import shlex
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Literal

from genbench.cli import console
from genbench.cli.arguments import Json, with_options
from genbench.report import terminal
from genbench.report.blocks import Block, Command, Facts, Span, Text
from genbench.run import parsing
from genbench.run.parsing import Given

PURPOSES = {
    "TEST01": "the timed outputs are the scored ones",
    "TEST04": "repeating a sample is no faster",
    "TEST06": "tokens are reported as they were made",
}


@with_options("audit")
def audit(
    run: Path,
    /,
    *,
    test: Literal["TEST01", "TEST04", "TEST06"] | None = None,
    given: Given,
    json: Json = False,
) -> int:
    """Run MLPerf's compliance tests with a finished run's own settings.

    Parameters
    ----------
    run
        Its folder.
    test
        Only this one. TEST01: the timed outputs are the scored ones. TEST04: repeating a sample is no faster.
        TEST06: tokens are reported as they were made. Default: TEST06 for text, else the other two.
    """
    from genbench.core.store import RunFolder
    from genbench.mlperf.audit import audit

    chosen = parsing.parse(given, command="audit")
    audits = audit(RunFolder(run), [test] if test else [], chosen)
    rows: list[tuple[Text, Text]] = []
    for one in audits:
        heading = _mark(f"{one.test} {'PASS' if one.passed else 'FAIL'}", one.passed)
        rows += [(heading, f"Checks that {PURPOSES[one.test]}.")]
        rows += [("  met" if each.met else _mark("  missed", False), each.detail) for each in one.findings]
    _show(Facts(rows), {one.test: {"passed": one.passed, **one.model_dump()} for one in audits}, json)
    return 0 if all(one.passed for one in audits) else 1


def export(
    *runs: Path,
    output: Path = Path("submission"),
    system: Path | None = None,
    division: Literal["closed", "open"] | None = None,
) -> int:
    """Write runs made with --rules mlperf as an MLPerf submission tree.

    Parameters
    ----------
    runs
        Their folders.
    output
        The tree's folder, which must be new or empty.
    system
        A TOML or JSON file of what only you know about the system. Without it, a blank one is written.
    division
        Default: closed for each run whose deviations allow it, else open.
    """
    from genbench.mlperf.submission import tree
    from genbench.mlperf.submission.entries import ROUND

    report: list[Block] = []
    for one in tree.export(runs, output, system, division):
        kind = f"{one.entry.division}{', dry run' if one.entry.dry_run else ''}"
        report.append(Command(f"{one.entry.folder.path} ({kind})", str(output / one.path)))
    check = f"python tools/submission/submission_checker/main.py --version {ROUND} --input"
    lead = "To check it, in a checkout of mlcommons/inference"
    terminal.show([*report, Command(lead, f"{check} {shlex.quote(str(output.resolve()))}")], console.output)
    return 0


def verify(run: Path, /, *, json: Json = False) -> int:
    """Recompute a run folder's hashes, figures and verdict, and name what does not match.

    Parameters
    ----------
    run
        Its folder, or a suite's. Nothing in it is changed or executed.
    """
    from genbench.studies.suite import running

    found = running.verify(run)
    mismatches = [(_mark("MISMATCH", False), text) for text in found.mismatches]
    verified = (_mark("VERIFIED", True), f"Everything matches. The verdict is {found.verdict}.")
    _show(
        Facts([*(mismatches or [verified]), ("In order", ", ".join(found.checked))]), found.model_dump(), json
    )
    return 1 if mismatches else 0


def _mark(word: str, good: bool) -> Span:
    return Span(word, "pass" if good else "fail", "bold")


def _show(report: Block, fields: object, json: bool) -> None:
    if json:
        print(dumps(fields, indent=2))
    terminal.show([report], console.errors if json else console.output)


COMMANDS: tuple[Callable[..., int], ...] = (audit, export, verify)

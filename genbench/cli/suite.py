"""The command that runs a suite, and what suites and sweeps print."""

import os
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from genbench.cli import console
from genbench.cli.arguments import Json, Yes, with_options
from genbench.core.options import Options
from genbench.report import terminal
from genbench.run import parsing
from genbench.run.parsing import Given

if TYPE_CHECKING:
    from genbench.studies.series import Ended


def suite(
    plan: Path | None = None,
    /,
    *,
    output: Path | None = None,
    time_limit: str | None = None,
    baseline: list[str] | None = None,
    together: bool = False,
    require_pass: bool = False,
    summary: list[str] | None = None,
    quiet: bool = False,
    json: Json = False,
    yes: Yes = False,
) -> int:
    """Run each workload of a plan on the whole machine. The same command goes on with a suite that was stopped.

    Parameters
    ----------
    plan
        A TOML file of [[workload]] tables; see docs/running.md. Default: video, image and speech.
    output
        The suite's folder, which gets a run folder for each workload. Default: a new one under results/.
    time_limit
        A budget for the whole suite, such as 4h. The counts of samples are chosen to fit it.
    baseline
        An earlier suite's folder. Each workload is gated against its namesake there. May be repeated.
    together
        Then time the workloads at the same time, and report how much each slows the others.
    require_pass
        Exit 4, and not 0, if a workload neither passes nor fails.
    summary
        Also write the results here: as JUnit if the name ends in .xml, else as Markdown. May be repeated.
    quiet
        Show only warnings, errors and the verdicts.
    """
    from genbench.studies.suite import running

    given: Given = {"output": output, "time_limit": time_limit, "baseline": baseline, "together": together}
    given |= {"require_pass": require_pass, "summary": summary, "quiet": quiet}
    return _show(running.run(plan, given, console.command), json)


def resume(root: Path, chosen: Options, json: bool) -> int:
    from genbench.studies.suite import running

    return _show(running.resume(root, chosen), json)


@with_options("resume")
def time_beside(run: Path, place: Path, /, *, given: Given) -> int:
    """Time a workload beside the others. A suite starts this command itself, for --together."""
    from genbench.core.store import RunFolder
    from genbench.run import execution

    execution.time_beside(RunFolder(run), parsing.parse(given, command="resume"), place)
    # An untimed request is still inside a kernel, where Python's own shutdown would hang or crash.
    os._exit(0)


def sweep(task: str, given: Given, json: bool) -> int:
    from genbench.studies.sweep import run

    return _show(run(task, given), json)


def _show(ended: "Ended", json: bool) -> int:
    if json:
        print(dumps(ended.json, indent=2))
    report = ended.answer if console.is_quiet() else ended.report
    terminal.show(report, console.errors if json else console.output)
    return ended.exit_code

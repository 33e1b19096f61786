"""The commands that write a run folder, and the summary that each ends with."""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from genbench.cli import console, suite
from genbench.cli.arguments import Json, Yes, with_options
from genbench.core.errors import InputError
from genbench.core.names import PIPELINE
from genbench.run import parsing
from genbench.run.parsing import Given
from genbench.tasks import TASKS, alone

if TYPE_CHECKING:
    from genbench.run.execution import Ended

log = logging.getLogger(__name__)


def task_command(task: str) -> Callable[..., int]:
    def command(*, given: Given, json: Json = False, yes: Yes = False) -> int:
        return _benchmark(task, given, json)

    def pipeline(file: str | None = None, /, *, given: Given, json: Json = False, yes: Yes = False) -> int:
        return _benchmark(task, given | ({PIPELINE: file} if file else {}), json)

    chosen: Callable[..., int] = pipeline if task == PIPELINE else command
    chosen.__name__, chosen.__doc__ = task, TASKS[task].summary
    return with_options("run", task)(chosen)


@with_options("resume")
def resume(run: Path, /, *, given: Given, json: Json = False, yes: Yes = False) -> int:
    """Finish an interrupted run or suite. Give your own --engine, or a --workflow, again.

    Parameters
    ----------
    run
        Its folder.
    """
    from genbench.core.store import RunFolder
    from genbench.run import execution
    from genbench.studies.suite import plan as suites

    if suites.is_suite(run):
        return suite.resume(run, parsing.parse(given, command="resume"), json)
    with summary_expected(given):
        return show(lambda: execution.resume(RunFolder(run), parsing.parse(given, command="resume")), json)


@with_options("again")
def time_again(run: Path, /, *, given: Given) -> int:
    """Time a run once more. A run starts this command itself, to check its speed in a fresh process."""
    from genbench.core.store import RunFolder
    from genbench.run import execution

    execution.time_again(RunFolder(run), parsing.parse(given, command="again"))
    return 0


@with_options("score")
def score(what: str, path: Path | None = None, /, *, given: Given, json: Json = False) -> int:
    """Score a run's saved outputs, or those of any other tool.

    For another tool's outputs the default profile is reference, and the options describe how they were made.

    Parameters
    ----------
    what
        A run folder; or video, image or speech, followed by the folder of another tool's outputs.
    path
        The other tool's outputs.
    """
    from genbench.core.store import RunFolder
    from genbench.run import execution

    def work() -> execution.Ended:
        if path is None and (what not in TASKS or Path(what, "run.json").exists()):
            return execution.rescore(RunFolder(Path(what)), given)
        if path is None or what not in alone():
            raise InputError(f"Write `genbench score RUN`, or `genbench score {'|'.join(alone())} FOLDER`.")
        return execution.score_outputs(what, path, parsing.parse(given, what, "score"), console.command)

    with summary_expected(given):
        return show(work, json)


def _benchmark(task: str, given: Given, json: bool) -> int:
    from genbench.run import execution

    with summary_expected(given):
        if (chosen := parsing.parse(given := parsing.spelled_out(given), task)).sweep:
            return suite.sweep(task, given, json)
        return show(lambda: execution.run(task, chosen, console.command), json)


def summary_expected(given: Given) -> AbstractContextManager[None]:
    """Take the options as they were typed, since checking them may be what refuses the run."""
    from genbench.report import summaries

    return summaries.expected([*map(Path, given.get("summary") or ())], given.get("output"))


def show(work: "Callable[[], Ended]", json: bool) -> int:
    """Do the work, print its summary and return its exit code."""
    from genbench.report import explanation, run_page, terminal

    with redirect_stdout(sys.stderr):  # a user's engine may print
        ended = work()
    if json:
        print(ended.result.model_dump_json(indent=2))
    view = explanation.RunView(ended.folder, ended.result)
    if not console.is_quiet():
        terminal.show(run_page.report(view, "terminal"), console.errors if json else console.output)
        return ended.exit_code
    stopped = ended.result.reasons if ended.result.verdict == "incomplete" else []
    for warning in (*ended.result.warnings, *stopped):
        if warning not in (*view.run.warnings, *view.startup.warnings):  # which were said as they arose
            log.warning("%s", warning)
    if not json:
        console.output.print(terminal.verdict_line(explanation.verdict(ended.result)), soft_wrap=True)
    return ended.exit_code

"""Carries out a run from its options to its report. The command line and the Python API both come through here."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from genbench.core import cold_start
from genbench.core.names import PIPELINE
from genbench.core.options import Options
from genbench.core.result import Result
from genbench.core.stopping import stoppable
from genbench.core.store import RunFolder, check_unused, content_sha256
from genbench.gate import derive
from genbench.report import summaries
from genbench.run import parsing, resolve
from genbench.run.pipeline import file as pipeline_file

if TYPE_CHECKING:
    from genbench.models.base import Family
    from genbench.models.user import UserCode

log = logging.getLogger(__name__)

EXIT_CODES = {"pass": 0, "ungated": 0, "fail": 1, "incomplete": 3}


@dataclass(frozen=True)
class Ended:
    folder: RunFolder
    result: Result
    exit_code: int


def run(
    task: str, options: Options, command: str, code: "UserCode | None" = None, own_process: bool = True
) -> Ended:
    """Plan a new run and carry it out."""
    with summaries.expected(options.summary, options.output):
        # Before torch is imported, so that a mistake is reported at once.
        resolve.check_options(task, options)
        if task == PIPELINE:
            pipeline_file.read(options.pipeline)
        if options.output:
            check_unused(options.output)
        with stoppable(options.time_limit, own_process) as shield:
            with cold_start.counting_imports():
                from genbench.run import attempts, plan

                made = plan.make(task, options, command, code)
            folder = RunFolder(made.path, made.run)
            with folder.writing():
                folder.begin()
                # Another process could import a function of the same name, but not with this one's state.
                work = partial(_execute, folder, made.family, options, portable=code is None)
                return conclude(folder, attempts.noting_use(folder, made.family)(work), shield, options)


def resume(folder: RunFolder, options: Options) -> Ended:
    """Do what a run's folder still lacks."""
    with stoppable(options.time_limit) as shield, folder.writing():
        with cold_start.counting_imports():
            from genbench.run import attempts, model_choice, resume

            family = resume.prepare(
                folder, model_choice.user_code(options), workflow=options.workflow, source=options.pipeline
            )
        work = partial(_execute, folder, family, options)
        return conclude(folder, attempts.noting_use(folder, family)(work), shield, options)


def _execute(folder: RunFolder, family: "Family", options: Options, portable: bool = True) -> None:
    from genbench.run import phases, retiming

    phases.execute(folder, family, options.sample_timeout, options.fail_fast)
    if (
        retiming.carry_out(folder, family, options.sample_timeout, portable, options.pipeline)
        and options.fail_fast
    ):
        phases.execute(folder, family, options.sample_timeout, True)  # it may have stopped for its speed


def time_again(folder: RunFolder, options: Options) -> None:
    """Time a run once more, for the process that holds its lock."""
    with stoppable():
        from genbench.run import model_choice, resume, retiming

        family = resume.prepare(folder, model_choice.user_code(options), "time", source=options.pipeline)
        retiming.time_here(folder, family, options.sample_timeout)


def time_beside(folder: RunFolder, options: Options, place: Path) -> None:
    """Time a finished run once more, beside its suite's other workloads. Its own folder is left as it is."""
    with stoppable():
        from genbench.run import beside, model_choice, resume

        family = resume.prepare(
            folder, model_choice.user_code(options), "time", options.workflow, options.pipeline
        )
        beside.carry_out(folder, family, options.sample_timeout, place)


def rescore(folder: RunFolder, given: parsing.Given) -> Ended:
    """Score a run's saved outputs again. Only the options in `given` replace the run's own."""
    options = parsing.parse(given, folder.run.settings.workload, "rescore")
    with stoppable() as shield, folder.writing():
        from genbench.run import resume

        return conclude(folder, resume.prepare_rescore(folder, options, given), shield, options)


def score_outputs(task: str, source: Path, options: Options, command: str) -> Ended:
    """Copy another tool's outputs into a new run folder, and score them."""
    with stoppable() as shield:
        from genbench.run import imports, phases

        made, files = imports.prepare(task, source, options, command)
        folder = RunFolder(made.path, made.run)

        def work() -> None:
            imports.copy_in(folder, made.family.task, files)
            phases.execute(folder, made.family, None)

        with folder.writing():
            folder.begin()
            return conclude(folder, work, shield, options)


def conclude(
    folder: RunFolder, work: Callable[[], None], shield: Callable[[], None], options: Options
) -> Ended:
    """Do the work on a locked folder, then write its result however the work ended."""
    from genbench.report import run_page
    from genbench.run import attempts

    stop_code = attempts.attempt(folder, work, shield)
    result = derive.result(folder)
    try:
        # Noted first, and the interim one forgotten last, so that a kill leaves no file that is not vouched for.
        folder.amend_history(result_sha256=content_sha256(result.model_dump_json()))
        folder.save("result.json", result)
        folder.amend_history(interim_sha256=[])
        run_page.write(folder, result)
    except OSError as error:
        log.warning("Cannot write the result: %s. Free some space, then run `genbench resume`.", error)
        stop_code = stop_code or 3
    try:
        summaries.write(
            options.summary, {f"{result.workload} {result.profile}": result}, options.require_pass
        )
    except OSError as error:
        log.warning("Cannot write the summary: %s. Mend that, then run `genbench resume --summary`.", error)
        stop_code = stop_code or 3
    return Ended(folder, result, stop_code or exit_code(result, options.require_pass))


def exit_code(result: Result, require_pass: bool) -> int:
    in_doubt = result.undecided or (require_pass and result.verdict == "ungated")
    return EXIT_CODES[result.verdict] or (4 if in_doubt else 0)

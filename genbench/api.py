"""The public functions. docs/models.md describes them."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, overload

from genbench.core.errors import InputError
from genbench.core.plugin import EngineSettings
from genbench.core.result import Result
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.hardware import machine
from genbench.models import user
from genbench.run import execution
from genbench.run.parsing import Given, as_command, as_flags, parse, spelled_out
from genbench.studies import series, sweep
from genbench.studies.series import StudyResult
from genbench.studies.suite import running as suites

Engine = str | Callable[[EngineSettings], Any]


@overload
def benchmark(task: Literal["suite"], **options: Any) -> StudyResult: ...
@overload
def benchmark(task: str, *, sweep: str, engine: Engine = ..., **options: Any) -> StudyResult: ...
@overload
def benchmark(task: str, *, engine: Engine = ..., **options: Any) -> Result: ...
def benchmark(task: str, **options: Any) -> Result | StudyResult:
    """Run `genbench TASK`, and return its result, whatever the verdict.

    The keywords are the command's options, with `_` for `-`. `engine` may also be your `load` function itself.
    A single run is made in this process. A sweep, and the task "suite" with its `plan`, start a process for each
    run and return a StudyResult. Raises InputError where the command would exit 2 with no result.
    """
    code = user.from_function(options["engine"]) if callable(options.get("engine")) else None
    given = spelled_out(options | ({"engine": code.name} if code else {}))
    threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
    try:
        if task != "suite" and not (chosen := parse(given, task)).sweep:
            command = as_command([task, *as_flags(given)])
            return execution.run(task, chosen, command, code, own_process=False).result
        if code and not code.importable:
            raise InputError(
                f"Each run has a process of its own, which cannot import {code.name}. Define it at the top level "
                "of a module."
            )
        ended = _study(task, {"quiet": True} | given)
    finally:
        machine.use_threads(threads)
    if ended.exit_code == 2 and not any(ended.result.results.values()):
        raise InputError("Every run was refused before it began. The messages above say why.")
    return ended.result


def _study(task: str, given: Given) -> series.Ended:
    if task != "suite":
        return sweep.run(task, given, own_process=False)
    plan = given.pop("plan", None)
    flags = as_flags({name: given[name] for name in suites.OPTIONS if name in given})
    command = as_command(
        [task, *([str(plan)] if plan else []), *flags, *["--together"] * bool(given.get("together"))]
    )
    return suites.run(plan and Path(plan), given, command, own_process=False)


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Return the result of a run folder, computed from its records. No code that the folder names is run."""
    return derive.result(RunFolder(Path(folder)))

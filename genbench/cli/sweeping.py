"""Runs a grid of settings against one baseline, and names the fastest point that passes.

Each point is an ordinary run in a process of its own, so that none inherits another's memory or compiled code.
"""

import json as json_format
import logging
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from genbench import derive, machine, options
from genbench.cli import comparison_table, console
from genbench.cli.arguments import Given
from genbench.errors import InputError, Interrupted
from genbench.names import BUILT_IN_ENGINES, TaskName
from genbench.options import Options
from genbench.records import Profile
from genbench.report import compare_page, comparison, pages, sources
from genbench.result import Result
from genbench.run import fit, grid, resolve
from genbench.stopping import stoppable
from genbench.store import RunFolder, new_path

log = logging.getLogger(__name__)

PROGRAM = [sys.executable, "-m", "genbench"]
STOP_WAIT_S = 30


def sweep(task: TaskName, given: Given, json: bool) -> int:
    chosen = options.parse(given, task)
    if chosen.mode != "both" or chosen.random_weights or chosen.score_later:
        raise InputError("A sweep times and gates each point. Leave out --mode, --weights and --score-later.")
    here = machine.describe()
    profile = fit.choose_profile(task, chosen.profile, here, machine.choose_device(chosen.device, here))
    given = grid.without(given, "time_limit") | (
        {"profile": profile.name} if chosen.profile == "auto" else {}
    )
    points = grid.points(task, given)
    parsed = [options.parse(point, task) for _, point in points.values()]
    for point in parsed:
        resolve.check_options(task, point)
    root = chosen.output or new_path(f"{task}-{profile.name}-sweep")
    if (root / "run.json").exists():
        raise InputError(f"{root} holds a run. Name a new folder with --output.")
    outcomes: dict[str, Result | None] = {}
    code = 0
    with stoppable(chosen.time_limit):
        try:
            baseline = chosen.baseline
            if not baseline and not all(_gated_already(point, profile) for point in parsed):
                baseline = _make_baseline(task, given, parsed[0].engine, root / "baseline")
            for number, (label, (_, typed)) in enumerate(points.items(), 1):
                log.info("\nPoint %d of %d: %s", number, len(points), label)
                outcomes[label] = _run(task, typed | {"baseline": baseline}, root / label)
        except Interrupted as stop:
            log.warning("%s To go on, run the same command with --output %s", stop, root)
            code = stop.exit_code
    _report(root, outcomes, {label: own for label, (own, _) in points.items()}, json)
    verdicts = {result.verdict for result in outcomes.values() if result}
    return code or (3 if "incomplete" in verdicts else 0 if "pass" in verdicts else 1 if verdicts else 2)


def _gated_already(point: Options, profile: Profile) -> bool:
    """A profile's threshold and shipped baseline hold only for its own model, inputs and scoring models."""
    own = not (point.model or point.prompts or point.dataset or point.pack or point.language)
    shipped = profile.baseline and (profile.model or point.engine in BUILT_IN_ENGINES)
    return bool(profile.target or shipped) and own and point.variant == "reference"


def _make_baseline(task: TaskName, given: Given, first_engine: str, path: Path) -> Path:
    engine = "reference" if first_engine in BUILT_IN_ENGINES else first_engine
    log.info("\nBaseline: the engine %s, with the profile's own dtype and steps", engine)
    plain = grid.without(given, "sweep", "dtype", "steps", *grid.FAST_ONLY)
    made = _run(task, plain | {"mode": "accuracy", "engine": engine}, path)
    if made is None or made.verdict in ("fail", "incomplete"):
        raise InputError("The sweep's baseline did not finish. Mend that, and run the sweep again.")
    return path


def _run(task: TaskName, given: Given, path: Path) -> Result | None:
    """None if the point was refused. A point that an earlier sweep began is taken up, not repeated."""
    command = [task, *options.as_flags(given | {"output": path})]
    if (path / "run.json").exists():
        folder = RunFolder(path)
        if _settings(folder.run.command) != _settings(options.as_command(command)):
            raise InputError(f"{path} was made by another sweep. Name a new folder with --output.")
        if (result := derive.result(folder)).verdict != "incomplete":
            return result
        again = {name: given[name] for name in options.accepted("resume") if name in given}
        command = ["resume", str(path), *options.as_flags(again)]
    _launch([*command, "--json"])
    return derive.result(RunFolder(path)) if (path / "run.json").exists() else None


def _launch(command: list[str]) -> None:
    with subprocess.Popen([*PROGRAM, *command], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                time.sleep(0.1)
        except BaseException:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(STOP_WAIT_S)
            finally:
                process.kill()
            raise


def _settings(command: str) -> set[str]:
    return {word for word in shlex.split(command) if not word.startswith(("--json", "--sample-timeout"))}


def _report(root: Path, outcomes: dict[str, Result | None], values: dict[str, Given], json: bool) -> None:
    screen = console.errors if json else console.output
    fastest = None
    if folders := [root / label for label, result in outcomes.items() if result]:
        made = comparison.build(sources.read(folders), is_sweep=True)
        # A table lists what passed first, the fastest at the top.
        fastest = next((entry.row.name for entry in made.entries if entry.row.verdict == "pass"), None)
        pages.save(root / "sweep.html", compare_page.render(made))
        comparison_table.show(made, screen)
    screen.print()
    if refused := [label for label, result in outcomes.items() if not result]:
        screen.print(console.plain(f"Refused, for the reasons above: {', '.join(refused)}", "yellow"))
    flags = shlex.join(
        word for name, value in values.get(fastest or "", {}).items() for word in (options.flag(name), value)
    )
    screen.print(console.plain(f"Use: {flags}" if fastest else "No point passed.", "bold"))
    if folders:
        screen.print(console.plain(f"Speed against quality: {root / 'sweep.html'}"), soft_wrap=True)
    if json:
        points = [
            {"point": label, "folder": str(root / label), "result": result and result.model_dump()}
            for label, result in outcomes.items()
        ]
        print(json_format.dumps({"fastest": fastest, "points": points}, indent=2))

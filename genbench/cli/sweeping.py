"""Runs a grid of settings against one baseline, and names the fastest point that passes.

Each point is an ordinary run in a process of its own, so that none inherits another's memory or compiled code.
"""

import json as json_format
import logging
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from genbench import derive, machine
from genbench.cli import comparison_table, console
from genbench.cli.stopping import stoppable
from genbench.errors import InputError, Interrupted
from genbench.names import WorkloadName
from genbench.options import Limits, Options
from genbench.report import compare_page, comparison, pages, sources
from genbench.result import Result
from genbench.run import fit, grid, resolve
from genbench.store import RunFolder, new_path

log = logging.getLogger(__name__)

PROGRAM = [sys.executable, "-m", "genbench"]
STOP_WAIT_S = 30


def sweep(name: WorkloadName, options: Options, limits: Limits | None, json: bool) -> int:
    if options.mode != "both" or options.weights == "seeded" or options.score_later:
        raise InputError("A sweep times and gates each point. Leave out --mode, --weights and --score-later.")
    here = machine.describe()
    profile = fit.choose_profile(name, options.profile, here, machine.choose_device(options.device, here))
    options = replace(options, profile=profile.name if options.profile == "auto" else options.profile)
    points = grid.points(options)
    for point in points.values():
        resolve.check_options(name, point)
    limits = limits or Limits()
    time_limit_s = resolve.duration_s(limits.time_limit, "--time-limit")
    root = options.output or new_path(f"{name}-{profile.name}-sweep")
    if (root / "run.json").exists():
        raise InputError(f"{root} holds a run. Name a new folder with --output.")
    outcomes: dict[str, Result | None] = {}
    code = 0
    with stoppable(time_limit_s):
        try:
            baseline = options.baseline
            if not baseline and not _gated_already(options, bool(profile.target or profile.baseline)):
                log.info("\nBaseline: the reference engine, with the profile's own dtype and steps")
                plain = grid.without(options, "sweep", "dtype", "steps", "optimise", "step_cache")
                first = replace(plain, mode="accuracy", engine="reference")
                made = _run(name, first, limits, baseline := root / "baseline")
                if made is None or made.verdict in ("fail", "incomplete"):
                    raise InputError(
                        "The sweep's baseline did not finish. Mend that, and run the sweep again."
                    )
            for number, (label, point) in enumerate(points.items(), 1):
                log.info("\nPoint %d of %d: %s", number, len(points), label)
                outcomes[label] = _run(name, replace(point, baseline=baseline), limits, root / label)
        except Interrupted as stop:
            log.warning("%s To go on, run the same command with --output %s", stop, root)
            code = stop.exit_code
    _report(root, outcomes, json)
    verdicts = {result.verdict for result in outcomes.values() if result}
    return code or (3 if "incomplete" in verdicts else 0 if "pass" in verdicts else 1 if verdicts else 2)


def _gated_already(options: Options, has_bar: bool) -> bool:
    """A profile's threshold and shipped baseline hold only for its own model, inputs and judges."""
    given = vars(options)
    own = not any(given.get(key) for key in ("model", "prompts", "dataset", "pack", "language"))
    return has_bar and own and given.get("variant", "reference") == "reference"


def _flags(options: Options | Limits) -> list[str]:
    defaults = vars(type(options)())
    changed = {key.replace("_", "-"): value for key, value in vars(options).items() if value != defaults[key]}
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in changed.items()]


def _run(name: WorkloadName, options: Options, limits: Limits, path: Path) -> Result | None:
    """None if the point was refused. A point that an earlier sweep began is taken up, not repeated."""
    command = [name, *_flags(replace(options, output=path))]
    if (path / "run.json").exists():
        folder = RunFolder(path)
        if _settings(folder.run.command) != _settings(console.typed([*command, "--json"])):
            raise InputError(f"{path} was made by another sweep. Name a new folder with --output.")
        if (result := derive.result(folder)).verdict != "incomplete":
            return result
        command = ["resume", str(path)]
    _launch([*command, "--json", *_flags(replace(limits, time_limit=None))])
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


def _settings(command: str) -> str:
    return command.partition(" --json")[0]


def _report(root: Path, outcomes: dict[str, Result | None], json: bool) -> None:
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
    screen.print(console.plain(f"Use: {grid.flags(fastest)}" if fastest else "No point passed.", "bold"))
    if folders:
        screen.print(console.plain(f"Speed against quality: {root / 'sweep.html'}"), soft_wrap=True)
    if json:
        points = [
            {"point": label, "folder": str(root / label), "result": result and result.model_dump()}
            for label, result in outcomes.items()
        ]
        print(json_format.dumps({"fastest": fastest, "points": points}, indent=2))

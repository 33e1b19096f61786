"""Scores a run folder again, perhaps on another machine or with another scorer or baseline."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from genbench import derive, machine
from genbench.errors import InputError
from genbench.run import phases, plan, resume, scoring, selection
from genbench.store import RunFolder


def prepare(
    folder: RunFolder,
    baseline: Path | None = None,
    device: str | None = None,
    scorer: str | None = None,
    variant: str | None = None,
) -> Callable[[], None]:
    """Check all that the scoring needs, and return it."""
    run = folder.run
    resume.check_unedited(folder)
    if run.seeded:
        raise InputError(f"{folder.path} was made with seeded weights, so there is no quality to score.")
    if not derive.outputs_are_made(folder, folder.history()) and not derive.problems(folder):
        raise InputError(f"{folder.path} has not made all its outputs. Run `genbench resume {folder.path}`.")
    if not folder.kept():
        raise InputError(f"{folder.path} kept no outputs. Make a run with --mode accuracy, and score that.")
    asked = {name: value for name, value in (("scorer", scorer), ("variant", variant)) if value}
    judging = run.judging.model_copy(update=asked)
    workload = plan.create_workload(run.settings, run.profile)
    checkers = workload.checkers(judging)
    if baseline and baseline.resolve() == folder.path.resolve():
        raise InputError("A run cannot be its own baseline. Name another with --baseline.")
    against = selection.baseline(baseline, None, run.inputs, checkers)
    if against is None:
        earlier = folder.scores()
        against = (earlier.baseline if earlier else None) or run.baseline
        if against and (reason := selection.difference(against, run.inputs, selection.identity(checkers))):
            raise InputError(f"This run's baseline {reason}. Score the baseline likewise, and name it.")
    devices = phases.scoring_devices(machine.choose_device(device, machine.describe()))
    for checker in checkers:
        checker.prepare([folder.samples[index] for index in run.scored or run.timed])
    return partial(scoring.score, folder, workload, judging, against, devices[:1] if device else devices)

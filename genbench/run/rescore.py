"""Scores a run folder again, perhaps on another machine or with another scorer or baseline."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from genbench import derive, machine, options, tasks
from genbench.errors import InputError
from genbench.options import ScoringOptions
from genbench.run import phases, resume, scoring, selection
from genbench.store import RunFolder


def prepare(folder: RunFolder, given: Mapping[str, Any]) -> Callable[[], None]:
    """Check all that the scoring needs, and return it."""
    run, chosen = folder.run, options.parse(given, folder.run.settings.workload, "rescore")
    baseline, device = chosen.baseline, chosen.device
    resume.check_unedited(folder)
    if run.seeded:
        raise InputError(f"{folder.path} was made with random weights, so there is no quality to score.")
    if not derive.outputs_are_made(folder, folder.history()) and not derive.problems(folder):
        raise InputError(f"{folder.path} has not made all its outputs. Run `genbench resume {folder.path}`.")
    if not folder.kept():
        raise InputError(f"{folder.path} kept no outputs. Make a run with --mode accuracy, and score that.")
    asked = {name: value for name, value in chosen.values(ScoringOptions).items() if name in given}
    judging, task = run.judging.model_copy(update=asked), tasks.create(run.settings)
    checkers = task.checkers(judging)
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
    return partial(scoring.score, folder, task, judging, against, devices[:1] if device else devices)

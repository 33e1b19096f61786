"""The command that checks this machine."""

import logging
import re
import tempfile
import textwrap
import time
from contextlib import ExitStack
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from genbench.cli import console
from genbench.cli.arguments import Json
from genbench.core.errors import InputError

if TYPE_CHECKING:
    from genbench.hardware.doctor.findings import Finding

log = logging.getLogger(__name__)

STYLES = {"ok": "green", "note": "yellow", "skipped": "dim", "problem": "bold red"}
STATUS_WIDTH, NAME_WIDTH, TRIAL_WIDTH = 9, 16, 39


def doctor(
    *,
    device: str = "auto",
    output: Path = Path("genbench-doctor.json"),
    full: bool = False,
    only: str = "",
    list_trials: Annotated[bool, Parameter(name="--list")] = False,
    video_profile: str = "wan2.1-1.3b",
    steps: int = 4,
    timeout: float = 3600,
    json: Json = False,
) -> int:
    """Check this machine's GPUs, driver, compiler, disks and network, and say how to fix what is wrong.

    It takes under a minute and downloads nothing. The exit code is 1 if there is a problem.

    Parameters
    ----------
    device
        The one to try, such as cuda:1 or cpu. Default: the first accelerator.
    output
        The file to write, for a bug report. It holds no tokens or passwords.
    full
        Try every engine, dtype and optimisation with random weights. The runs are kept beside the file.
    only
        Run only the trials of --full whose names match this regular expression.
    list_trials
        Show the trials of --full, and run none.
    video_profile
        For the full-size video trials. `reference` takes 69 GB of disk.
    steps
        Of the full-size video and image trials.
    timeout
        In seconds, for each trial of --full.
    """
    from genbench.hardware.doctor import checks, findings, trials
    from genbench.models import profiles
    from genbench.tasks import DEFAULT

    downloads = {task: profiles.default(task).needs.download_gb for task in DEFAULT}

    try:
        options = trials.Full(re.compile(only), video_profile, steps)
    except re.error as error:
        raise InputError(f"--only {only} is not a regular expression: {error}.") from None
    if not (chosen := trials.chosen(["cuda:0"], options)):
        raise InputError(f"No trial's name matches --only {only}. `genbench doctor --list` shows them.")
    if list_trials:
        for trial in chosen:
            console.output.print(f"{trial.name:{TRIAL_WIDTH}}{trial.flags}", soft_wrap=True)
        return 0
    full = full or bool(only)
    made: list[Finding] = []

    def save() -> str:
        text = dumps(findings.report(made), indent=2)
        output.write_text(f"{text}\n")
        return text

    try:
        save()
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Name another --output.") from None
    with ExitStack() as stack:
        if full:
            folder = output.with_name(f"{output.stem}-{time.strftime('%Y%m%d-%H%M%S')}")
            folder.mkdir()
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        for finding in checks.examine(device, folder, options if full else None, timeout, downloads):
            made.append(findings.cleaned(finding))
            save()  # so that an interrupted examination leaves what it has learnt
            if not json:
                _show(made[-1], TRIAL_WIDTH if full else NAME_WIDTH)
    if json:
        print(save())
    problems = sum(finding.status == "problem" for finding in made)
    outcome = f"Problems: {problems}" if problems else "Nothing is wrong"
    log.info("%s. For a bug report, attach %s.%s", outcome, output, f" The runs are in {folder}." * full)
    return int(problems > 0)


def _show(finding: "Finding", name_width: int) -> None:
    line = console.plain("")
    line.append(f"{finding.status:{STATUS_WIDTH}}", STYLES[finding.status])
    line.append(console.plain(f"{finding.name:{name_width}}{finding.detail}"))
    if finding.remedy:
        line.append(console.plain("\n" + textwrap.indent(finding.remedy, " " * (STATUS_WIDTH + name_width))))
    console.output.print(line, soft_wrap=True)

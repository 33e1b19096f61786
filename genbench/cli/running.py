"""The commands that time a workload, and the ending that every command which writes a run folder shares."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from genbench.cli import console
from genbench.cli.stopping import stoppable
from genbench.names import WorkloadName
from genbench.options import ImageOptions, Limits, Options, SpeechOptions, VideoOptions

if TYPE_CHECKING:
    from genbench.result import Result
    from genbench.store import RunFolder

log = logging.getLogger(__name__)

Flat = Parameter(name="*")
Json = Annotated[
    bool, Parameter(name="--json", help="Print the result as JSON, and nothing else, on stdout.")
]
Stops = Annotated[Limits | None, Parameter(name="*", group=Group("Stopping"))]
EXIT_CODES = {"pass": 0, "ungated": 0, "fail": 1, "incomplete": 3}


def video(
    *, options: Annotated[VideoOptions | None, Flat] = None, limits: Stops = None, json: Json = False
) -> int:
    """Time Wan text-to-video, and gate it on VBench."""
    return benchmark("video", options or VideoOptions(), limits, json)


def image(
    *, options: Annotated[ImageOptions | None, Flat] = None, limits: Stops = None, json: Json = False
) -> int:
    """Time SDXL text-to-image, and gate it on FID and CLIP."""
    return benchmark("image", options or ImageOptions(), limits, json)


def speech(
    *, options: Annotated[SpeechOptions | None, Flat] = None, limits: Stops = None, json: Json = False
) -> int:
    """Time Whisper transcription, and gate it on the word error rate."""
    return benchmark("speech", options or SpeechOptions(), limits, json)


def resume(run: Path, /, *, limits: Stops = None, json: Json = False) -> int:
    """Finish an interrupted run.

    Parameters
    ----------
    run
        Its folder.
    """
    from genbench.store import RunFolder

    folder = RunFolder(run)
    time_limit_s, timeout_s = _durations(limits)
    with stoppable(time_limit_s) as shield, folder.writing():
        from genbench.run import phases, resume

        workload = resume.prepare(folder)
        return show(
            folder, *conclude(folder, lambda: phases.execute(folder, workload, timeout_s), shield), json
        )


def benchmark(name: WorkloadName, options: Options, limits: Limits | None, json: bool) -> int:
    if options.sweep:
        from genbench.cli.sweeping import sweep

        return sweep(name, options, limits, json)
    return show(*execute(name, options, limits), json)


def execute(name: WorkloadName, options: Options, limits: Limits | None) -> "tuple[RunFolder, Result, int]":
    from genbench.run import resolve
    from genbench.store import RunFolder, check_unused

    time_limit_s, timeout_s = _durations(limits)
    resolve.check_options(name, options)
    if options.output:
        check_unused(options.output)
    with stoppable(time_limit_s) as shield:
        from genbench.run import phases, plan

        made = plan.make(name, options, console.command)
        folder = RunFolder(made.path, made.run)
        with folder.writing():
            folder.begin()
            return folder, *conclude(folder, lambda: phases.execute(folder, made.workload, timeout_s), shield)


def conclude(
    folder: "RunFolder", work: Callable[[], None], shield: Callable[[], None]
) -> "tuple[Result, int]":
    """Do the work on a locked folder, then write its result however the work ended."""
    from genbench import derive
    from genbench.report import run_page
    from genbench.run import phases

    stop_code = phases.attempt(folder, work, shield)
    result = derive.result(folder)
    try:
        folder.save("result.json", result)
        run_page.write(folder, result)
    except OSError as error:
        log.warning("Cannot write the result: %s. Free some space, then run `genbench resume`.", error)
        return result, stop_code or 3
    return result, stop_code or EXIT_CODES[result.verdict]


def show(folder: "RunFolder", result: "Result", code: int, json: bool) -> int:
    from genbench.cli import summary

    if json:
        print(result.model_dump_json(indent=2))
    (console.errors if json else console.output).print(summary.table(folder, result))
    for line in summary.last_lines(folder, result):
        (console.errors if json else console.output).print(line, soft_wrap=True)
    return code


def _durations(limits: Limits | None) -> tuple[float | None, float | None]:
    from genbench.run.resolve import duration_s

    limits = limits or Limits()
    return duration_s(limits.time_limit, "--time-limit"), duration_s(
        limits.sample_timeout, "--sample-timeout"
    )

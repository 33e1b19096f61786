"""The command that scores saved outputs: a run's, or another tool's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

from genbench.cli import console
from genbench.cli.running import Flat, Json, conclude, show
from genbench.cli.stopping import stoppable
from genbench.errors import InputError
from genbench.names import WorkloadName
from genbench.options import ImageOptions, Options, SpeechOptions, VideoOptions

FOR_RUNS = ("baseline", "device", "scorer", "variant")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    baseline: Path | None = None
    """An earlier scored run to gate against."""
    device: str | None = None
    """Where the judges run. Default: every accelerator, else the CPU."""
    scorer: Literal["native", "official"] | None = None
    """Video: official runs the unmodified vbench package."""
    variant: Literal["reference", "endpoints"] | None = None
    """Video: whose VBench to reproduce."""
    profile: str | None = None
    """Another tool's outputs: whose inputs, judges and target to use. Default: reference."""
    prompts: str | None = None
    """Another tool's videos or images: the prompts that made them."""
    dataset: str | None = None
    """Another tool's transcripts: the audio and its true transcripts."""
    pack: bool | None = None
    """The transcripts are of clips packed as MLPerf packs them."""
    language: str | None = None
    """The transcripts' language."""
    model: str | None = None
    """The model that made them, if it is not the profile's. The profile's threshold then does not apply."""
    fps: int | None = None
    """The frame rate that the videos should have. Default: the profile's."""
    samples: int | None = None
    """Score only the subset that `--mode accuracy --samples N` makes."""
    output: Path | None = None
    """The run folder to make. Default: a new one under results/."""


def score(
    what: str,
    path: Path | None = None,
    /,
    *,
    options: Annotated[ScoreOptions | None, Flat] = None,
    json: Json = False,
) -> int:
    """Score a run's saved outputs, or those of any other tool.

    Parameters
    ----------
    what
        A run folder; or video, image or speech, followed by the folder of another tool's outputs.
    path
        The other tool's outputs.
    """
    given = {name: value for name, value in vars(options or ScoreOptions()).items() if value is not None}
    if path is None and (what not in get_args(WorkloadName) or Path(what, "run.json").exists()):
        return _rescore(Path(what), given, json)
    if path is None or what not in get_args(WorkloadName):
        raise InputError("Write `genbench score RUN`, or `genbench score video|image|speech FOLDER`.")
    return _import(cast(WorkloadName, what), path, given, json)


def _refuse_others(given: dict, allowed: set[str], subject: str) -> None:
    if others := sorted(given.keys() - allowed):
        raise InputError(f"--{others[0]} does not apply to {subject}. Leave it out.")


def _rescore(path: Path, given: dict, json: bool) -> int:
    from genbench.store import RunFolder

    folder = RunFolder(path)
    allowed = FOR_RUNS if folder.run.settings.workload == "video" else FOR_RUNS[:2]
    _refuse_others(given, set(allowed), "this run folder")
    with stoppable() as shield, folder.writing():
        from genbench.run import rescore

        work = rescore.prepare(folder, **given)
        return show(folder, *conclude(folder, work, shield), json)


def _import(name: WorkloadName, source: Path, given: dict, json: bool) -> int:
    from genbench.store import RunFolder

    kind: type[Options] = {"video": VideoOptions, "image": ImageOptions, "speech": SpeechOptions}[name]
    _refuse_others(given, {*vars(kind()), *(["fps"] if name == "video" else [])}, name)
    if (fps := given.pop("fps", None)) is not None and fps < 1:
        raise InputError(f"--fps must be more than 0, not {fps}.")
    given.setdefault("profile", "reference")
    with stoppable() as shield:
        from genbench.run import imports, phases

        made, files = imports.prepare(name, source, kind(**given), fps, console.command)
        folder = RunFolder(made.path, made.run)

        def work() -> None:
            imports.copy_in(folder, made.workload, files)
            phases.execute(folder, made.workload, None)

        with folder.writing():
            folder.begin()
            return show(folder, *conclude(folder, work, shield), json)

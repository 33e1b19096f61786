"""The files of a pipeline's stages: the baseline's recorded outputs, and a run folder in which each stage is scored."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from genbench.core.assets import digest
from genbench.core.errors import InputError
from genbench.core.history import Finished
from genbench.core.names import RECORDED
from genbench.core.records import Gate, Recorded, Run, Scores, Traffic
from genbench.core.store import RunFolder, content_sha256, stage_outputs, write_whole
from genbench.gate import derive, failures
from genbench.report import run_page
from genbench.run import scoring


def find_recorded(run: Run, path: Path) -> dict[Path, Path]:
    """Return the baseline's file for each recorded output that the run's folder lacks, or raise InputError."""

    def holds(file: Path, recorded: Recorded) -> bool:
        return file.is_file() and digest(file) == recorded.sha256

    found, origin = {}, Path(run.origin.folder) if run.origin else path
    for stage in run.links:
        for recorded in stage.link.recorded.values() if stage.link else ():
            if holds(target := path / RECORDED / stage.name / recorded.file, recorded):
                continue
            files = [
                origin / place / recorded.file
                for place in (Path(RECORDED, stage.name), stage_outputs(stage.name))
            ]
            if not (source := next((file for file in files if holds(file, recorded)), None)):
                raise InputError(
                    f"The baseline has lost {files[-1]}, or it was changed, and the next stage must be given it. "
                    "Restore the baseline's whole folder, or make a new baseline."
                )
            found[target] = source
    return found


def copy_recorded(folder: RunFolder) -> None:
    """Copy them into the run's folder, so that it can be resumed, and be a baseline, when its own is gone."""
    for target, source in find_recorded(folder.run, folder.path).items():
        target.parent.mkdir(parents=True, exist_ok=True)
        write_whole(target, partial(shutil.copyfile, source), sync=False)


def lacking(folder: RunFolder, wanted: Sequence[int]) -> list[int]:
    """Return the samples whose stages' outputs were never kept, or are no longer as they were made."""
    if not folder.run.links:
        return []
    lines, parts = folder.with_stages(), {one.name: folder.stage(one) for one in folder.run.links}
    return [
        index
        for index in sorted(set(wanted) - failures.given_up(folder))
        if index not in lines or any(parts[name].damage(one) for name, one in lines[index].stages.items())
    ]


def score(folder: RunFolder, run: Run, devices: Sequence[str], early: Sequence[int] = ()) -> None:
    """Score a run. Of a pipeline, score each stage, and then the final outputs."""
    scores = {stage.name: _score_stage(folder, folder.stage(stage, run), devices) for stage in run.links}
    measured = folder.stage(run.links[-1]).measurements.path if run.links else None
    if measured and measured.exists() and not folder.measurements.path.exists():
        # The final outputs are often the last stage's own, which need not be measured twice.
        write_whole(folder.measurements.path, partial(shutil.copyfile, measured))
    final = folder.final(run)
    scoring.score(final, final.run if run.links else run, devices, early, scores)


def _score_stage(whole: RunFolder, part: RunFolder, devices: Sequence[str]) -> Scores:
    """Make the stage's folder a run of its own, from the pipeline's journal, and score it. Its measurements stay."""
    name, lost = part.run.stages[0].name, failures.given_up(whole)
    indices = [index for index in part.run.scored or part.run.timed if index not in lost]
    lines = [line.stages[name] for index, line in whole.with_stages().items() if index in part.samples]
    for file in ("run.json", "history.json", "scores.json", "result.json", part.finished.path.name):
        (part.path / file).unlink(missing_ok=True)
    part.run = part.run.replace(
        traffic=Traffic(scenario=part.run.traffic.scenario, mode="accuracy"),
        timed=[],
        scored=indices,
        gate=Gate(tolerances=part.run.gate.tolerances),
    )
    part.begin()
    with part.finished.appending() as append:
        for line in lines:
            append(
                Finished(**line.model_dump(exclude={"sample", "issued_s", "latency_s", "chunks", "times_s"}))
            )
    scoring.score(part, part.run, devices)
    result = derive.result(part)
    part.amend_history(result_sha256=content_sha256(result.model_dump_json()))
    part.save("result.json", result)
    run_page.write(part, result)
    scores = part.scores()
    assert scores
    return scores.replace(problems=[*derive.problems(part), *scores.problems])

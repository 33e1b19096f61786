"""Measures a run's outputs, caching each measurement as it is made, and writes scores.json."""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from genbench import machine, progress, threads
from genbench.errors import BrokenOutput
from genbench.metrics.base import Checker
from genbench.records import AssetRecord, Finished, Judging, Measured, Measurement, Sample, Scores, Tally
from genbench.run import fidelity, selection
from genbench.store import Journal, RunFolder, outputs_digest
from genbench.systems.ranks.scoring import RemoteChecker, borrowed
from genbench.tasks.base import Task


class _OnDisk(Mapping[int, Measurement]):
    """Measurements by sample, read when asked for: those of 5,000 images need not all be in memory."""

    def __init__(self, journal: Journal[Measured], offsets: dict[int, int]) -> None:
        self.journal, self.offsets = journal, offsets

    def __getitem__(self, index: int) -> Measurement:
        return self.journal.at(self.offsets[index]).found

    def __iter__(self) -> Iterator[int]:
        return iter(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets)


def score(
    folder: RunFolder, task: Task, judging: Judging, baseline: Scores | None, devices: Sequence[str]
) -> None:
    """Score every sample that the run meant to score, or else every one that it timed."""
    run, kept = folder.run, folder.kept()
    indices = sorted(run.scored or run.timed)
    samples = [folder.samples[index] for index in indices]
    lines = {index: kept[index] for index in indices if index in kept}
    problems = [f"sample {index} has no output" for index in indices if index not in kept]
    problems += [damage for line in lines.values() if (damage := folder.damage(line))]
    machine.use_threads(run.settings.threads)
    checkers = task.checkers(judging)
    records: dict[str, AssetRecord] = {}
    tallies: dict[str, Tally] = {}
    for place, checker in enumerate(checkers):
        if problems:
            break
        records |= checker.prepare(samples)
        copies = [checker, *(task.checkers(judging)[place] for _ in devices[1:])]
        with borrowed(run.settings, judging, place, samples, records) as remote:
            found, problems = _measure(
                folder, checker, dict(zip(devices, copies, strict=True)) | remote, lines
            )
        if not problems:
            tallies |= checker.summarise(samples, found)
    scores = Scores(
        command=run.command,
        judges=selection.identity(checkers),
        inputs=run.inputs.digest,
        outputs=outputs_digest(lines),
        samples=indices,
        tallies={} if problems else tallies,
        fidelity_db={} if problems else fidelity.measure(folder, lines),
        problems=problems,
        assets=records,
        baseline=baseline,
    )
    folder.save("scores.json", scores)


def measurement_key(checker: Checker, sample: Sample, line: Finished) -> str:
    subject = [type(checker).__name__, checker.identity, sample.model_dump(exclude={"audio"}), line.sha256]
    return hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()


def _measure(
    folder: RunFolder,
    first: Checker,
    checkers: Mapping[str, Checker | RemoteChecker],
    lines: dict[int, Finished],
) -> tuple[_OnDisk, list[str]]:
    """With one copy of a checker on each device."""
    keys = {index: measurement_key(first, folder.samples[index], line) for index, line in lines.items()}
    offsets = {
        found.index: at for at, found in folder.measurements.entries() if keys.get(found.index) == found.key
    }
    todo = [
        (folder.samples[index], folder.output(line)) for index, line in lines.items() if index not in offsets
    ]
    problems: dict[int, str] = {}
    appending, stopped = threading.Lock(), threading.Event()

    def work(share: int, device: str, advance: progress.Advance) -> None:
        for index, found in checkers[device].measure(todo[share :: len(checkers)], device):
            with appending:
                if stopped.is_set():
                    return
                if isinstance(found, BrokenOutput):
                    problems[index] = str(found)
                else:
                    offsets[index] = folder.measurements.append(
                        Measured(key=keys[index], index=index, found=found)
                    )
                advance(1)

    label = type(first).__name__.removesuffix("Checker")
    label = label if label == "VBench" else label.upper()
    label += f" on {len(checkers)} devices" if len(checkers) > 1 else ""
    with progress.task(f"Scoring {label}", len(todo), shown=bool(todo)) as advance:
        try:
            busy = list(checkers)[: len(todo)]
            threads.finish(
                [threads.start(partial(work, share, device, advance)) for share, device in enumerate(busy)]
            )
        finally:
            with appending:
                stopped.set()
    for index in lines.keys() - offsets.keys() - problems.keys():
        problems[index] = f"sample {index} was not measured"
    return _OnDisk(folder.measurements, offsets), [problems[index] for index in sorted(problems)]

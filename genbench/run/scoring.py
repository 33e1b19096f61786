"""Measures a run's outputs, caching each measurement as it is made, and writes scores.json.

Besides the task's metrics, pixels are compared with the named baseline's (similarity), and a few of them with the
stock pipeline's (fidelity).
"""

import hashlib
import logging
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from genbench import metrics, models, tasks
from genbench.core import progress, threads
from genbench.core.errors import BrokenOutput
from genbench.core.history import Finished
from genbench.core.records import AssetRecord, BaselineRun, Measurement, Run, Sample, SampleScores, Scores
from genbench.core.store import BaselineOutputs, RunFolder, outputs_digest
from genbench.gate import failures
from genbench.hardware import machine
from genbench.metrics import similarity
from genbench.metrics.base import Checker, KeepsTexts, MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.metrics.measurements import Measurements
from genbench.metrics.similarity import IDENTICAL_DB, psnr_db
from genbench.run import gate_plan
from genbench.systems.ranks.scoring import RemoteChecker, borrowed
from genbench.tasks.base import Task
from genbench.tasks.pixels import FRAMES_COMPARED, PixelTask

log = logging.getLogger(__name__)

# Above 50 dB, any change at all sends the encoder down another path, and all look alike.
LADDER_DB = (10, 20, 25, 30, 35, 40, 45, 50)
DRAWS = 3


def devices_for(device: str) -> list[str]:
    """Return every accelerator, unless the user kept the run to the CPU or moved it off the first."""
    present = [card.device for card in machine.accelerators()]
    return present if present[:1] == [device] else [device]


def score(
    folder: RunFolder,
    run: Run,
    devices: Sequence[str],
    early: Sequence[int] = (),
    stages: Mapping[str, Scores] = {},
) -> None:
    """Score every sample that the run meant to score, or else every one that it timed; or only the `early` ones.

    `run` is the folder's own record, or a copy in which `genbench score` has changed the scoring or the gate.
    `stages` are the scores of a pipeline's stages, which are saved with those of its final outputs.
    """
    kept, task = folder.kept(), tasks.create(run.settings)
    indices = sorted({*(early or run.scored or run.timed)} - failures.given_up(folder))
    samples = [folder.samples[index] for index in indices]
    lines = {index: kept[index] for index in indices if index in kept}
    problems = [f"sample {index} has no output" for index in indices if index not in kept]
    problems += [damage for line in lines.values() if (damage := folder.damage(line))]
    machine.use_threads(run.settings.threads)
    checkers, baseline = gate_plan.checkers_of(task, run.scoring), run.baseline or run.shipped_baseline
    records: dict[str, AssetRecord] = {}
    per_sample: dict[str, SampleScores] = {}
    texts: dict[int, str] = {}
    for place, checker in enumerate(metrics.of_task(task, run.scoring)):
        if problems or checker.name in run.scoring.left_out:
            continue
        records |= checker.prepare(samples)
        copies = [checker, *(metrics.of_task(task, run.scoring)[place] for _ in devices[1:])]
        found = Measurements(folder, checker, checker.identity, lines)
        with borrowed(run.settings, run.scoring, place, samples, records) as remote:
            todo = [line for index, line in lines.items() if index not in found]
            problems = _measure(
                folder, checker.name, dict(zip(devices, copies, strict=True)) | remote, todo, found
            )
        if not problems:
            per_sample |= checker.summarise(samples, found)
            texts |= checker.texts(samples, found) if isinstance(checker, KeepsTexts) else {}
    if (
        run.origin
        and baseline
        and baseline != run.shipped_baseline
        and isinstance(task, PixelTask)
        and not problems
    ):
        per_sample |= _similarity(folder, lines, SimilarityChecker(run.origin, baseline, task), devices[0])
    scores = Scores(
        command=run.command,
        judges=gate_plan.identity(checkers),
        inputs=run.inputs.digest,
        outputs=outputs_digest(lines),
        samples=indices,
        per_sample={} if problems else per_sample,
        texts={} if problems else texts,
        fidelity_db={} if problems else _fidelity(folder, lines),
        problems=problems,
        assets=records,
        early=bool(early),
        baseline=baseline,
        origin=run.origin,
        tolerances=run.gate.tolerances,
        stages=dict(stages),
    )
    folder.save_scores(metrics.paired(scores, baseline)[0] if baseline else scores)


def _measure(
    folder: RunFolder,
    name: str,
    checkers: Mapping[str, Checker | RemoteChecker],
    lines: Sequence[Finished],
    measured: Measurements,
) -> list[str]:
    """Add these outputs to `measured`, with one copy of a checker on each device. Return what went wrong."""
    if not (todo := [(folder.samples[line.index], folder.output(line)) for line in lines]):
        return []
    problems = {line.index: f"sample {line.index} was not measured" for line in lines}
    adding, stopped = threading.Lock(), threading.Event()

    def work(share: int, device: str) -> None:
        for index, found in checkers[device].measure(todo[share :: len(checkers)], device):
            with adding:
                if stopped.is_set():
                    return
                if isinstance(found, BrokenOutput):
                    problems[index] = str(found)
                else:
                    add(index, found)
                    problems.pop(index, None)
                advance(1)

    label = name + (f" on {len(checkers)} devices" if len(checkers) > 1 else "")
    with progress.task(f"Scoring {label}", len(todo)) as advance, measured.adding() as add:
        try:
            busy = list(checkers)[: len(todo)]
            threads.finish([threads.start(partial(work, share, device)) for share, device in enumerate(busy)])
        finally:
            with adding:
                stopped.set()
    return [problems[index] for index in sorted(problems)]


class SimilarityChecker(MeanChecker):
    """Measures PSNR, SSIM and LPIPS. Its identity is the baseline's content, so its cache outlives that folder."""

    name: ClassVar[str] = "similarity"

    def __init__(self, origin: BaselineRun, baseline: Scores, task: PixelTask) -> None:
        self.theirs, self.baseline, self.task = BaselineOutputs(origin, baseline), baseline, task
        self.lpips: similarity.Lpips | None = None

    @property
    def identity(self) -> dict[str, str]:
        return {"baseline": self.baseline.outputs, "frames": str(FRAMES_COMPARED)}

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(outputs, self._compare)

    def _compare(self, sample: Sample, path: Path) -> Measurement:
        try:
            (length, theirs), (own_length, ours) = map(
                self.task.stills, (self.theirs.path(sample.index), path)
            )
        except OSError as error:
            raise BrokenOutput(str(error)) from error
        scores = similarity.between(ours, theirs, self.lpips) if length == own_length else {}
        return {"moved": scores, "with_lpips": self.lpips is not None}

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        return {name: (value, 1.0) for name, value in measurement["moved"].items()}


def _similarity(
    folder: RunFolder, lines: Mapping[int, Finished], checker: SimilarityChecker, device: str
) -> dict[str, SampleScores]:
    """Measure every sample that both runs scored. Return nothing if one cannot be, as a limit is on them all."""
    shared = {index: lines[index] for index in checker.baseline.samples if index in lines}
    measured = Measurements(folder, checker, checker.identity, shared)
    checker.lpips = similarity.load_lpips(device) if checker.theirs.lines else None
    todo = [
        line
        for index, line in shared.items()
        if index not in measured or (checker.lpips and not measured[index]["with_lpips"])
    ]
    if problems := _measure(folder, checker.name, {device: checker}, todo, measured):
        log.warning("The outputs cannot be compared with the baseline's: %s.", problems[0])
        return {}
    return checker.summarise([folder.samples[index] for index in shared], measured)


def raw_pixels(folder: RunFolder, line: Finished) -> np.ndarray | None:
    """Return the pixels that were kept before encoding, if they are there and are the ones that the run made.

    Of a server's output, only the file that it sent is known.
    """
    try:
        if folder.run.settings.endpoint:
            return (
                None if folder.damage(line) else tasks.create(folder.run.settings).read(folder.output(line))
            )
        pixels = np.load(folder.raw(line.index), allow_pickle=False)
    except (OSError, ValueError, EOFError, BrokenOutput):
        return None
    return pixels if hashlib.sha256(pixels.tobytes()).hexdigest() == line.raw_sha256 else None


def _fidelity(folder: RunFolder, lines: dict[int, Finished]) -> dict[int, float]:
    """Return the PSNR of each fidelity sample against the stock pipeline's output."""
    run, profile = folder.run, folder.run.profile
    if not (indices := [index for index in run.fidelity if index in lines]):
        return {}
    own = {key: getattr(profile, key) for key in ("model", "revision", "generation", "latent")}
    stock = models.create(run.settings.replace(**own, dtype="fp32"))
    found = {}
    with progress.task("Comparing with the stock pipeline", len(indices)) as advance:
        stock_pixels = stock.stock([folder.samples[index] for index in indices])
        for index, expected in zip(indices, stock_pixels, strict=True):
            if (pixels := raw_pixels(folder, lines[index])) is None:
                found[index] = 0.0
            elif run.settings.endpoint:
                found[index] = before_encoding_db(stock.task, pixels, expected)
            else:
                found[index] = psnr_db(pixels, expected)
            advance(1)
    return found


def before_encoding_db(task: Task, decoded: np.ndarray, stock: np.ndarray) -> float:
    """Return the PSNR that a server's pixels had before it encoded them: exact if nothing was lost, else an estimate.

    An MP4 loses far more than the bar allows. So the stock pixels go through the same encoder, alone and with
    known amounts of noise, and the answer is the noise that moves them as far as the server's have moved.
    """
    with tempfile.TemporaryDirectory() as scratch:

        def coded(pixels: np.ndarray) -> np.ndarray:
            task.save(pixels, path := Path(scratch) / f"stock{task.suffix}")
            return task.read(path)

        direct, clean = psnr_db(decoded, stock), coded(stock)
        if np.array_equal(clean, stock) or decoded.shape != stock.shape:
            return direct
        if (apart := psnr_db(decoded, clean)) == IDENTICAL_DB:
            return apart
        random = np.random.default_rng(0)

        def moved(level_db: float) -> float:
            noisy = stock + random.normal(0, 255 / 10 ** (level_db / 20), stock.shape)
            return psnr_db(coded(noisy.round().clip(0, 255).astype(np.uint8)), clean)

        ladder = [np.mean([moved(level) for _ in range(DRAWS)]) for level in LADDER_DB]
    return max(direct, float(np.interp(apart, np.maximum.accumulate(ladder), LADDER_DB, left=0)))

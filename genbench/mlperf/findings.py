"""What an audit's logs and outputs say, by the rules of MLCommons' compliance scripts."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np

from genbench import metrics, tasks
from genbench.core import loadgen_log, progress
from genbench.core.errors import BrokenOutput
from genbench.core.history import Finished
from genbench.core.names import Scenario
from genbench.core.records import Measurement, SampleScores
from genbench.core.result import AuditName, Finding
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.gate.scores import ScoreTable
from genbench.gate.speed import CACHE_SPEED_UP
from genbench.metrics.similarity import psnr_db
from genbench.mlperf import benchmarks
from genbench.run import gate_plan
from genbench.tasks.base import Task
from genbench.tasks.pixels import PixelTask

TOLERANCE = 0.1
LATENCY_TOLERANCE_04 = 0.2  # what MLCommons' TEST04 script allows in SingleStream and MultiStream
MIN_TOLERANCE = 0.01  # TEST01's scripts allow this much even of a score whose own window is narrower
ROUNDING_DB = 30  # between two decoded files: a video encoder makes a small difference a larger one
SOURCES = {"scored": "those that the run kept", "untimed": "those made one at a time with no clock running"}

# The keys of a scenario's figure: MLPerf's, then one for runs too short to have it.
RATES = {"offline": "result_samples_per_second", "server": "result_completed_samples_per_sec"}
LATENCIES = {
    "single-stream": ("early_stopping_latency_ss", "result_50.00_percentile_latency_ns"),
    "multi-stream": ("early_stopping_latency_ms", "result_50.00_percentile_per_query_latency_ns"),
}


def on_logs(test: AuditName, folder: RunFolder, trial: RunFolder) -> list[Finding]:
    """Return what the trial's logs and journal say. This reads no output, so `verify` can repeat it."""
    return on_tokens(folder, trial) if test == "TEST06" else on_speed(test, folder, trial)


def on_tokens(folder: RunFolder, trial: RunFolder) -> list[Finding]:
    """Return TEST06's checks of the token ids that LoadGen logged."""
    entries = loadgen_log.logged(trial.logs("performance"))
    replies = [_ids(entry["data"]) for entry in entries]
    pairs = list(zip(entries, replies, strict=True))

    def finding(name: Any, fault: str, faulty: Sequence[bool]) -> Finding:
        detail = f"{sum(faulty)} of {len(faulty)} replies {fault}."
        return Finding(name=name, met=bool(faulty) and not any(faulty), detail=detail)

    miscounted = [entry.get("token_count") != len(ids) for entry, ids in pairs]
    found = [finding("length", "have another number of tokens than was reported", miscounted)]
    if folder.run.mlperf_model:  # another model ends its replies with other ids
        eos = set(benchmarks.find(folder.run.settings.workload).eos_token_ids)
        padded = [len(ids) > 1 and set(ids[-2:]) <= eos for ids in replies]
        found.append(finding("eos", "end in more than one EOS", padded))
    if folder.run.traffic.scenario == "server":
        # MLCommons' script would also pass a first token that was reported without its id.
        firsts = [(_ids(entry.get("token_data", "")), ids) for entry, ids in pairs]
        false = [not first or first != ids[: len(first)] for first, ids in firsts]
        found.append(
            finding("first_token", "do not begin with the token that was timed as their first", false)
        )
    return found


def _ids(data: str) -> list[int]:
    return np.frombuffer(bytes.fromhex(data), "<i4").tolist()


def on_speed(test: AuditName, folder: RunFolder, trial: RunFolder) -> list[Finding]:
    """Return what the trial's timings say."""
    return [_speed(test, folder, trial), *([_repeats(folder, trial)] if test == "TEST04" else [])]


def _figures(scenario: Scenario, logs: Sequence[dict[str, Any]]) -> tuple[str, str, list[float]]:
    if scenario in RATES:
        return "throughput", "samples/s", [log[RATES[scenario]] for log in logs]
    estimate, middle = LATENCIES[scenario]
    if all(log.get(estimate) for log in logs):
        return "early-stopping latency", "s", [log[estimate] / 1e9 for log in logs]
    return "median latency", "s", [log[middle] / 1e9 for log in logs]


def _speed(test: AuditName, folder: RunFolder, trial: RunFolder) -> Finding:
    """Compare the two figures as MLCommons' verify_performance.py scripts do."""
    run, logs = folder.run, [loadgen_log.read(one.logs("performance")) for one in (folder, trial)]
    name, unit, (before, now) = _figures(run.traffic.scenario, logs)
    if test == "TEST01":
        met = before * (1 - TOLERANCE) <= now <= before * (1 + TOLERANCE)
        outcome = f"{now / before - 1:+.1%}, where {TOLERANCE:.0%} either way is allowed"
        outcome += "" if met else ". If the machine was busy or throttled, time or audit it again"
    else:
        gain, limit = (before / now, LATENCY_TOLERANCE_04) if unit == "s" else (now / before, TOLERANCE)
        met = gain < 1 + limit
        outcome = f"{gain:.3g} times as fast, where under {1 + limit:g} is allowed"
    detail = f"The {name} was {now:.4g} {unit}, and {before:.4g} in the run: {outcome}."
    # The longest clip, over and over, may well miss a bound that a mix of clips held.
    exempt = test == "TEST04" and test not in benchmarks.find(run.settings.workload).audits
    if not exempt and not loadgen_log.why_invalid(logs[0]) and (fault := loadgen_log.why_invalid(logs[1])):
        met, detail = False, f"{detail} LoadGen calls the test invalid: {fault}."
    return Finding(name="speed", met=met, detail=detail)


def _repeats(folder: RunFolder, trial: RunFolder) -> Finding:
    """Look for a cache where MLPerf's figure misses one: at Server's fixed rate, and in a run that had repeats."""
    scenario, repeated = folder.run.traffic.scenario, trial.lines()
    timed = derive.timed_lines(folder, folder.history())
    first: dict[int, int] = {}
    for place, line in enumerate(timed):
        first.setdefault(line.index, place)
    if scenario == "offline":
        new_s, again_s = _each_s(timed[: max(first.values()) + 1]), _each_s(repeated)
    else:
        latencies = [timed[place].latency_s or 0 for place in first.values()]
        new_s = min(latencies) if scenario == "server" else median(latencies)  # the one that queued least
        again_s = median(line.latency_s or 0 for line in repeated)
    met = new_s < CACHE_SPEED_UP * again_s
    detail = f"The repeated sample took {again_s:.3g} s, and one that was new to the run {new_s:.3g} s"
    return Finding(
        name="repeats", met=met, detail=f"{detail}{'' if met else ': the system caches its work'}."
    )


def _each_s(lines: Sequence[Finished]) -> float:
    return max(line.latency_s or 0 for line in lines) / len(lines)


def has_accuracy_run(folder: RunFolder) -> bool:
    """Return whether the scored outputs were made apart from the timed ones."""
    return folder.run.traffic.rules == "mlperf" and bool(folder.run.scored)


def on_outputs(folder: RunFolder, trial: RunFolder) -> list[Finding]:
    """Return whether TEST01's timed outputs are the expected ones: bit for bit, or else in quality."""
    kept = folder.kept()
    findings = [_compare("scored", folder, trial)] if kept else []
    if not has_accuracy_run(folder):
        return [*findings, _compare("untimed", trial.part("untimed"), trial)]
    timed = derive.timed_lines(folder, folder.history())
    differing = sum(derive.unlike(line, kept) for line in timed)
    if findings[0].differing == 0 and 2 * differing > len(timed):
        detail = (
            f"The system repeats itself exactly, yet {differing} of the {len(timed)} outputs that the run timed "
            "differ from those that it scored."
        )
        findings.append(Finding(name="run", met=False, detail=detail))
    return findings


def _compare(name: Literal["scored", "untimed"], expected: RunFolder, trial: RunFolder) -> Finding:
    kept = expected.kept()
    lines = [line for line in trial.lines() if line.file and line.index in kept]
    if not lines:
        return Finding(name=name, met=False, detail="LoadGen sampled no output to compare.")
    if not (differing := sum(derive.unlike(line, kept) for line in lines)):
        detail = f"All {len(lines)} timed outputs compared are bit for bit {SOURCES[name]}."
        return Finding(name=name, met=True, detail=detail, differing=0)
    run, indices = expected.run, sorted({line.index for line in lines})
    task = tasks.create(run.settings)
    scores: dict[str, tuple[float, float]] = {}
    # Scores would say nothing where the model or the scoring models have random weights.
    if isinstance(task, PixelTask) and (run.random_weights or run.scoring.judges != "mlperf"):
        pairs = zip(_files(expected, indices), _files(trial, indices), strict=True)
        lowest = min(psnr_db(*map(task.read, pair)) for pair in pairs)
        met = lowest >= ROUNDING_DB
        evidence = f"the lowest PSNR is {lowest:.1f} dB, where {ROUNDING_DB} is needed"
    else:
        before, now = (_scores(task, folder, indices) for folder in (expected, trial))
        scores = {score: (before[score], now[score]) for score in before}
        met = bool(scores) and all(
            abs(old - new) <= _tolerance(score) * abs(new) for score, (old, new) in scores.items()
        )
        evidence = "; ".join(
            f"{score} is {new:.5g} against {old:.5g}, where {_tolerance(score):.0%} is allowed"
            for score, (old, new) in scores.items()
        )
    outcome = (
        f"{'but not' if met else 'and'} in quality: {evidence}" if evidence else "and none can be scored"
    )
    detail = f"{differing} of {len(lines)} timed outputs differ from {SOURCES[name]}, {outcome}."
    return Finding(name=name, met=met, detail=detail, differing=differing, scores=scores)


def _tolerance(name: str) -> float:
    return max(MIN_TOLERANCE, metrics.find(name).tolerance or 0)


def _files(folder: RunFolder, indices: Sequence[int]) -> list[Path]:
    kept = folder.kept()
    return [folder.output(kept[index]) for index in indices]


def _scores(task: Task, folder: RunFolder, indices: Sequence[int]) -> dict[str, float]:
    samples = [folder.samples[index] for index in indices]
    outputs = list(zip(samples, _files(folder, indices), strict=True))
    per_sample: dict[str, SampleScores] = {}
    for checker in gate_plan.checkers_of(task, folder.run.scoring):
        checker.prepare(samples)
        found: dict[int, Measurement] = {}
        with progress.task("Scoring the compared outputs", len(samples)) as advance:
            for index, measurement in checker.measure(outputs, folder.run.settings.device):
                if isinstance(measurement, BrokenOutput):
                    raise measurement
                found[index] = measurement
                advance(1)
        per_sample |= checker.summarise(samples, found)
    table = ScoreTable(per_sample, indices)
    return {name: table.score(name) for name in table.columns if metrics.find(name).tolerance}

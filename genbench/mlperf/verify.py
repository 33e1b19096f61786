"""Checks a run folder that someone else made: reads only plain files inside it, and writes nothing."""

import hashlib
import json
import math
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from genbench import metrics, tasks
from genbench.core import loadgen_log, migrations, progress
from genbench.core.assets import digest
from genbench.core.errors import BrokenOutput, GenbenchError, InputError
from genbench.core.history import Finished
from genbench.core.names import RECORDED, STAGES
from genbench.core.records import FORMAT_VERSION, Record, Scores
from genbench.core.result import STANDING, Result
from genbench.core.store import SIGNATURES, RunFolder, outputs_digest, read_record, sign
from genbench.gate import checks as gate
from genbench.gate import derive, failures
from genbench.metrics.measurements import Measurements
from genbench.mlperf import findings
from genbench.tasks.base import Task, content_digest
from genbench.tasks.step import SUFFIXES as STEP_SUFFIXES

Difference = tuple[str, Any, Any]  # a field's name, its value in result.json, and the one that it should have

SHOWN = 10  # mismatches of one kind
# LoadGen's clock starts before genbench's and stops after it; on a busy machine a thread may wait between them.
CLOCK_SHARE, CLOCK_S, PAUSE_S = 0.02, 0.01, 0.5
SUMMARY_KEYS = {
    "Result is": "result_validity",
    "Samples per second": "result_samples_per_second",
    "Tokens per second": "result_tokens_per_second",
    "Completed samples per second": "result_completed_samples_per_sec",
    "Completed tokens per second": "result_completed_tokens_per_second",
    "Mean latency (ns)": "result_mean_latency_ns",
    "Early stopping 90.0th percentile estimate": "early_stopping_latency_ss",
    "Early stopping 99.0th percentile estimate": "early_stopping_latency_ms",
    "Min latency (ns)": "result_min_latency_ns",
    "Max latency (ns)": "result_max_latency_ns",
    "QPS w/ loadgen overhead": "result_qps_with_loadgen_overhead",
    "QPS w/o loadgen overhead": "result_qps_without_loadgen_overhead",
    **{
        f"{share} percentile latency (ns)": f"result_{share}_percentile_latency_ns"
        for share in ("50.00", "90.00", "95.00", "97.00", "99.00", "99.90")
    },
}
# Any release may word these parts of a result in its own way.
PROSE: dict[str, Any] = {
    **dict.fromkeys(("reasons", "warnings", "deviations"), True),
    "checks": {"__all__": {"detail", "target"}},
    "accuracy": {"note"},
}
# These depend on the gate of the release that wrote the result, and not only on what was measured.
OF_THE_GATE: dict[str, Any] = {
    **dict.fromkeys(("format_version", "verdict", "checks", "tolerances", "mlperf_comparable"), True),
    "performance": {"standing"},
    "baseline": {"changes", "slowdown", "slowdown_interval"},
}


class Verification(Record):
    verdict: str | None = None  # by today's gate; None if anything does not match
    checked: Sequence[str] = ()  # the parts in which everything matches
    mismatches: list[str]


def verify(path: Path, quick: bool = False) -> Verification:
    """Recompute a run folder's hashes, figures and verdict, and return what does not match.

    With `quick`, the outputs are hashed but not decoded, which takes most of the time for a large set of images.
    """
    if not os.path.lexists(path / "run.json"):
        raise InputError(f"{path} is not a run folder: it has no run.json. Name the folder that a run made.")
    if strange := not_plain(path):
        return Verification(mismatches=strange)
    folder, checked, mismatches = RunFolder(path), [], []
    for name, (check, subject) in CHECKS.items():
        found: list[str] = []
        try:
            found.extend(_outputs(folder, decode=not quick) if check is _outputs else check(folder))
        except GenbenchError as error:
            found.append(str(error))
        except Exception as error:  # an edited file can break any assumption
            found.append(f"The {name} cannot be recomputed ({type(error).__name__}: {error}).")
        mismatches += found[:SHOWN] + [f"And {len(found) - SHOWN} more in the {name}."] * (len(found) > SHOWN)
        checked += [name] * (not found and (path / subject).exists())
    verdict = None if mismatches else derive.result(folder).verdict
    return Verification(verdict=verdict, checked=checked, mismatches=list(dict.fromkeys(mismatches)))


def not_plain(root: Path) -> list[str]:
    """Name the links, which could lead out of the folder, and the pipes and devices, which could be read for ever."""
    paths = (Path(place, name) for place, folders, files in os.walk(root) for name in (*folders, *files))
    strange = (
        path for path in paths if stat.S_IFMT(path.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    )
    return [
        f"{path.relative_to(root).as_posix()} is not a plain file or folder. Nothing was read."
        for path in islice(strange, SHOWN)
    ]


def _settings(folder: RunFolder) -> Iterator[str]:
    if not (folder.path / "history.json").exists():
        yield "history.json is missing."
    elif folder.history().run_sha256 != folder.identity():
        yield "; ".join(["run.json was edited after the run began", *folder.edited_settings()]) + "."


def _outputs(folder: RunFolder, decode: bool = True) -> Iterator[str]:
    kept, task = folder.kept(), tasks.create(folder.run.final.settings)
    owners = {line.sha256: index for index, line in kept.items()}
    with progress.task("Hashing the outputs", len(kept), shown=len(kept) > 500) as advance:
        for index, line in kept.items():
            path, name = folder.output(line), f"outputs/{line.file}"
            if int(path.stem) != index:
                yield f"samples.jsonl gives {name} as the output of sample {index}."
            elif damage := folder.damage(line):
                owner = owners.get(digest(path)) if path.is_file() else None
                yield f"{damage}{'' if owner is None else f': it is the output of sample {owner}'}."
            elif decode and not line.problem and not _holds_raw(task, path, line):
                yield f"{name} does not hold what the system returned for sample {index}."
            advance(1)
    for index in folder.run.fidelity if not folder.run.settings.endpoint else ():
        if index in kept and _array_sha256(raw := folder.raw(index)) != kept[index].raw_sha256:
            fault = "does not hold" if raw.exists() else "is missing, and should hold"
            yield f"raw/{raw.name} {fault} the pixels of sample {index}."
    known = {line.file for line in kept.values()}
    if not derive.outputs_are_made(folder, folder.history()):
        # A kill may have come between writing an output and noting it.
        known |= {
            f"{index:05}{suffix}"
            for index in folder.samples
            for suffix in [task.suffix] * bool(task.suffix) or STEP_SUFFIXES
        }
    for path in sorted(folder.outputs.glob("[!.]*")):
        if path.name not in known:
            yield f"outputs/{path.name} is not one of the run's outputs."


def _holds_raw(task: Task, path: Path, line: Finished) -> bool:
    """Return whether the file holds what the system returned. A lossy one, such as an MP4, cannot show it."""
    if line.raw_sha256 in (None, line.sha256) or not task.lossless:
        return True
    try:
        return content_digest(task.read(path)) == line.raw_sha256
    except BrokenOutput:
        return False


def _array_sha256(path: Path) -> str | None:
    try:  # open_memmap refuses pickled objects
        return hashlib.sha256(np.lib.format.open_memmap(path, mode="r").data).hexdigest()
    except (OSError, ValueError, EOFError):
        return None


def _timings(folder: RunFolder) -> Iterator[str]:
    history, logs = folder.history(), folder.logs("performance")
    if not history.timings or not history.timings[-1].loadgen_sha256:
        return
    timed, signatures = derive.timed_lines(folder, history), (logs / SIGNATURES).read_text().split()
    known = set(signatures)
    for line in timed:
        if sign(line) not in known:
            yield f"The timed line of sample {line.index} in samples.jsonl, latency {line.latency_s} s, was edited."
    if len(timed) != len(signatures):
        yield f"samples.jsonl has {len(timed)} timed lines, and the run timed {len(signatures)} samples."
    if digest(path := derive.timing_log(folder)) != history.timings[-1].loadgen_sha256:
        yield f"loadgen/performance/{path.name} is not the log that the run wrote."
    if not folder.run.traffic.by_loadgen:
        return
    if history.timings[-1].summary_sha256 not in (None, digest(logs / loadgen_log.SUMMARY)):
        yield f"loadgen/performance/{loadgen_log.SUMMARY} is not the summary that the run wrote."
    log = loadgen_log.read(logs)
    yield from _clocks(folder, timed, log)
    yield from _summary(logs, log)


def _clocks(folder: RunFolder, timed: Sequence[Finished], log: dict[str, Any]) -> Iterator[str]:
    """Compare LoadGen's figures with the journal's, since no digest ties them together."""
    ours, theirs = fmean(line.latency_s or 0 for line in timed), log["result_mean_latency_ns"] / 1e9
    pause_s = PAUSE_S / len(derive.query_latencies(timed)) if folder.run.traffic.closed_loop else PAUSE_S
    if not theirs * (1 - CLOCK_SHARE) - CLOCK_S - pause_s <= ours <= theirs * (1 + CLOCK_SHARE):
        yield f"The mean latency is {ours:.6g} s in samples.jsonl, and {theirs:.6g} s in LoadGen's log."


def _summary(logs: Path, log: dict[str, Any]) -> Iterator[str]:
    summary = (logs / loadgen_log.SUMMARY).read_text(errors="replace")
    if "Result is" not in summary:
        yield f"loadgen/performance/{loadgen_log.SUMMARY} is not LoadGen's summary."
    for text in summary.splitlines():
        label, _, value = (part.strip(" *") for part in text.partition(":"))
        key = SUMMARY_KEYS.get(label, "")
        if "result_mean_query_latency_ns" in log:  # MultiStream's summary is by query
            key = re.sub("(mean|min|max)_", r"\1_query_", key).replace("percentile_", "percentile_per_query_")
        if (expected := log.get(key)) is None:
            continue
        # The summary rounds a rate, some to two decimals.
        if value != str(expected) and (
            not re.fullmatch(r"[\d.]+(e[+-]\d+)?", value)
            or not math.isclose(float(value), expected, rel_tol=1e-5, abs_tol=0.006)
        ):
            yield f"loadgen/performance/{loadgen_log.SUMMARY} has {label} {value}, and the detail log {expected}."


def _responses(folder: RunFolder) -> Iterator[str]:
    """Look for each output's digest in the accuracy run's log, which is whole only if the run was not resumed."""
    logs, lines = folder.logs("accuracy"), [line for line in folder.lines() if line.timing is None]
    loads = sum(attempt.startup is not None for attempt in folder.history().attempts)
    if (
        not lines
        or folder.run.traffic.concurrency  # LoadGen has no part in such a run
        or loads != 1
        or derive.is_lost(folder)
        or not derive.outputs_are_made(folder, folder.history())
    ):
        return
    # Of the outputs that were made for early checks.
    earlier = list(logs.parent.glob("accuracy-superseded-*"))
    logged = {response for one in (*earlier, logs) for response in loadgen_log.responses(one)}
    logged |= {(place, content_digest(bytes.fromhex(data))) for place, data in logged}  # of token ids
    places = {index: place for place, index in enumerate(sorted({line.index for line in lines}))}
    anywhere = {sha256 for _, sha256 in logged} if earlier else set()
    for line in (one for one in lines if not one.failed):
        response = line.token_ids_sha256 or line.raw_sha256
        if (places[line.index], response) not in logged and response not in anywhere:
            yield f"The output of sample {line.index} is not the response in LoadGen's accuracy log."


def _scores(folder: RunFolder) -> Iterator[str]:
    if not (path := folder.path / "scores.json").exists():
        return
    scores, kept, run = read_record(path, Scores), folder.kept(), folder.run
    current = scores.outputs == outputs_digest(
        {index: kept[index] for index in scores.samples if index in kept}
    )
    if scores.inputs != run.inputs.digest or not current:
        yield "scores.json was made from other inputs or outputs than this run's."
    if run.baselines and not scores.baseline and not scores.origin:
        yield "scores.json has lost the baseline that the run was given."
    if (
        scores.samples != sorted({*(run.scored or run.timed)} - failures.given_up(folder))
        and not scores.early
    ):
        yield "scores.json covers other samples than the run set out to score."
    mismatches = list(_per_sample(folder.final(), scores)) if scores.per_sample and current else []
    yield from mismatches or ["scores.json is not as genbench wrote it."] * folder.scores_were_edited()


def _per_sample(folder: RunFolder, scores: Scores) -> Iterator[str]:
    """Have each checker summarise its cached measurements again. No output is measured."""
    run, kept = folder.run, folder.kept()
    chosen: dict[str, str] = {
        name: scores.judges[name] for name in ("variant", "scorer") if name in scores.judges
    }
    names = [name for name in scores.per_sample if not metrics.find(name).needs_reference]
    samples = [folder.samples[index] for index in scores.samples]
    for checker in metrics.checkers(names, run.settings.generation, run.scoring.replace(**chosen)):
        # The stored identity has the library versions of the machine that did the scoring.
        identity = {key: scores.judges.get(key, "") for key in checker.identity}
        measured = Measurements(folder, checker, identity, {index: kept[index] for index in scores.samples})
        if lacking := [index for index in scores.samples if index not in measured]:
            yield f"measurements.jsonl lacks sample {lacking[0]}, which scores.json scores."
            continue
        for name, sample_scores in checker.summarise(samples, measured).items():
            stated = scores.per_sample.get(name, {})
            for index in sorted(sample_scores.keys() | stated.keys()):
                if index not in stated:
                    yield f"scores.json leaves sample {index} out of {name}."
                elif index not in sample_scores or not np.allclose(
                    stated[index], sample_scores[index], rtol=1e-9
                ):
                    yield f"The {name} of sample {index} in scores.json is not that in measurements.jsonl."


def _stages(folder: RunFolder) -> Iterator[str]:
    """Check the files of a pipeline's stages against its journal, and each stage that is scored as a run of its own."""
    lines, scores = folder.with_stages(), folder.scores()
    for stage in folder.run.links:
        part, lead = folder.stage(stage), f"{STAGES}/{stage.name}"
        damaged = (part.damage(line.stages[stage.name]) for line in lines.values())
        yield from (f"{lead}/{damage}." for damage in damaged if damage)
        for recorded in stage.link.recorded.values() if stage.link and folder.lines() else ():
            file = Path(RECORDED, stage.name, recorded.file)
            if not (folder.path / file).is_file() or digest(folder.path / file) != recorded.sha256:
                yield f"{file.as_posix()} is not the output that the baseline recorded."
        if scores:
            yield from (f"In {lead}: {mismatch}" for mismatch in verify(part.path).mismatches)
            if (
                not (own := RunFolder(part.path).scores())
                or own.per_sample != scores.stages[stage.name].per_sample
            ):
                yield f"scores.json does not have the scores of {lead}."


def _audits(folder: RunFolder) -> Iterator[str]:
    for test, audit in folder.audits().items():
        trial, stated = folder.part("audit", test), {finding.name: finding for finding in audit.findings}
        if "sound" in stated and not audit.passed:
            continue
        for finding in findings.on_logs(test, folder, trial):
            if finding.name not in stated or stated[finding.name].met != finding.met:
                yield f"audit/{test}/audit.json misstates its logs. {finding.detail}"
        sources = (
            {"scored": folder.kept(), "untimed": trial.part("untimed").kept()} if test == "TEST01" else {}
        )
        for name, kept in sources.items():
            differing = sum(derive.unlike(line, kept) for line in trial.lines() if line.file)
            if kept and differing != next(
                (one.differing for one in audit.findings if one.name == name), None
            ):
                yield f"audit/{test}/audit.json misstates its outputs: {differing} differ from the {name} ones."


def _result(folder: RunFolder) -> Iterator[str]:
    history, sha256 = folder.history(), folder.digest_of("result.json")
    if set(sha256) & set(history.interim_sha256):
        return  # the process was killed, and this is the result that it wrote at its start
    stated, found = read_record(folder.path / "result.json", Result), derive.result(folder)
    if migrations.is_unnoted_interim(stated, history):
        return
    if stated.format_version == FORMAT_VERSION:
        both = stated, _as_far_as(stated, found)
        given, expected = (one.model_dump(mode="json", exclude=PROSE) for one in both)
        differences = _differences("", given, expected)
    else:
        differences = _earlier_differences(stated, found)
    mismatches = [
        f"result.json has {name} {json.dumps(old)}, but the records give {json.dumps(new)}."
        for name, old, new in differences
    ]
    edited = history.result_sha256 and [history.result_sha256] != sha256
    yield from mismatches or ["result.json is not as genbench wrote it."] * bool(edited)


def _as_far_as(stated: Any, found: Any) -> Any:
    """Return `found` without the fields that were added to its record after `stated` was written."""
    if isinstance(stated, list) and isinstance(found, list) and len(stated) == len(found):
        return list(map(_as_far_as, stated, found))
    if not (isinstance(stated, Record) and isinstance(found, Record)):
        return found
    known = stated.model_fields_set
    return stated.replace(**{name: _as_far_as(getattr(stated, name), getattr(found, name)) for name in known})


def _earlier_differences(stated: Result, found: Result) -> Iterator[Difference]:
    """Check an earlier release's result: its figures against the records, and its verdict against its own checks."""
    given, expected = (
        one.model_dump(mode="json", exclude=PROSE | OF_THE_GATE, exclude_unset=one is stated)
        for one in (stated, found)
    )
    yield from _differences("", given, expected, only_stated=True)
    yield from _differences("audits", stated.audits, found.audits)  # none may be left out
    for place, check in enumerate(stated.checks):
        if check.margin and check.status == ("met" if check.margin < 0 else "missed"):
            yield f"checks[{place}].status", check.status, "missed" if check.margin < 0 else "met"
    # A failure hides whether the run was complete.
    complete = (stated if found.verdict == "fail" else found).verdict != "incomplete"
    verdict = gate.verdict(stated.checks, complete)
    verdict = "fail" if (verdict, found.verdict) == ("pass", "fail") else verdict
    yield from _differences("verdict", stated.verdict, verdict)
    standing = found.performance.standing and STANDING[verdict]
    yield from _differences("performance.standing", stated.performance.standing, standing)
    may_be_comparable = stated.mlperf_comparable and (verdict, found.division) == ("pass", "closed")
    comparable = found.mlperf_comparable if verdict == found.verdict else may_be_comparable
    yield from _differences("mlperf_comparable", stated.mlperf_comparable, comparable)


def _differences(name: str, stated: Any, found: Any, only_stated: bool = False) -> Iterator[Difference]:
    """Compare two JSON values. `only_stated` passes over the keys that later releases have added."""
    if isinstance(stated, dict) and isinstance(found, dict):
        for key in stated if only_stated else stated | found:
            yield from _differences(f"{name}.{key}".lstrip("."), stated.get(key), found.get(key), only_stated)
    elif isinstance(stated, list) and isinstance(found, list) and len(stated) == len(found):
        for place, pair in enumerate(zip(stated, found, strict=True)):
            yield from _differences(f"{name}[{place}]", *pair, only_stated)
    elif isinstance(stated, float) and isinstance(found, float):
        if not math.isclose(stated, found, abs_tol=1e-12):  # another machine may add in another order
            yield name, stated, found
    elif stated != found:
        yield name, stated, found


# Each check, and the file or folder without which it has nothing to vouch for.
CHECKS: dict[str, tuple[Callable[[RunFolder], Iterator[str]], str]] = {
    "settings": (_settings, "run.json"),
    "outputs": (_outputs, "outputs"),
    "timings": (_timings, f"loadgen/performance/{SIGNATURES}"),
    "responses": (_responses, "loadgen/accuracy"),
    "scores": (_scores, "scores.json"),
    "stages": (_stages, STAGES),
    "audits": (_audits, "audit"),
    "result": (_result, "result.json"),
}

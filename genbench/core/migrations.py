"""Turns the records of earlier formats into today's as they are read. No other module knows those formats.

The files themselves are never changed.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from genbench.core.history import History
from genbench.core.limits import SERVER_LIMIT
from genbench.core.records import FORMAT_VERSION, Record, Sample, Scores
from genbench.core.result import Result

Fields = dict[str, Any]

FORMAT_1_FAMILIES = {"video": "wan", "image": "sdxl", "speech": "whisper"}
# Formats 1 and 2 knew a checker by the name of its class.
FORMAT_2_CHECKERS = {
    "VBench": "VBenchChecker",
    "WER": "WerChecker",
    "CLIP": "ClipChecker",
    "FID": "FidChecker",
    "alignment": "AlignmentChecker",
    "first frame": "FirstFrameChecker",
    "similarity": "MovementChecker",
}


def upgrade(fields: Fields, kind: type[Record]) -> Fields:
    """Return the fields of a record as today's format has them."""
    for version in range(fields.get("format_version", FORMAT_VERSION), FORMAT_VERSION):
        fields = STEPS.get((kind.__name__, version), dict)(fields)
    # A result keeps its number, which tells `verify` whether today's gate gave its verdict.
    renumbered = "format_version" in fields and kind is not Result
    return fields | {"format_version": FORMAT_VERSION} if renumbered else fields


def is_unnoted_interim(result: Result, history: History) -> bool:
    """Return whether a killed process wrote this result at its start. Format 1 noted no digest of those."""
    killed = (
        result.format_version == 1 and result.verdict == "incomplete" and not history.attempts[-1].stopped
    )
    return killed and (
        result.setup.attempts > 1 or not (result.performance.samples or result.accuracy.samples)
    )


def measurement_key(checker: str, identity: Mapping[str, str], sample: Sample, sha256: str | None) -> str:
    """Return the key under which formats 1 and 2 stored a measurement. A digest cannot be migrated."""
    reference = sample.reference
    described = {
        "index": sample.index,
        "text": sample.inputs.get("prompt", reference.get("text")),
        "group": sample.group,
        "dimensions": reference.get("dimensions", []),
        "style": reference.get("style"),
        "scene": reference.get("scene"),
        "seconds": sample.seconds,
    }
    subject = [FORMAT_2_CHECKERS.get(checker), identity, described, sha256]
    return hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()


def _run_1(run: Fields) -> Fields:
    family = {"family": FORMAT_1_FAMILIES[run["settings"]["workload"]]}
    named = "--baseline" in run["command"]
    return run | {
        "baseline": run["baseline"] if named else None,
        "shipped_baseline": None if named else run["baseline"],
        "profile": run["profile"] | family,
        "settings": run["settings"] | family,
        # Format 1 recorded this only in words.
        "mlperf_model": not any(one["text"].startswith("model:") for one in run["deviations"]),
    }


def _result_1(result: Fields) -> Fields:
    """Drop what format 1 wrote where it had no figure: intervals of no width, and Server's rates for one sample."""
    performance, accuracy = result["performance"], result["accuracy"]
    if result["scenario"] == "server" and performance["samples_per_s"] == 0:
        performance = {key: value for key, value in performance.items() if value != 0}
    intervals = {name: ends for name, ends in (accuracy.pop("intervals") or {}).items() if ends[0] < ends[1]}
    return result | {
        "performance": performance,
        "accuracy": accuracy | {"intervals": intervals} if intervals else accuracy,
    }


def _run_2(run: Fields) -> Fields:
    run, traffic = _with_baselines(run), dict(run["traffic"])
    bound = traffic.pop("latency_bound_s", None)
    stage = {
        "name": run["settings"]["workload"],
        "profile": {key: value for key, value in run.pop("profile").items() if key != "latency_bound_s"},
        "settings": _settings_2(run.pop("settings")),
        "scoring": run.pop("judging"),
        "target": run.pop("target"),
    }
    random_weights = run.pop("seeded", False)
    return run | {
        "stages": [stage],
        "traffic": traffic | {"limits": {SERVER_LIMIT: bound} if bound else {}},
        "random_weights": random_weights,
        "samples": [_sample_2(sample) for sample in run["samples"]],
    }


def _settings_2(settings: Fields) -> Fields:
    """For pixels, `openai` was the dialect of a user's own server. What a workflow did not show was only absent."""
    if settings.get("dialect") == "openai" and settings["workload"] != "speech":
        return settings | {"dialect": "generic"}
    absent = [name for name in ("steps", "guidance") if settings["generation"].get(name) is None]
    return settings | {"unknown": absent} if settings.get("workflow") and "steps" in absent else settings


def _sample_2(sample: Fields) -> Fields:
    def some(*names: str) -> Fields:
        return {name: sample[name] for name in names if sample.get(name) not in (None, [])}

    common = some("index", "group", "repeat_of")
    if sample.get("audio"):
        audio = {"files": sample["audio"], **some("sha256", "seconds", "start_s", "end_s")}
        return common | {"media": {"audio": audio}, "reference": some("text")}
    return common | {
        "inputs": {"prompt": sample["text"], **some("seed", "negative_prompt", "width", "height")},
        "media": {"image": {"files": [sample["image"]], **some("sha256")}} if sample.get("image") else {},
        "reference": some("dimensions", "style", "scene"),
    }


def _scores_2(scores: Fields) -> Fields:
    scores = _with_baselines(scores)
    scores["per_sample"] = scores.pop("tallies")
    return scores


def _suite_2(suite: Fields) -> Fields:
    for workload in (*suite["planned"], *suite["workloads"]):
        if workload["options"].get("weights") == "seeded":
            workload["options"]["weights"] = "random"
    return suite


def _with_baselines(record: Fields) -> Fields:
    """Return a copy in which the scores and the timings of its baselines are upgraded."""
    record = record | {
        key: upgrade(record[key], Scores) for key in ("baseline", "shipped_baseline") if record.get(key)
    }
    if record.get("origin"):
        origin = record["origin"] = dict(record["origin"])
        origin["sample_times"] = origin.pop("pace")
        settings = origin["facts"].get("setting", {})
        if "latency_bound_s" in settings:
            settings[SERVER_LIMIT] = settings.pop("latency_bound_s")
    return record


# By the name of the record's class, and the format that the step starts from.
STEPS: dict[tuple[str, int], Callable[[Fields], Fields]] = {
    ("Run", 1): _run_1,
    ("Result", 1): _result_1,
    ("Run", 2): _run_2,
    ("Scores", 2): _scores_2,
    ("Suite", 2): _suite_2,
}

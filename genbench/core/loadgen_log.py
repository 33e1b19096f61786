"""Reads the logs that LoadGen writes, without LoadGen."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DETAIL = "mlperf_log_detail.txt"
SUMMARY = "mlperf_log_summary.txt"
ACCURACY = "mlperf_log_accuracy.json"
USER_CONF = "user.conf"
PREFIX = ":::MLLOG "


def _entries(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the detail log's entries, passing over any line that was cut short."""
    with (folder / DETAIL).open(encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                entry = json.loads(line.removeprefix(PREFIX), strict=False)
            except ValueError:
                continue
            if isinstance(entry, dict) and isinstance(entry.get("key"), str) and "value" in entry:
                yield entry


def read(folder: Path) -> dict[str, Any]:
    """Return each key's last value in the detail log."""
    return {entry["key"]: entry["value"] for entry in _entries(folder)}


def errors(folder: Path) -> list[str]:
    found = (str(entry["value"]) for entry in _entries(folder) if entry.get("metadata", {}).get("is_error"))
    return list(dict.fromkeys(found))


def why_invalid(log: dict[str, Any]) -> str | None:
    """Say why LoadGen calls a timed test invalid, if it does."""
    if log.get("result_validity") == "VALID":
        return None
    faults = {
        "result_min_duration_met": "it ended too soon",
        "result_min_queries_met": "it had too few queries",
        "result_perf_constraints_met": "it missed the latency bound",
        "early_stopping_met": "it had too few queries to bound its tail latency",
    }
    return next((words for key, words in faults.items() if log.get(key) is False), f"see {SUMMARY}")


def logged(folder: Path) -> list[dict[str, Any]]:
    """Return the entries of the accuracy log."""
    return json.loads((folder / ACCURACY).read_bytes())


def responses(folder: Path) -> list[tuple[int, str]]:
    """Return each logged response's place in the pool and its data in hex, or raise ValueError.

    The data is a reply's token ids where the system gave them, and otherwise the output's sha256.
    """
    try:
        return [(int(one["qsl_idx"]), one["data"].lower()) for one in logged(folder)]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{ACCURACY} is not a list of responses") from error

"""Reads the detail log that LoadGen writes, without LoadGen."""

import json
from pathlib import Path
from typing import Any

DETAIL = "mlperf_log_detail.txt"
PREFIX = ":::MLLOG "


def read(folder: Path) -> dict[str, Any]:
    """Each key's last value. A line that was cut short is passed over."""
    values = {}
    with (folder / DETAIL).open(encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                entry = json.loads(line.removeprefix(PREFIX), strict=False)
                values[entry["key"]] = entry["value"]
            except (ValueError, KeyError, TypeError):
                continue
    return values

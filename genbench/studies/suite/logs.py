"""Keeps a plan's request logs in the suite's folder, so that `compare` has them on any machine.

Only the times, sizes and workloads are kept. A log's other columns may hold prompts and the names of users.
"""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from genbench.core import traffic
from genbench.core.errors import InputError
from genbench.core.store import write_whole
from genbench.core.traffic import RequestLog


def _place(root: Path, source: str) -> Path:
    return root / f"traffic-{hashlib.sha256(source.encode()).hexdigest()[:12]}.npz"


def keep(root: Path, source: str, log: RequestLog) -> None:
    start = log.start and log.start.isoformat()
    about = json.dumps({"name": log.name, "start": start, "span_s": log.span_s, "warnings": log.warnings})
    arrays: dict[str, Any] = {"about": about, "times_s": log.times_s, **log.sizes}
    if log.workloads is not None:
        names = {name: code for code, name in enumerate(set(log.workloads))}
        arrays |= {"names": list(names), "codes": np.fromiter(map(names.get, log.workloads), np.int32)}

    def write(scratch: Path) -> None:
        with scratch.open("wb") as file:
            np.savez_compressed(file, **arrays)

    write_whole(_place(root, source), write)


def read(root: Path, source: str) -> RequestLog:
    """Return the log that a workload's `traffic` names: the suite's copy, if it has one."""
    if not (path := _place(root, source)).is_file():
        return traffic.read(source)
    try:
        with np.load(path, allow_pickle=False) as kept:
            about = json.loads(str(kept["about"]))
            return RequestLog(
                name=about["name"],
                times_s=kept["times_s"],
                start=about["start"] and datetime.fromisoformat(about["start"]),
                span_s=about["span_s"],
                sizes={name: kept[name] for name in traffic.SIZES if name in kept},
                workloads=kept["names"].astype(object)[kept["codes"]] if "names" in kept else None,
                warnings=tuple(about["warnings"]),
            )
    except (OSError, ValueError, LookupError, EOFError, BadZipFile) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it, or give --traffic.") from None

"""Workloads turn samples into outputs. They know nothing of LoadGen or run folders."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from genbench.records import Settings

if TYPE_CHECKING:
    from genbench.models.base import Workload

# By import path: only the one in use is imported, and another process can find it.
WORKLOADS = {
    "video": "genbench.models.wan.family:Video",
    "image": "genbench.models.sdxl.family:Image",
    "speech": "genbench.models.whisper.family:Speech",
}


def create(settings: Settings) -> "Workload":
    return resolve_name(WORKLOADS[settings.workload])(settings)

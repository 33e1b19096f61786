"""Workloads turn samples into outputs. They know nothing of LoadGen or run folders."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from genbench.records import Settings

if TYPE_CHECKING:
    from genbench.workloads.base import Workload

# By import path: only the one in use is imported, and another process can find it.
WORKLOADS = {
    "video": "genbench.workloads.video:Video",
    "image": "genbench.workloads.image:Image",
    "speech": "genbench.workloads.speech:Speech",
}


def create(settings: Settings) -> "Workload":
    return resolve_name(WORKLOADS[settings.workload])(settings)

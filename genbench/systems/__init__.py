"""Systems are where samples execute: this process, several ranks, or a server."""

from genbench.systems.base import System
from genbench.systems.local import LocalSystem
from genbench.workloads.base import Workload


def create(workload: Workload) -> System:
    return LocalSystem(workload)

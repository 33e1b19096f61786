"""Runs a grid of settings against one baseline."""

from genbench.names import WorkloadName
from genbench.run.options import Limits, Options


def sweep(name: WorkloadName, options: Options, limits: Limits | None, json: bool) -> int:
    raise NotImplementedError

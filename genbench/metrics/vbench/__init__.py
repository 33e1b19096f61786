"""VBench's six dimensions as MLPerf scores them. Importing this does not import torch."""

from genbench.metrics.vbench.definitions import DIMENSIONS
from genbench.metrics.vbench.scoring import VBenchChecker, checker

__all__ = ["DIMENSIONS", "VBenchChecker", "checker"]

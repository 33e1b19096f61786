"""VBench's six dimensions as MLPerf scores them. Importing this does not import torch."""

from genbench.metrics.vbench.checker import VBenchChecker
from genbench.metrics.vbench.definitions import DIMENSIONS

__all__ = ["DIMENSIONS", "VBenchChecker"]

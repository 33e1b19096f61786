"""VBench's six dimensions as MLPerf scores them. Importing this does not import torch."""

from genbench.checkers.vbench.checker import VBenchChecker
from genbench.checkers.vbench.definitions import DIMENSIONS

__all__ = ["DIMENSIONS", "VBenchChecker"]

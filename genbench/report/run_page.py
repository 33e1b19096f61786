"""A run's report.html."""

from genbench.result import Result
from genbench.store import RunFolder


def write(folder: RunFolder, result: Result) -> None:
    pass

"""Percentiles as LoadGen defines them, and scores with their bootstrap intervals."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from genbench import metrics
from genbench.records import Tally
from genbench.result import Interval

RESAMPLES = 2000
RESAMPLES_AT_ONCE = 100
CONFIDENCE = 0.95
EARLY_STOPPING_RISK = 0.01
VBENCH_DIMENSIONS = metrics.METRICS["vbench"].parts


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[int(len(ordered) * share)]


def early_stopping(values: Sequence[float], share: float = 0.9) -> float | None:
    """A value that the true percentile is under with 99% confidence; None if there are too few to say."""
    from scipy.special import bdtr

    count = len(values)
    over = int((bdtr(np.arange(count), count, 1 - share) < EARLY_STOPPING_RISK).sum()) - 1
    return sorted(values)[count - over] if over > 0 else None


class Table:
    """The tallies of some samples. A score is computed for many resamples at once, from how often each occurs."""

    def __init__(self, tallies: Mapping[str, Tally], indices: Sequence[int]) -> None:
        columns = {
            name: np.array([tally.get(index, (0, 0)) for index in indices], float).reshape(-1, 2)
            for name, tally in tallies.items()
        }
        self.size = len(indices)
        measured = {name: column for name, column in columns.items() if column[:, 1].any()}
        for name in measured:
            metrics.find(name)
        self.columns: dict[str, np.ndarray] = {}  # in the order of METRICS
        self.parts: dict[str, list[str]] = {}
        for name, metric in metrics.METRICS.items():
            parts = [part for part in metric.parts if part in measured]
            if parts and (len(parts) < len(metric.parts)) == bool(metric.stands_in_for):
                self.columns[name], self.parts[name] = measured[parts[0]], parts
            elif name in measured and not metric.parts:
                self.columns[name] = measured[name]

    def resampled(self, name: str, counts: np.ndarray) -> np.ndarray:
        if name in self.parts:
            return 100 * np.mean([self.resampled(part, counts) for part in self.parts[name]], axis=0)
        amounts, weights = (counts @ self.columns[name]).T
        with np.errstate(invalid="ignore", divide="ignore"):
            return amounts / weights

    def score(self, name: str) -> float:
        return float(self.resampled(name, np.ones((1, self.size)))[0])


def bootstrap(groups: Sequence[str], statistic: Callable[[np.ndarray], np.ndarray]) -> Interval | None:
    """The 95% percentile interval over resamples that keep each group's size. None for a single sample."""
    if len(groups) < 2:
        return None
    random = np.random.RandomState(0)  # frozen across NumPy versions, so an interval can be recomputed
    members = [np.flatnonzero(np.array(groups) == group) for group in sorted(set(groups))]
    if all(len(places) == 1 for places in members):
        members = [np.arange(len(groups))]
    values = []
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        draws = np.hstack([random.choice(places, (RESAMPLES_AT_ONCE, len(places))) for places in members])
        values.append(statistic(np.stack([np.bincount(row, minlength=len(groups)) for row in draws])))
    resampled = np.concatenate(values)
    low, high = np.quantile(resampled[np.isfinite(resampled)], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def worst(name: str, tally: Tally) -> list[int]:
    """The samples of one score, worst first."""
    sign = 1 if metrics.find(name).higher_is_better else -1
    return sorted(tally, key=lambda index: (sign * tally[index][0] / (tally[index][1] or 1), index))

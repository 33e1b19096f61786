"""Percentiles as LoadGen defines them, and scores with their bootstrap intervals."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from genbench.core.result import Interval, Latency

RESAMPLES = 2000
RESAMPLES_AT_ONCE = 100
CONFIDENCE = 0.95
EARLY_STOPPING_RISK = 0.01
HUBER_BOUND, HUBER_STEPS = 3.0, 5  # median deviations, which are two standard deviations of normal values

# Given how often each sample occurs in each resample, it returns one value for each resample.
Statistic = Callable[[np.ndarray], np.ndarray]


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[int(len(ordered) * share)]


def statistic(values: Sequence[float] | np.ndarray, name: str) -> float:
    """Return the mean, the max or a percentile such as p99.9, as a limit names it."""
    array = np.asarray(values, float)
    if name in ("mean", "max"):
        return float(getattr(array, name)())
    place = int(len(array) * (float(name[1:]) / 100))
    return float(np.partition(array, place)[place])


def distribution(values: Sequence[float] | np.ndarray) -> Latency:
    """Return the statistics by which a result describes any of its times."""
    return Latency(**{name: statistic(values, name) for name in ("mean", "p50", "p90", "p95", "p99", "max")})


def covered(spans: Iterable[Sequence[float]]) -> float:
    """Return the time that lies in at least one of these pairs of a start and an end."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(map(tuple, spans)):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def early_stopping(values: Sequence[float], share: float = 0.9) -> float | None:
    """A value that the true percentile is under with 99% confidence; None if there are too few to say."""
    from scipy.special import bdtr

    count = len(values)
    over = int((bdtr(np.arange(count), count, 1 - share) < EARLY_STOPPING_RISK).sum()) - 1
    return sorted(values)[count - over] if over > 0 else None


def reach(influence: np.ndarray, risk: float, clusters: Sequence[int] | None = None) -> float:
    """How far an estimate may be off, to one side and at that risk, by Student's t. A cluster counts as one sample."""
    influence = _by_cluster(influence, clusters)
    if (count := len(influence)) < 2:
        return math.inf
    if not (squares := np.square(influence)).any():
        return 0.0
    # Satterthwaite's degrees of freedom: few where a few samples make most of the spread, and `count` for normal ones.
    freedom = min(count - 1, 3 / np.square(squares / squares.sum()).sum())
    return student(freedom, risk) * standard_error(influence)


def student(freedom: float, risk: float) -> float:
    """Return the value that Student's t is over with that risk."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - risk))


def _by_cluster(values: np.ndarray, clusters: Sequence[int] | None) -> np.ndarray:
    return values if clusters is None else np.bincount(np.unique(clusters, return_inverse=True)[1], values)


def movement(after: np.ndarray, before: np.ndarray) -> float:
    """Return how far the typical value moved from the others' move, over the spread between values; at most 1."""
    moves = after - before
    typical = float(np.median(np.abs(moves - np.median(moves)))) if len(moves) else 0
    return typical and typical / max(float(before.std()), typical)


def standard_error(influence: np.ndarray, clusters: Sequence[int] | None = None) -> float:
    """Return an estimate's standard error, from each sample's influence on it. A cluster counts as one sample."""
    pulls = _by_cluster(influence, clusters)
    return math.sqrt(len(pulls) / (len(pulls) - 1) * np.square(pulls).sum()) if len(pulls) > 1 else math.inf


def robust_mean(values: np.ndarray, least_spread: float) -> tuple[float, np.ndarray]:
    """Return Huber's mean, which a few far values cannot sway, and each value's influence on it."""
    centre = float(np.median(values))
    bound = max(HUBER_BOUND * float(np.median(np.abs(values - centre))), least_spread)
    for _ in range(HUBER_STEPS):
        centre += float(np.clip(values - centre, -bound, bound).mean())
    inside = max(1, int((np.abs(values - centre) <= bound).sum()))
    return centre, np.clip(values - centre, -bound, bound) / inside


def bootstrap(
    groups: Sequence[str], statistic: Statistic, clusters: Sequence[int] | None = None
) -> Interval | None:
    """Return the 95% percentile interval of one statistic, or None for a single sample."""
    return bootstrap_each(groups, [statistic], clusters)[0]


def bootstrap_each(
    groups: Sequence[str], statistics: Sequence[Statistic], clusters: Sequence[int] | None = None
) -> list[Interval | None]:
    """Return each statistic's interval, over the same resamples, which keep each group's size.

    The samples of one cluster, such as the repeats of a prompt, are drawn together.
    """
    labels, spread = np.array(groups), None
    if clusters is not None and len(set(clusters)) < len(clusters):
        _, first, spread = np.unique(clusters, return_index=True, return_inverse=True)
        labels = labels[first]
    if len(labels) < 2 or not statistics:
        return [None] * len(statistics)
    random = np.random.RandomState(0)  # frozen across NumPy versions, so an interval can be recomputed
    members = [np.flatnonzero(labels == group) for group in np.unique(labels)]
    if len(members) == len(labels):
        members = [np.arange(len(labels))]
    counts, values = np.empty((RESAMPLES_AT_ONCE, len(labels)), np.int32), []
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        for places in members:
            draws = random.randint(len(places), size=(RESAMPLES_AT_ONCE, len(places)), dtype=np.int32)
            for row, drawn in zip(counts, draws, strict=True):
                row[places] = np.bincount(drawn, minlength=len(places))
        values.append([one(counts if spread is None else counts[:, spread]) for one in statistics])
    ends = [
        np.quantile(row[np.isfinite(row)], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        for row in np.hstack(values)
    ]
    return [(float(low), float(high)) for low, high in ends]

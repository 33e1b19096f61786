"""The Fréchet distance from a stream of features to a reference Gaussian, and each sample's part in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Gaussian:
    mean: np.ndarray
    covariance: np.ndarray


def shares(chunks: Callable[[], Iterable[np.ndarray]], reference: Gaussian) -> np.ndarray:
    """For each row of the chunks, the distance plus the row's centred influence on it.

    Their mean is the distance, and the mean of a resample is, to first order, that resample's distance.
    `chunks` is called twice, and must give at least two rows in all.
    """
    own = _fit(chunks(), len(reference.mean))
    offset = own.mean - reference.mean

    # With the reference's covariance as R R', the eigenvalues of R' C R are those of the two covariances'
    # product. That form is symmetric, so its roots are real even where either covariance is singular.
    variances, axes = _spectrum(reference.covariance)
    root = axes * np.sqrt(variances)
    products, axes = _spectrum(root.T @ own.covariance @ root)
    traces = own.covariance.trace() + reference.covariance.trace()
    distance = max(0.0, offset @ offset + traces - 2 * np.sqrt(products).sum())

    # The distance's gradient in C is I - T, where T = factor factor' carries C to the reference's covariance.
    factor = root @ axes / products**0.25
    parts = []
    for chunk in chunks():
        centred = chunk - own.mean
        parts.append(2 * centred @ offset + (centred**2).sum(axis=1) - ((centred @ factor) ** 2).sum(axis=1))
    influence = np.concatenate(parts)
    return distance + (influence - influence.mean())


def _fit(chunks: Iterable[np.ndarray], width: int) -> Gaussian:
    """Merge each chunk's own moments, which loses no digits to a large mean."""
    count, mean, scatter = 0, np.zeros(width), np.zeros((width, width))
    for chunk in chunks:
        centre = chunk.mean(axis=0, dtype=np.float64)
        centred, step = chunk - centre, centre - mean
        share = len(chunk) / (count + len(chunk))
        scatter += centred.T @ centred
        scatter += np.outer(step, step * count * share)
        mean += step * share
        count += len(chunk)
    return Gaussian(mean, scatter / (count - 1))


def _spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues that stand above rounding error, and their vectors as columns."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > values.max(initial=0) * len(values) * np.finfo(np.float64).eps
    return values[kept], vectors[:, kept]

"""Whether outputs match their own prompts better than chance. Importing this does not import torch."""

import math

import numpy as np

MIN_PROMPTS = 8
TIE = 2e-4  # cosines closer than this differ only by rounding
BLOCK = 256  # rows or columns of the table of cosines that are in memory at once
Z_99 = 2.326  # a normal variable is below this 99% of the time


def shares(outputs: np.ndarray, prompts: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return, for each output, the share of the other prompts that its own prompt beats. Ties count half.

    `outputs` and `prompts` are rows of embeddings, and `own` gives each output's row in `prompts`.
    """
    # Each prompt is measured from its median over the outputs, so being close to all of them wins nothing.
    medians = np.concatenate([np.median(block @ outputs.T, axis=1) for block in _blocks(prompts)])
    wins = []
    for block, columns in zip(_blocks(outputs), _blocks(own), strict=True):
        cosines = block @ prompts.T - medians
        margins = np.take_along_axis(cosines, columns[:, None], axis=1) - cosines
        wins.append((margins > TIE).sum(axis=1) - (margins < -TIE).sum(axis=1))
    return 0.5 + np.concatenate(wins) / (2 * (len(prompts) - 1))


def chance_limit(count: int) -> float:
    """Return the mean share that shuffled outputs of `count` distinct prompts stay under 99% of the time."""
    # A share is then uniform on `count` steps from 0 to 1. Dividing its variance by count - 1, not count,
    # allows for the dependence within a permutation. Ties and repeats of a prompt only narrow the spread.
    variance = (count + 1) / (12 * (count - 1))
    return 0.5 + Z_99 * math.sqrt(variance / (count - 1))


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(BLOCK, len(rows), BLOCK))

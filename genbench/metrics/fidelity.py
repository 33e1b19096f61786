"""How close raw pixels are to the stock pipeline's."""

import math

import numpy as np

IDENTICAL_DB = 100.0  # in place of infinity, which JSON cannot hold


def psnr_db(pixels: np.ndarray, stock: np.ndarray) -> float:
    if pixels.shape != stock.shape:
        return 0.0
    error = float(np.mean(np.square(pixels.astype(np.float32) - stock)))
    return min(IDENTICAL_DB, 10 * math.log10(255**2 / error)) if error else IDENTICAL_DB

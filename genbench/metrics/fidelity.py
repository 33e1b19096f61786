"""How close raw pixels are to the stock pipeline's."""

import numpy as np

IDENTICAL_DB = 100.0  # in place of infinity, which JSON cannot hold


def psnr_db(pixels: np.ndarray, stock: np.ndarray) -> float:
    """Return the PSNR of two uint8 arrays, or 0 if their shapes differ."""
    import torch
    from torchmetrics.functional.image import peak_signal_noise_ratio

    if pixels.shape != stock.shape:
        return 0.0
    pair = (torch.from_numpy(array.astype(np.float32)) for array in (pixels, stock))
    return min(IDENTICAL_DB, float(peak_signal_noise_ratio(*pair, data_range=255.0)))

"""How close raw pixels are to the stock pipeline's."""

import numpy as np

IDENTICAL_DB = 100.0  # in place of infinity, which JSON cannot hold
CHUNK_VALUES = 1 << 22  # that are in floating point at once


def psnr_db(pixels: np.ndarray, stock: np.ndarray) -> float:
    """Return the PSNR of two uint8 arrays, or 0 if their shapes differ."""
    import torch
    from torchmetrics.image import PeakSignalNoiseRatio

    if pixels.shape != stock.shape:
        return 0.0
    psnr = PeakSignalNoiseRatio(data_range=255.0, sync_on_compute=False)  # a rank compares its own pixels
    pair = (pixels.ravel(), stock.ravel())
    for start in range(0, pixels.size, CHUNK_VALUES):
        psnr.update(
            *(torch.from_numpy(values[start : start + CHUNK_VALUES].astype(np.float32)) for values in pair)
        )
    return min(IDENTICAL_DB, float(psnr.compute()))

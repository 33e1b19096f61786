import math

import numpy as np
import pytest

from genbench.metrics.fidelity import IDENTICAL_DB, psnr_db


def test_psnr_does_not_wrap_around_and_is_finite():
    dark = np.full((3, 8, 8, 3), 10, np.uint8)
    assert psnr_db(dark, dark + 20) == pytest.approx(20 * math.log10(255 / 20), abs=1e-4)
    assert psnr_db(dark[::-1], dark) == IDENTICAL_DB
    assert psnr_db(dark, dark[1:]) == 0

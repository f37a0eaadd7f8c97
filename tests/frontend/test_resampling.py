import math
from fractions import Fraction

import numpy as np
import pytest
import soxr

from mpitrain.frontend.resampling import resample


@pytest.mark.parametrize("ratio", ["9/10", "11/10", "1/2", "2", "1037/1000", "441/160"])
@pytest.mark.parametrize("count", [3, 400, 32240])
def test_resampling_equals_soxr(ratio, count):
    ratio = Fraction(ratio)
    noise = np.random.default_rng(0).uniform(-1, 1, math.ceil((count + 1) * ratio)).astype("f4")
    # soxr cuts off its filter's ringing before the first sample, so it is given the silence there.
    p, q = ratio.as_integer_ratio()
    expected = soxr.resample(np.pad(noise, 200 * p), p, q)[200 * q :][:count]
    np.testing.assert_allclose(resample(noise, ratio, count), expected, atol=2e-5)

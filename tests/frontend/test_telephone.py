import io

import numpy as np
import pytest
import soundfile

from mpitrain.frontend import telephone


@pytest.mark.parametrize(("law", "subtype"), [(telephone.MU_LAW, "ULAW"), (telephone.A_LAW, "ALAW")])
def test_every_16_bit_value_is_quantised_as_libsndfile_does(law, subtype):
    values, file = np.arange(-32767, 32768).astype("i2"), io.BytesIO()
    soundfile.write(file, values, 8000, subtype, format="WAV")
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0]
    np.testing.assert_array_equal(
        telephone.companded(values / np.float32(32768), *telephone.LAWS[law]), expected
    )


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
@pytest.mark.parametrize("hertz", [150, 300, 1010, 3400])
def test_a_tone_keeps_butterworths_gain_and_gets_the_codecs_noise(rate, hertz):
    line = telephone.Line.drawn(np.array((telephone.A_LAW, 4, 300, 3400, -20), telephone.LINE)[()])
    tone = np.sin(2 * np.pi * hertz * np.arange(2 * rate) / rate).astype("f4")
    heard = telephone.transmit(tone, rate, line)
    powers = np.square(np.abs(np.fft.rfft(heard[rate // 2 :][:rate])) * 2 / rate)
    at, low, high = np.tan(np.pi * np.array([hertz, 300, 3400]) / 8000)
    assert len(heard) == len(tone)
    assert powers[hertz] == pytest.approx(1 / (1 + ((at - low * high / at) / (high - low)) ** 8), rel=0.02)
    assert 34 < 10 * np.log10(powers[hertz] / np.delete(powers, hertz).sum()) < 44

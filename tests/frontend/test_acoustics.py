import numpy as np
import pytest

from mpitrain.frontend import acoustics


@pytest.mark.parametrize(("length", "taps"), [(500, 900), (4096, 41), (20_001, 9000)])
def test_reverberation_is_the_convolution_aligned_on_the_direct_sound(length, taps):
    rng = np.random.default_rng(0)
    samples, response = rng.normal(0, 0.1, length).astype("f4"), rng.normal(0, 0.1, taps).astype("f4")
    response[40] = -2
    expected = np.convolve(samples, response)[40 : 40 + length]
    expected *= np.linalg.norm(samples) / np.linalg.norm(expected)
    np.testing.assert_allclose(acoustics.reverberate(samples, response), expected, atol=1e-5)


def test_generated_rooms_have_the_stated_reverberation_times():
    times = []
    for seed in range(40):
        room = acoustics.generate_room(16000, np.random.default_rng(seed))
        assert np.abs(room).argmax() == 0 and 0.099 < np.square(room[1:]).sum() < 3.17
        # Schroeder's backward integral, from -5 to -25 dB.
        remaining = np.cumsum(np.square(room[:0:-1], dtype=float))[::-1]
        level = 10 * np.log10(remaining / remaining[0])
        times.append(3 * np.count_nonzero((level < -5) & (level > -25)) / 16000)
    assert 0.08 < min(times) < 0.2 and 0.6 < max(times) < 0.75


def test_generated_noises_have_unit_power_and_differ_in_colour():
    noises = np.array([acoustics.generate_noise(8000, 16000, np.random.default_rng(n)) for n in range(20)])
    np.testing.assert_allclose(np.square(noises).mean(axis=1), 1, rtol=1e-4)
    high = np.square(np.diff(noises)).mean(axis=1)
    assert high.min() < 0.05 and high.max() > 0.5


@pytest.mark.parametrize("length", [1, 4, 5, 23])
@pytest.mark.parametrize("shift", [0, 1, 4])
def test_a_loop_is_the_rolled_recording_repeated(shift, length):
    samples = np.arange(5, dtype="f4")
    expected = np.resize(np.roll(samples, shift), length)
    np.testing.assert_array_equal(acoustics.looped(samples, shift, length), expected)

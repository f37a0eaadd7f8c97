import json

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from mpitrain.heads import dev
from mpitrain.job.comm import Comm
from tests.heads.pairs import LIMITS, UNEVEN, loss, measure, voices
from tests.launch import python


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in LIMITS.items():
        monkeypatch.setattr(dev, name, value)


@pytest.mark.parametrize(("sizes", "error"), [([60] + [3] * 80, 1e-9), ([4] * 400, 0.01), (UNEVEN, 0.01)])
def test_a_small_set_has_all_pairs_and_a_sample_estimates_them(sizes, error):
    labels, originals, x = voices(sizes)
    a, b = np.nonzero(originals[:, None] < originals)
    scores, same = (x @ x.T)[a, b], labels[a] == labels[b]
    false_alarms, hits, _ = roc_curve(same, scores)
    total, eer, _ = measure(Comm(), labels, originals, x)
    assert total == pytest.approx(loss(scores, same), rel=error)
    assert eer == pytest.approx(np.maximum(false_alarms, 1 - hits).min(), abs=0.007)


@pytest.mark.parametrize("speakers", [2, 500])
def test_ten_times_the_utterances_take_at_most_twelve_times_the_scores(speakers):
    few, many = (measure(Comm(), *voices([count // speakers] * speakers))[2] for count in (1000, 10_000))
    assert many <= 12 * few


def test_three_ranks_divide_the_sample_and_find_the_bits_of_one():
    *expected, scored = measure(Comm(), *voices(UNEVEN))
    results = json.loads(python("-m", "tests.heads.pairs", ranks=3).stdout)
    assert [result[:2] for result in results] == [expected] * 3
    shares = [result[2] for result in results]
    assert sum(shares) == scored and max(shares) < 0.4 * scored

import itertools

import numpy as np
import pytest
from pydantic import ValidationError

from mpitrain.config.sampling import SamplingConfig
from mpitrain.config.schema import Config
from mpitrain.strategies.importance.probe import estimate_variances
from mpitrain.strategies.importance.proposal import effective_sample_size, rates_for, variances
from mpitrain.strategies.importance.table import ScoreTable


def rates(scores, **settings):
    return rates_for(
        np.array(scores, float), np.full(len(scores), 1 / len(scores)), SamplingConfig(**settings)
    )


def test_smoothing_is_relative_to_the_mean_and_a_missing_score_gets_the_mean():
    u = np.array([1, 3, 8, 4, 4]) + 0.5 * 4
    np.testing.assert_allclose(rates([1, 3, 8, np.nan, np.inf], smoothing=0.5), u / u.mean())


def test_draws_are_uniform_with_too_few_scores_or_no_gradient():
    scores = [1, 5, *[np.nan] * 18]
    assert np.ptp(rates(scores, min_fresh=0.1)) > 0
    for found in rates(scores, min_fresh=0.11), rates([0, 0, np.nan]), rates([np.nan] * 3, min_fresh=0):
        assert (found == 1).all()


def test_the_cap_holds_on_both_sides_and_leaves_the_rest_in_proportion():
    scores = np.array([0, 0, 30, 40, 50, 60, 70, 80, 90, 1e4])
    found = rates(scores, smoothing=1e-9, max_weight=3)
    np.testing.assert_allclose([found.min(), found.max(), found.mean()], [1 / 3, 3, 1])
    np.testing.assert_allclose(found[2:-1] / scores[2:-1], found[2] / scores[2], rtol=1e-6)


def test_effective_sample_size_counts_the_utterances_that_share_the_draws():
    assert effective_sample_size(np.array([0.5, 0.5, 0, 0, 0])) == pytest.approx(0.4)


def test_variances_are_those_of_the_weighted_draws():
    random = np.random.default_rng(0)
    gradients, in_use = random.normal(0.3, 1, (6, 4)), rates(random.uniform(0, 5, 6))
    squares, mean = np.square(gradients).sum(1), gradients.mean(0)

    def trace(u):
        return np.trace(np.cov((gradients * (u.mean() / u)[:, None]).T, aweights=u, ddof=0))

    expected = [trace(u) for u in (np.ones(6), np.sqrt(squares), in_use)]
    np.testing.assert_allclose(variances(squares, in_use, mean @ mean), expected)

    def estimate(order):
        tasks = [list(order[:3]), list(order[3:])]
        results = [(rows, squares[rows], np.square(gradients[rows].sum(0)).sum()) for rows in tasks]
        return estimate_variances(results, in_use)

    gradients += 2  # So that no estimate of |μ|² is cut off at 0.
    squares = np.square(gradients).sum(1)
    estimates = [estimate(order).uniform for order in itertools.permutations(range(6))]
    assert np.mean(estimates) == pytest.approx(trace(np.ones(6)))


def test_the_table_forgets_old_scores_and_those_that_are_not_finite():
    table = ScoreTable(5, 10, {})
    assert table.add([(5, [0, 1], [4.0, 9.0]), (10, [2, 3], [16.0, 25.0])]) == []
    assert table.add([(15, [3, 4], [np.inf, np.nan])]) == [3, 4]
    np.testing.assert_array_equal(table.fresh(15), [2, 3, 4, np.nan, np.nan])
    np.testing.assert_array_equal(
        ScoreTable(5, 10, table.arrays()).fresh(16), [np.nan, np.nan, 4, np.nan, np.nan]
    )


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ({"parallel": {"strategy": "sasgd"}}, "parallel.strategy"),
        ({"loss": {"multiclass": {"weight": 0}, "dplda": {"weight": 1}}}, "loss.multiclass.weight"),
        ({"loss": {"dplda": {"weight": 1}}, "batch": {"per_speaker": None}}, "batch.per_speaker"),
        ({"optim": {"lr_scale": {"frames": 0, "segment": 0, "multiclass": 0}}}, "optim.lr_scale"),
        ({"sampling": {"kind": "uniform", "scorers": 1}}, "sampling.scorers"),
        ({"sampling": {"kind": "importance", "scorers": 1, "interval": 9, "max_age": 8}}, "sampling.max_age"),
    ],
)
def test_what_cannot_work_is_refused(sections, named):
    with pytest.raises(ValidationError, match=named):
        Config(run_dir="run", data={"train": "train"}, **{"sampling": {"kind": "importance"}} | sections)

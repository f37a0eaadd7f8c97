import math

import numpy as np
import pytest
from pytest import approx

from mpitrain.optim.parameters import Slot
from mpitrain.strategies.asynchronous.traffic import staleness_bins
from tests.strategies.asynchronous.toy import Toy, by_worker, config


def staleness(updates):
    return [value for update in updates for value in update.staleness]


# Worker 0 pushes (2, -1) and worker 1 (4, 0), in the order 0, 0, 1, so with staleness 0, 0 and 2.
# m is (0.2, 0.1), then (0.38, 0.19), then (0.742, 0.171).
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("asgd", [1 - 0.2 - 0.2 - 0.4, 1 + 0.1 + 0.1]),
        ("sasgd", [1 - 0.2 - 0.2 - 0.4 / 3, 1 + 0.1 + 0.1]),
        ("fasgd", [1 - 0.2 / 0.201 - 0.2 / 0.381 - 0.4 / (3 * 0.743), 1 + 0.1 / 0.101 + 0.1 / 0.191]),
    ],
)
def test_rules_give_the_values_worked_out_by_hand(rule, expected):
    toy = Toy(config(rule), by_worker([2, -1], [4, 0]), start=[1, 1], order=[0, 0, 1])
    assert staleness(toy.run(3)) == [0, 0, 2]
    assert toy.values == approx(expected, rel=1e-5)


def test_softsync_shares_the_rate_and_scales_each_gradient_by_its_own_staleness():
    toy = Toy(config("sasgd", softsync=2), by_worker([1], [2], [4], [8], [16]), order=[0, 1, 4, 0])
    assert [update.staleness for update in toy.run(2)] == [[0, 0], [1, 0]]
    assert toy.values == approx([-0.05 * (1 + 2) - 0.05 * (16 / 2 + 1)])


def test_asgd_with_n_1_is_sgd_on_the_mean_gradient():
    random = np.random.default_rng(0)
    inputs, targets = random.normal(size=(5, 21, 4, 3)), random.normal(size=(5, 21, 4))

    def gradient(worker, turn, x):
        return inputs[worker, turn].T @ (inputs[worker, turn] @ x - targets[worker, turn])

    settings = config(softsync=1, simulate={"workers": 5, "spread": 1})
    toy = Toy(settings, lambda job, x: gradient(job.worker, job.turn, x), start=[1, 2, 3])
    assert set(staleness(toy.run(20))) == {0}
    x = np.array([1.0, 2, 3])
    for turn in range(1, 21):
        x -= 0.1 * np.mean([gradient(worker, turn, x) for worker in range(5)], axis=0)
    assert toy.values == approx(x, abs=1e-5)


def test_a_gradient_is_clipped_then_decays_then_takes_its_groups_rate():
    optim = {"clip": 1, "weight_decay": 0.5, "lr_scale": {"segment": 2, "dplda": 0}}
    slots = [Slot("frames.x", (1,)), Slot("segment.x", (1,), decays=False), Slot("dplda.x", (1,))]
    toy = Toy(config(optim=optim), by_worker([3, 4, 100]), start=[2, 2, 2], order=[0], slots=slots)
    assert toy.run(1)[0].grad_norm == 5
    assert toy.values == approx([2 - 0.1 * (0.6 + 1), 2 - 0.2 * 0.8, 2])


def test_statistics_move_a_tenth_towards_the_mean_whatever_the_rule_and_rate():
    slots = [Slot("frames.mean", (1,), "statistic")]
    toy = Toy(config("fasgd", softsync=1), by_worker([10], [30]), start=[10], order=[0, 1], slots=slots)
    toy.run(1, rate=7)
    assert toy.values == approx([11])


def test_a_skipped_fetch_keeps_the_parameters_and_their_clock():
    toy = Toy(config("sasgd", fetch_every=3), lambda _, x: x, start=[6], order=[0] * 5)
    assert staleness(toy.run(5)) == [0, 1, 2, 0, 1]
    assert [x.item() for _, x in toy.seen] == approx([6, 6, 6, 4.9, 4.9])
    assert (toy.server.traffic.moved, toy.server.traffic.saved) == (4 * (2 + 5), 4 * 3)


def test_a_skipped_push_applies_the_last_gradient_again_with_its_own_staleness():
    toy = Toy(config("sasgd", push_every=2), lambda job, _: [10 * job.turn], order=[0] * 4)
    assert staleness(toy.run(4)) == [0, 1, 0, 1]
    assert toy.values == approx([-(1 + 1 / 2 + 3 + 3 / 2)])
    assert (toy.server.traffic.moved, toy.server.traffic.saved) == (4 * (4 + 2), 4 * 2)


def test_first_transfers_are_never_skipped():
    toy = Toy(config(push_cost=1e9, fetch_cost=1e9), by_worker([1], [2]), order=[0, 0, 1, 1])
    toy.run(4)
    assert toy.server.traffic.events == {"fetched": 2, "pushed": 2, "not fetched": 3, "not pushed": 2}


def test_costs_skip_with_the_papers_probability():
    # mean(m) settles at 0.0099, so the probabilities are 1 / (1 + 3) and 1 / (1 + 1).
    slots = [Slot("frames.x", (2,)), Slot("frames.mean", (1,), "statistic")]
    settings = config(fetch_cost=0.03, push_cost=0.01)
    toy = Toy(settings, lambda *_: [-0.0198, 0, 50], start=[0, 0, 0], slots=slots)
    toy.run(3000)
    assert toy.server.traffic.events["fetched"] / 3000 == approx(0.25, abs=0.025)
    assert toy.server.traffic.events["pushed"] / 3000 == approx(0.5, abs=0.03)


def test_a_gradient_past_the_bound_is_dropped_and_its_worker_fetches():
    toy = Toy(config(max_staleness=1), by_worker([1], [100]), order=[0, 0, 1, 0, 1])
    updates = toy.run(4)
    assert [update.arrivals for update in updates] == [[0], [0], [1, 0], [1]]
    assert staleness(updates) == [0, 0, 0, 1]
    assert toy.values == approx([-10.3])


@pytest.mark.parametrize("skips", [{}, {"fetch_every": 9, "push_every": 7}, {"softsync": 3, "push_cost": 1}])
def test_the_bound_holds_and_no_batch_is_used_twice(skips):
    toy = Toy(config(max_staleness=3, simulate={"workers": 8, "spread": 1}, **skips), lambda *_: [1])
    applied = staleness(toy.run(200))
    toy.server.restart(11)
    applied += staleness(toy.run(200))
    assert max(applied) == 3
    assert toy.server.traffic.events["dropped"]
    assert len({(job.worker, job.turn) for job, _ in toy.seen}) == len(toy.seen)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing_and_is_never_applied_again(bad):
    settings = config("fasgd", softsync=1, push_every=5, fetch_every=5)
    toy = Toy(settings, lambda job, _: [bad if job[:2] == (1, 1) else 1], order=[0, 1, 0, 1])
    assert [job.worker for job in toy.run(1)[0].non_finite] == [1]
    assert toy.values == [0]
    assert not toy.run(1)[0].non_finite
    assert toy.values == approx([-0.05 / (2 * 0.101) - 0.05 / 0.191])


def test_the_log_has_the_histogram_and_the_bytes():
    assert staleness_bins({2: 5, 4: 1, 7: 2, 16: 1}) == [
        ("2", 5),
        ("3", 0),
        ("4-7", 3),
        ("8-15", 0),
        ("16-31", 1),
    ]
    assert staleness_bins({0: 2}) == [("0", 2)]
    assert staleness_bins({3: 2}) == [("3", 2)]
    toy = Toy(config(fetch_every=2), lambda _, x: x, start=np.zeros(2**18), order=[0] * 4)
    toy.run(4)
    text = " ".join(str(toy.server.traffic).split())
    assert "mean 0.5, most 1. 0 2 50.0%" in text
    assert "6.0 MiB moved, 2.0 MiB saved" in text

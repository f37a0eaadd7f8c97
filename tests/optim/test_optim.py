import keras
import numpy as np
import pytest

from mpitrain.config.schema import MulticlassConfig, OptimConfig
from mpitrain.optim import rules, schedules
from mpitrain.optim.parameters import CHUNK, Layout, Slot


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"momentum": 0, "weight_decay": 0}, lambda: keras.optimizers.SGD(0.1)),
        ({"nesterov": False, "weight_decay": 0}, lambda: keras.optimizers.SGD(0.1, 0.9)),
        ({"weight_decay": 0.01}, lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True)),
        ({"name": "adamw", "weight_decay": 0.01}, lambda: keras.optimizers.AdamW(0.1, 0.01, epsilon=1e-9)),
    ],
)
def test_updates_equal_those_of_keras(ours, theirs):
    config, optimiser, random = OptimConfig(**ours), theirs(), np.random.default_rng(0)
    layout = Layout([Slot("frames.w", (CHUNK + 5,))])
    values = random.normal(size=layout.size).astype("f")
    variable, moments = keras.Variable(values.copy()), [0 * values for _ in rules.MOMENTS[config.name]]
    for count in range(1, 5):
        gradient = (random.uniform(0.5, 2, layout.size) * random.choice([-1, 1], layout.size)).astype("f")
        coupled = config.weight_decay * variable.numpy() if config.name == "sgd" else 0
        optimiser.apply([gradient / 2 + coupled], [variable])
        rules.update(config, layout.chunks, values, moments, gradient, rate=0.1, factor=0.5, count=count)
    np.testing.assert_allclose(values, variable.numpy(), atol=2e-5)


def test_groups_have_their_own_rates_and_statistics_follow_the_batch():
    config = OptimConfig(momentum=0, weight_decay=0, lr_scale={"frames": 0, "segment": 2})
    kinds = {
        "frames.w": "trained",
        "frames.mean": "statistic",
        "segment.w": "trained",
        "segment.mean": "statistic",
    }
    layout = Layout([*(Slot(name, (), kind) for name, kind in kinds.items()), Slot("dplda.k", ())])
    values, gradient = np.ones(5, "f"), np.array([7, 7, 3, 11, 4], "f")
    assert sum(rules.squared_norms(config, layout.chunks, gradient)) == 25
    rules.update(config, layout.chunks, values, [np.zeros(5, "f")], gradient, rate=0.1, factor=1, count=1)
    np.testing.assert_allclose(values, [1, 1, 0.4, 2, 0.6], rtol=1e-6)
    gradient[3] = np.inf
    assert np.isnan(sum(rules.squared_norms(config, layout.chunks, gradient)))


@pytest.mark.parametrize(("clip", "norm", "factor"), [(2, 8, 0.25), (2, 1, 1), (None, 8, 1), (2, 0, 1)])
def test_clipping(clip, norm, factor):
    assert rules.clipping_factor(OptimConfig(clip=clip), norm) == factor


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1]),
        ("plateau", [1, 1, 1]),
        ("exponential", [0.1, 0.01, 0.01]),
        ("cosine", [0.505, 0.01, 0.01]),
        ("inverse_time", [1 / 6.5, 1 / 11, 1 / 21]),
        ("halving", [0.5, 0.25, 1 / 16]),
    ],
)
def test_schedules(schedule, rates):
    config = OptimConfig(schedule=schedule, lr=1, final_lr=0.01, warmup=0.1, decay=0.1, halve_every=40)
    found = [schedules.learning_rate(config, step, 100) for step in (1, 10, 55, 100, 200)]
    assert found == pytest.approx([0.1, 1, *rates])


def test_the_margin_rises_between_its_marks():
    config = MulticlassConfig(margin=0.2, margin_ramp=(0.1, 0.3))
    assert [schedules.margin(config, step, 100) for step in (1, 10, 20, 30, 99)] == pytest.approx(
        [0, 0, 0.1, 0.2, 0.2]
    )
    assert schedules.margin(MulticlassConfig(margin=0.5, margin_ramp=(0, 0)), 1, 100) == 0.5

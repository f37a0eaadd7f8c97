"""Mistakes that are found before any features are computed, and settings that are warned of."""

from pathlib import Path

import keras
import pytest

from mpitrain.audio.synth import write_corpus
from mpitrain.config.load import load_config
from mpitrain.config.schema import ModelConfig
from mpitrain.errors import InputError
from mpitrain.models.network import Network
from mpitrain.optim.parameters import Layout, Slot
from mpitrain.training.preflight import warn_of_settings
from tests.training.running import train


class Penalised(keras.layers.Layer):
    def call(self, x, training=False):
        if training:
            self.add_loss(keras.ops.sum(x))
        return x


def network_with(*layers):
    return lambda bins: keras.Sequential(
        [keras.Input((None, bins)), keras.layers.GlobalAveragePooling1D(), *(make() for make in layers)]
    )


def dense(**options):
    return lambda: keras.layers.Dense(4, **options)


plain, penalised = network_with(dense()), network_with(dense(), Penalised)
regularised = network_with(dense(kernel_regularizer="l2"))
active = network_with(dense(activity_regularizer="l2"))
constrained = network_with(dense(kernel_constraint="non_neg"))
OWN = "model.name=tests.training.test_preflight:"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    return write_corpus(folder, speakers=4, utterances=1, test_speakers=1, seconds=(0.3, 0.3))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("batch.frames=5", "needs 15 frames"),
        ("batch.size=10", "a batch needs 5"),
        ("data.dev=nowhere", "nowhere"),
        ("loss.dplda.init=nowhere", "nowhere"),
        ("data.base_vectors=[nowhere.ark]", "nowhere.ark"),
        ("augment.noise={probability: 1, source: nowhere}", "nowhere"),
        ("model.name=no.such:module", "cannot import"),
    ],
)
def test_a_mistake_is_found_before_features_are_computed(config, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train("batch.size=8", f"data.cache_dir={tmp_path}", setting, config=config)
    assert not list(tmp_path.iterdir()) and not Path(config.parent, "run").exists()


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ([], []),
        ([OWN + "plain", "model.width=null"], []),
        ([OWN + "plain"], ["model.width has no effect"]),
        ([OWN + "regularised", "model.width=null"], ["weight regularisers"]),
        ([OWN + "active", "model.width=null"], ["add_loss"]),
        ([OWN + "penalised", "model.width=null"], ["add_loss"]),
        ([OWN + "constrained", "model.width=null"], ["constraints"]),
        (["batch.size=2"], ["Raise batch.size to 8", "no nontarget pair"]),
        (["model.start=identity"], []),
        (["model.start=identity", "model.name=ecapa"], ["model.start has no effect"]),
        (["batch.group=2"], ["Raise batch.group"]),
        (["batch.group=2", "model.embedding_layer=1"], []),
        (["optim.lr_scale={frames: 0, segment: 0}"], []),
        (["optim.lr_scale={frames: 0, segment: 0, multiclass: 0}"], ["nothing can learn"]),
    ],
)
def test_futile_settings_are_warned_of(config, caplog, settings, warnings):
    loaded = load_config(config, ["model.width=8", *settings])
    warn_of_settings(loaded, Network(loaded.model, 8), Layout([Slot("multiclass.kernel", (2, 2))]))
    assert len(caplog.messages) == len(warnings)
    assert all(part in message for part, message in zip(warnings, caplog.messages, strict=True))


def two_taps(bins):
    layers = keras.layers.Conv1D(6, 2), keras.layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((None, bins)), *layers])


def test_a_users_network_gets_its_true_size_and_shortest_input():
    network = Network(ModelConfig(name="tests.training.test_preflight:two_taps"), 8)
    assert (network.dim, network.context) == (6, 2)

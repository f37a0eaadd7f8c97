"""N ranks compute the step of one rank: to rounding, and with batch.group to the bit.

Starting ranks is slow, so each test runs all its cases under one mpirun.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.launch import python

ONE_STEP = ["train.steps=1", "optim.weight_decay=0", "optim.clip=null"]
"""After this step, SGD's momentum is the gradient."""
SHARDED = "parallel.strategy=sharded"
XLA = "train.kernels=xla"
AAM = ["loss.multiclass.kind=aam", "loss.multiclass.subcentres=2"]
OTHER_NETWORKS = {"ecapa": 16, "resnet50": 2, "campplus": 4, "redimnet2_b0": 4}
AS_IN_TRAINING = {"XLA_FLAGS": ""}
"""The optimised code is what must give the same bits."""


@pytest.fixture
def run(folder):
    def run_cases(cases):
        (folder / "cases.json").write_text(json.dumps(cases))
        most = max(ranks for ranks, _ in cases.values())
        python(
            Path(__file__).with_name("steps_on_ranks.py"), folder, ranks=most, timeout=600, env=AS_IN_TRAINING
        )
        return {name: dict(np.load(folder / f"{name}.npz")) for name in cases}

    return run_cases


def assert_same_step(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found["outcomes"][:, :3], expected["outcomes"][:, :3], rtol=2e-5)
    norm = expected["outcomes"][0, 3]
    assert norm > 0.1
    for name in expected.keys() - {"outcomes"}:
        size = np.linalg.norm(expected[name])
        # A bias before batch norm has no gradient, so small arrays are held to a share of the whole.
        assert np.linalg.norm(found[name] - expected[name]) <= tolerance * max(size, 0.1 * norm), name


def assert_same_bits(found, expected):
    assert np.isfinite(expected["outcomes"]).all()
    assert [name for name in expected if found[name].tobytes() != expected[name].tobytes()] == []


def test_one_step_on_uneven_and_empty_slices_is_that_of_one_rank(run):
    few = [*ONE_STEP, "batch.size=4", "model.embedding_layer=1", *AAM]
    results = run(
        {f"root{ranks}": (ranks, ONE_STEP) for ranks in (1, 3)}
        | {"sharded3": (3, [*ONE_STEP, SHARDED]), "xla2": (2, [*ONE_STEP, XLA])}
        | {"few1": (1, few), "few5": (5, few), "few_sharded_apart5": (5, [*few, SHARDED])}
        | {"tiles3": (3, [*ONE_STEP, SHARDED])}
    )
    for name, found in results.items():
        assert_same_step(found, results["few1" if name.startswith("few") else "root1"])


def test_with_groups_30_steps_are_the_same_bits_on_any_ranks_and_in_any_residency(run, folder):
    grouped = ["batch.size=24", "batch.group=4", "batch.shortest=16", "augment.specaugment.probability=0.5"]
    long, dev = [*grouped, "train.steps=30"], f"data.dev={folder / 'train'}"
    strategies = {"root": ["train.precision=bfloat16"], "sharded": [SHARDED, "optim.name=adamw", *AAM]}
    wide = "model.width=128", "batch.frames=80"
    tiles = [*grouped, *strategies["sharded"], "batch.size=12", "train.steps=3", dev]
    halves = [*tiles, "train.precision=bfloat16"]
    others = {"root": (4, "host"), "sharded": (3, "device")}
    results = run(
        {
            f"{strategy}{ranks}": (ranks, [*long, dev, *settings, f"data.residency={residency}"])
            for strategy, settings in strategies.items()
            for ranks, residency in [(1, "stream"), others[strategy]]
        }
        | {"one": (1, [*grouped, *ONE_STEP]), "other": (2, [*grouped, *ONE_STEP, SHARDED])}
        | {name: (ranks, [*grouped, *ONE_STEP, *wide]) for name, ranks in [("wide", 1), ("wide_apart", 3)]}
        | {"tiles": (1, tiles), "tiles_apart": (4, tiles)}
        | {"tiles_halves": (1, halves), "tiles_halves_apart": (4, halves)}
        | {name: (ranks, [*long, *strategies["sharded"], XLA]) for name, ranks in [("xla", 1), ("gpus", 3)]}
    )
    for strategy, (ranks, _) in others.items():
        assert len(set(results[f"{strategy}1"]["outcomes"][:, 0])) == 30
        assert_same_bits(results[f"{strategy}{ranks}"], results[f"{strategy}1"])
    assert_same_step(results["other"], results["one"])
    for one in "wide", "tiles", "tiles_halves":
        assert_same_bits(results[f"{one}_apart"], results[one])
    assert_same_bits(results["gpus"], results["xla"])


@pytest.mark.slow
def test_the_xla_kernels_keep_both_promises_with_and_without_an_overlap(run):
    grouped = [XLA, "batch.size=12", "batch.group=4", "train.steps=3"]
    results = run(
        {"one": (1, grouped), "near": (2, grouped), "apart": (2, grouped), "idle_gpus": (4, grouped)}
        | {"whole": (1, ONE_STEP), "whole_apart": (2, [*ONE_STEP, XLA])}
    )
    for name in "near", "apart", "idle_gpus":
        assert_same_bits(results[name], results["one"])
    assert_same_step(results["whole_apart"], results["whole"])


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("ecapa", "resnet50", "redimnet2_b0")),
        "campplus",
    ],
)
def test_the_other_networks_keep_both_promises(run, name):
    model = [f"model.name={name}", f"model.width={OTHER_NETWORKS[name]}", "batch.size=18"]
    whole, grouped = [*model, *ONE_STEP], [*model, "batch.group=6", "train.steps=3"]
    results = run({"a": (1, whole), "apart": (2, whole), "c": (1, grouped), "d": (2, grouped)})
    assert_same_step(results["apart"], results["a"], 2e-3)
    assert_same_bits(results["d"], results["c"])

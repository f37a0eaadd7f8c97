import json

import numpy as np
import pytest
import soundfile
import soxr
from scipy.spatial.distance import cosine

import mpitrain
from mpitrain.frontend.record import FrontEnd
from mpitrain.inference.folder import read_model
from tests.inference.stored import assert_close, make_model
from tests.launch import python
from tests.scoring.samples import command, command_json


@pytest.fixture(scope="module")
def model(xvector):
    return mpitrain.load(xvector, method="cosine")


@pytest.fixture(scope="module")
def files(voices):
    return sorted((voices / "wav").rglob("*.wav"))[::10]


def test_samples_in_any_form_embed_as_their_file_does(model, files):
    expected, (samples, rate) = model.embed(files[0]), soundfile.read(files[0], dtype="int16")
    assert isinstance(model, mpitrain.Model) and (expected.shape, expected.dtype) == (
        (model.dim,),
        np.float32,
    )
    floats = samples / 32768
    for same in str(files[0]), samples, floats, floats[None], np.column_stack([floats, floats[::-1]]):
        assert_close(model.embed(same), expected)
    assert_close(model.embed(soxr.resample(floats, rate, 44100), 44100), expected, 0.02)
    assert np.isfinite([model.embed(floats[:400]), model.embed(np.zeros(8000))]).all()


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (np.zeros(399), "shorter than a frame"),
        (np.zeros(0), "shorter than a frame"),
        (np.full(8000, np.nan), "NaN"),
        (np.full(8000, 3000.0), "Scale floats"),
        (np.zeros((2, 8000)), "shape"),
        (np.zeros(8000, np.uint8), "uint8"),
        ("nowhere.wav", "nowhere.wav"),
        (__file__, "test_model.py"),
    ],
)
def test_what_is_no_audio_is_refused(model, audio, message):
    with pytest.raises(mpitrain.InputError, match=message):
        model.embed(audio)


def test_scores_of_files_and_of_embeddings(model, xvector, files, tmp_path, capsys):
    a, b = model.embed(files[0]), model.embed(files[1])
    mean = read_model(xvector).weights["embedding.mean"]
    expected = 1 - cosine(a - mean, b - mean)
    assert [model.score(a, b), model.score(files[0], b)] == pytest.approx([expected] * 2, abs=1e-6)
    (tmp_path / "calibration").write_text(json.dumps({"format": 1, "weights": [3], "offset": -1}))
    options = "--method", "cosine", "--calibration", tmp_path / "calibration"
    result = command_json(capsys, "verify", xvector, *files[:2], *options)
    assert result["score"] == pytest.approx(3 * expected - 1, abs=1e-5)
    assert command_json(capsys, "verify", xvector, *files[:2])["method"] == "dplda"


def test_verify_needs_no_mpi_and_tensorflow_stays_quiet(xvector, files):
    script = "import sys; sys.modules['mpi4py'] = None; from mpitrain.cli.main import main; main()"
    result = python("-c", script, "verify", xvector, *files[:2], "--json")
    assert json.loads(result.stdout)["score"] == pytest.approx(
        mpitrain.load(xvector).score(*files[:2]), abs=1e-4
    )
    assert result.stderr == ""


def test_verify_and_export_explain_the_models_that_they_cannot_use(files, tmp_path):
    base = {"base.mean": np.zeros(3), "base.scale": np.array(1), "base.offset": np.array(0)}
    piggyback = make_model(
        tmp_path / "a", extra=base | {"dplda.alpha": np.array(1), "dplda.beta": np.array(1)}
    )
    external = make_model(tmp_path / "b", frontend=FrontEnd(external_dim=13))
    for folder, message in (piggyback, "base vectors cannot be computed"), (external, "takes features only"):
        for words in ("verify", folder, *files[:2]), ("export", folder, tmp_path / "x.onnx"):
            with pytest.raises(mpitrain.InputError, match=message):
                command(*words)
    with pytest.raises(mpitrain.InputError, match="piggyback"):
        mpitrain.load(piggyback).score(*files[:2])

import json
import os
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
import tensorflow as tf

import mpitrain
from mpitrain.errors import Failure, InputError
from mpitrain.frontend import compute
from mpitrain.inference import export
from mpitrain.inference.folder import read_model
from mpitrain.kaldi.archive import read_vectors
from tests.inference.stored import CUSTOM, assert_close, make_model
from tests.scoring.samples import command

VAD = {"enabled": True, "threshold": 0, "mean_scale": 1}
KALDI = {"kind": "mfcc", "bins": 30, "high_hz": 7600, "snip_edges": False, "normalise": "sliding", "vad": VAD}


def serve(path):
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda waveform: session.run(["embedding"], {"waveform": waveform})[0]
    loaded = tf.saved_model.load(path)
    return lambda waveform: loaded.embed(waveform)["embedding"].numpy()


@pytest.mark.parametrize(
    ("name", "features", "target"),
    [
        ("xvector", {}, "model.onnx"),
        ("xvector", KALDI, "model.onnx"),
        ("ecapa", {"normalise": "level"}, "model.onnx"),
        ("resnet34", {"bins": 24, "normalise": "global", "vad": VAD}, "model.onnx"),
        ("campplus", {"bins": 20, "mel_floor": 128, "vad": VAD}, "model.onnx"),
        ("resnet50", {"bins": 24}, "model.onnx"),
        ("ecapa_speechbrain", {"kind": "speechbrain"}, "model.onnx"),
        (CUSTOM, {"normalise": "none", "vad": VAD}, "model.onnx"),
        ("xvector", KALDI, "saved"),
    ],
)
def test_an_export_gives_extracts_embeddings_alone_and_in_a_batch(
    shallow, voices, tmp_path, name, features, target
):
    model = make_model(tmp_path / "model", name, **features)
    command("export", model, tmp_path / target, "--allow-code")
    files = sorted((voices / "wav").rglob("*.wav"))[::20]
    (tmp_path / "wav.scp").write_text("".join(f"{file.stem} {file}\n" for file in files))
    command("extract", model, tmp_path, tmp_path / "out", "--allow-code")
    run, waveforms = serve(tmp_path / target), [soundfile.read(file, dtype="float32")[0] for file in files]
    expected = read_vectors(tmp_path / "out/xvector.scp")[1]
    assert np.abs(expected[0] - expected[1]).max() > 1e-2 * np.abs(expected).max()
    assert_close(np.concatenate([run(waveform[None]) for waveform in waveforms]), expected, 1e-3)
    batch = np.stack([waveform[:15000] for waveform in waveforms])
    assert_close(run(batch), np.concatenate([run(row[None]) for row in batch]), 1e-4)
    if target == "model.onnx":
        notes = onnxruntime.InferenceSession(tmp_path / target).get_modelmeta().custom_metadata_map
        mean = read_model(model, allow_code=True).weights["embedding.mean"]
        assert (notes["sample_rate"], json.loads(notes["embedding_mean"])) == ("16000", mean.tolist())
    else:
        assert set(export._claim_saved_model(tmp_path / target, model).replaces) == set(
            os.listdir(tmp_path / target)
        )


def test_an_export_that_differs_is_not_written(xvector, tmp_path, monkeypatch):
    command("export", xvector, tmp_path / "model.onnx")
    last = (tmp_path / "model.onnx").read_bytes()
    right = compute.waveform_to_features
    monkeypatch.setattr(compute, "waveform_to_features", lambda frontend, x: right(frontend, x[:, 800:]))
    with pytest.raises(Failure, match="not written.*differs from the original"):
        command("export", xvector, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == last


def test_onnxruntime_is_imported_with_its_telemetry_off(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError):
        export._to_onnx({}, None, {})
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_a_folder_with_other_files_is_not_replaced(xvector):
    with pytest.raises(InputError, match="no SavedModel"):
        command("export", xvector, xvector)
    assert mpitrain.load(xvector).dim == 16

"""A model from waveform to embedding, as one ONNX file or one SavedModel."""

import importlib.util
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.errors import Failure, InputError
from mpitrain.files import SCRATCH_NAMES, write_atomically
from mpitrain.inference.folder import StoredModel, read_model
from mpitrain.inference.model import Model
from mpitrain.output import Output, claim_file, claim_folder

OPSET = 18
"""With an earlier one, tf2onnx moves transposes through ECAPA's means and breaks the graph."""
TOLERANCE = 1e-3
"""Of the largest difference to the original, relative to the embedding's largest value."""
CHECKS = (1, 3.1), (3, 1.37), (2, 0.1)
"""The batch sizes and seconds that an export is checked at. The last is shorter than a network's context."""

Run = Callable[[np.ndarray], np.ndarray]


def export_model(source: Path, target: Path, allow_code: bool = False) -> float:
    """Write ONNX if `target` ends in .onnx, and else a SavedModel. Returns the check's largest error."""
    stored = read_model(source, allow_code)
    stored.refuse_piggyback(source, "export")
    if target.suffix.lower() != ".onnx":
        output = _claim_saved_model(target, source)
        model = Model(source, allow_code=allow_code)
        return _to_saved_model(_module(stored), stored, model, output)
    target = claim_file(target, "an ONNX model", _is_export, [source])
    if not all(importlib.util.find_spec(name) for name in ("tf2onnx", "onnxruntime")):
        raise InputError(
            f"{target}: ONNX needs tf2onnx and onnxruntime. Run `pip install 'mpitrain[export]'`."
        )
    model = Model(source, allow_code=allow_code)
    return _to_onnx(_module(stored), stored, model, target)


def _is_export(path: Path) -> bool:
    """Both formats are protocol buffers, which spell out these names."""
    content = path.read_bytes()
    return b"\x0eembedding_mean" in content and b"\x08waveform" in content


def _claim_saved_model(target: Path, source: Path) -> Output:
    def is_ours(path: Path) -> bool:
        own_files = all(file.name.startswith("variables.") for file in path.glob("*"))
        return own_files and _is_export(target / "saved_model.pb")

    names = dict.fromkeys(("assets", "variables", "fingerprint.pb", "saved_model.pb"), is_ours)
    others = any(not path.match(SCRATCH_NAMES) for path in target.glob("*"))
    if target.is_file() or (others and not (target / "saved_model.pb").exists()):
        raise InputError(f"{target}: it exists and is no SavedModel. Use a new folder, or FILE.onnx.")
    return claim_folder(target, names, [source])


def _module(stored: StoredModel) -> Any:
    import tensorflow as tf

    from mpitrain.frontend.compute import waveform_to_features
    from mpitrain.models.network import Network

    frontend = stored.frontend
    network = Network(stored.model, frontend.dim)

    def embed_features(features: tf.Tensor, lengths: tf.Tensor, padded: bool) -> tf.Tensor:
        # As in extraction, what is shorter than the network's context is repeated to that length.
        rows, frames = tf.shape(features)[0], tf.shape(features)[1]
        times = tf.range(tf.maximum(frames, network.context))[None]
        places = times - times // lengths[:, None] * lengths[:, None] + tf.range(rows)[:, None] * frames
        filled = tf.gather(tf.reshape(features, [-1, frontend.dim]), places)
        lengths = tf.maximum(lengths, network.context)
        if padded:
            filled *= tf.cast(times < lengths[:, None], tf.float32)[:, :, None]
        weights = {name: tf.constant(array) for name, array in stored.weights.items()}
        return network.embed(weights, filled, lengths if padded else None)

    def embed_row(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        features, length = row
        return embed_features(features[None, :length], length[None], padded=False)[0]

    def embed(waveform: tf.Tensor) -> dict[str, tf.Tensor]:
        features, lengths = waveform_to_features(frontend, waveform)
        ragged = frontend.settings.vad.enabled
        if ragged and not network.masks:
            embedding = tf.map_fn(embed_row, (features, lengths), fn_output_signature=tf.float32)
        else:
            embedding = embed_features(features, lengths, padded=ragged)
        return {"embedding": tf.reshape(embedding, [-1, network.dim])}

    module = tf.Module()
    module.embed = tf.function(embed, [tf.TensorSpec([None, None], tf.float32, "waveform")], autograph=False)
    return module


def _to_onnx(module: Any, stored: StoredModel, model: Model, target: Path) -> float:
    # Otherwise onnxruntime reports its use to Microsoft, and keeps a device id in the user's home.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnx
    import onnxruntime
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    onnxruntime.set_default_logger_severity(4)
    try:
        proto, _ = tf2onnx.convert.from_function(module.embed, module.embed.input_signature, opset=OPSET)
        for value, names in (proto.graph.input[0], ["batch", "samples"]), (proto.graph.output[0], ["batch"]):
            for dimension, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
                dimension.dim_param = name
        mean = json.dumps(stored.weights["embedding.mean"].tolist())
        onnx.helper.set_model_props(proto, {"sample_rate": str(model.sample_rate), "embedding_mean": mean})
        content = proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # The two libraries share no error class, and users' networks have any op.
        cause = " ".join(str(error).split())[:400]
        raise Failure(
            f"{target}: the model does not convert to ONNX ({cause}). Export a SavedModel."
        ) from None
    difference = _compare(
        lambda waveform: session.run(["embedding"], {"waveform": waveform})[0], model, target
    )
    write_atomically(target, content)
    return difference


def _to_saved_model(module: Any, stored: StoredModel, model: Model, output: Output) -> float:
    import tensorflow as tf

    module.sample_rate = tf.Variable(model.sample_rate, trainable=False)
    module.embedding_mean = tf.Variable(stored.weights["embedding.mean"], trainable=False)
    with output.publishing() as scratch:
        try:
            tf.saved_model.save(module, str(scratch), signatures=module.embed)
        except tf.errors.OpError as error:  # A full disk arrives as the error that also means no memory.
            cause = error.message.partition("[Op:")[0].rpartition("; ")[2].splitlines()[0].strip()
            raise Failure(f"{output.folder}: not written: {cause}. Check the disk, then try again.") from None
        loaded = tf.saved_model.load(str(scratch))
        serve = loaded.signatures["serving_default"]
        return _compare(lambda waveform: serve(waveform=waveform)["embedding"].numpy(), model, output.folder)


def check_waveforms(rows: int, seconds: float, rate: int) -> np.ndarray:
    """Noisy harmonic tones. The rows' pauses differ, so that a VAD makes their lengths differ too."""
    random = np.random.default_rng(0)
    times = np.arange(int(seconds * rate)) / rate
    pitch = random.uniform(100, 250, (rows, 1)) * (times + 0.01 * np.sin(9 * times))
    tones = sum(np.sin(2 * np.pi * harmonic * pitch) / harmonic for harmonic in range(1, 9))
    sounding = (times < 0.3) | (times > 0.5 + 0.2 * np.arange(rows)[:, None])
    noise = random.standard_normal((rows, len(times)))
    return (sounding * (0.1 * tones + 0.01 * noise) + 3e-5 * noise).astype(np.float32)


def _compare(run: Run, model: Model, target: Path) -> float:
    """Against `Model.embed`, which takes another path through both the front end and the batching."""
    worst = 0.0
    for rows, seconds in CHECKS:
        waveforms = check_waveforms(rows, seconds, model.sample_rate)
        expected = np.stack([model.embed(waveform) for waveform in waveforms])
        try:
            difference = float(np.abs(run(waveforms) - expected).max() / np.abs(expected).max())
            cause = f"differs from the original by {difference:.1e}"
        except Exception as error:  # As in `_to_onnx`.
            difference, cause = np.inf, f"fails ({' '.join(str(error).split())[:400]})"
        if not difference <= TOLERANCE:
            raise Failure(f"{target}: not written. On a batch of {rows} × {seconds} s, the export {cause}.")
        worst = max(worst, difference)
    return worst

"""Kaldi's `plda` file: y = transform · (x − mean) has within-speaker covariance I, and between diag(psi)."""

import re
import struct
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import write_atomically
from mpitrain.kaldi.matrices import parse_binary_header, read_header, read_rows
from mpitrain.kaldi.streams import Stream, open_file, reading
from mpitrain.kaldi.tables import StrPath

_OPENING = re.compile(rb"(\0B)?<Plda> ")


def _read_parts(stream: Stream) -> list[np.ndarray]:
    if not (opening := _OPENING.match(stream.read(0, 16))):
        raise InputError(f"{stream.name}: it does not start with <Plda>. Give a Kaldi PLDA model.")
    position, parts = opening.end(), []
    for _ in range(3):
        if opening[1]:
            header = parse_binary_header(stream, position, stream.read(position, 20), 0)
        else:
            header = read_header(stream, position)
        with np.errstate(all="ignore"):
            parts.append(read_rows(stream, header, 0, header.rows).astype(np.float64))
        position = header.end
    if not stream.read(position, 32).lstrip().startswith(b"</Plda>"):
        raise InputError(f"{stream.name}: the closing </Plda> is missing. Copy the file again.")
    return parts


def read_plda(path: StrPath) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean [d], transform [k, d] and psi [k] of a binary or text model, in float64."""
    with reading(path), open_file(path) as stream:
        mean, transform, psi = _read_parts(stream)
    if not transform.size or mean.shape != (1, transform.shape[1]) or psi.shape != (1, len(transform)):
        raise InputError(
            f"{path}: a mean of {mean.size}, a transform of {len(transform)} × {transform.shape[1]} and a "
            f"psi of {psi.size} do not fit together. Train the model again."
        )
    if not all(np.isfinite(part).all() for part in (mean, transform, psi)) or (psi < 0).any():
        raise InputError(f"{path}: it holds NaN, infinity or a negative variance. Train the model again.")
    return mean[0], transform, psi[0]


def write_plda(path: StrPath, mean: np.ndarray, transform: np.ndarray, psi: np.ndarray) -> None:
    def part(token: bytes, values: np.ndarray) -> bytes:
        sizes = b"".join(struct.pack("<bi", 4, size) for size in values.shape)
        return token + sizes + values.astype("<f8").tobytes()

    body = part(b"DV ", mean) + part(b"DM ", transform) + part(b"DV ", psi)
    write_atomically(Path(path), b"\0B<Plda> " + body + b"</Plda> ")

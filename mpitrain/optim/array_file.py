"""Writes the safetensors format a piece at a time. The library needs all arrays in memory at once."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from mpitrain.job.activity import activity
from mpitrain.optim.parameters import Arrays, Pieces

CHUNK = 16 << 20


def _header(arrays: Arrays) -> bytes:
    entries, end = {}, 0
    for name, array in arrays.items():
        dtype, start = array.dtype, end
        end += dtype.itemsize * math.prod(array.shape)
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        entries[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _content(arrays: Arrays) -> Iterator[bytes | memoryview]:
    # The widest types come first, so that every array is aligned.
    ordered = dict(sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))
    yield _header(ordered)
    for array in ordered.values():
        for part in array.parts if isinstance(array, Pieces) else [array]:
            content = np.ascontiguousarray(part, part.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
            yield from (content[start : start + CHUNK].data for start in range(0, len(content), CHUNK))


def write_arrays(file: BinaryIO, arrays: Arrays) -> str:
    """Returns the file's SHA-256."""
    digest = hashlib.sha256()
    for chunk in _content(arrays):
        file.write(chunk)
        digest.update(chunk)
        activity.beat()
    return digest.hexdigest()

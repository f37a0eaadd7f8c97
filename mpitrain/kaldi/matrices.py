"""One matrix or vector in Kaldi's binary, compressed and text forms."""

import re
import struct
from typing import NamedTuple

import numpy as np

from mpitrain.errors import InputError
from mpitrain.kaldi.streams import Stream
from mpitrain.kaldi.tables import shorten

MAX_VALUES = 2**28
"""The most values in one matrix: nine hours of 80 bins."""
MAX_TEXT = 2**26
"""The most bytes of one matrix in text form."""

_VALUE_TYPES: dict[bytes, np.dtype] = {
    b"FM": np.dtype("<f4"),
    b"DM": np.dtype("<f8"),
    b"FV": np.dtype("<f4"),
    b"DV": np.dtype("<f8"),
    b"CM": np.dtype("u1"),
    b"CM2": np.dtype("<u2"),
    b"CM3": np.dtype("u1"),
}
_MATRIX, _VECTOR, _COMPRESSED = struct.Struct("<bibi"), struct.Struct("<bi"), struct.Struct("<ffii")
_NOT_NUMERIC = re.compile(rb"[^-+.0-9a-zA-Z\s]")
_WRITE_AGAIN = "Write the archive and its scp file again."


class Header(NamedTuple):
    """A vector is one row here. A text entry has no header, so `values` holds its parsed numbers."""

    token: bytes
    rows: int
    columns: int
    is_vector: bool
    body: int
    end: int
    minimum: float = 0.0
    range: float = 0.0
    values: np.ndarray | None = None


def damaged(stream: Stream, offset: int, cause: str, fix: str = _WRITE_AGAIN) -> InputError:
    return InputError(f"{stream.name}:{offset}: {cause}. {fix}")


def read_header(stream: Stream, offset: int) -> Header:
    """Describe the object that an scp offset points at, having checked that the file holds all of it."""
    head = stream.read(offset, 22)
    if head.startswith(b"\0B"):
        return parse_binary_header(stream, offset, head, 2)
    if not head:
        raise damaged(stream, offset, f"the file ends before this offset, at {stream.size:,} bytes")
    if head.lstrip().startswith(b"["):
        return _read_text(stream, offset, offset + head.index(b"[") + 1)
    raise damaged(stream, offset, "no matrix or vector starts here, so the offset or the file is wrong")


def parse_binary_header(stream: Stream, offset: int, head: bytes, skip: int) -> Header:
    """`head` holds the bytes from `offset` on; the token starts `skip` bytes in."""
    space = head.find(b" ", skip, skip + 4)
    token = head[skip:space] if space > 0 else b""
    if token not in _VALUE_TYPES:
        if head[skip : skip + 1] == b"\4":
            cause = "this is an integer vector, such as an alignment"
        else:
            cause = f"unknown type {shorten(head[skip : skip + 4].decode('latin-1'))}"
        raise damaged(stream, offset, cause, "Give an archive of float matrices or vectors.")
    is_vector = token in (b"FV", b"DV")
    layout = _VECTOR if is_vector else _COMPRESSED if token.startswith(b"C") else _MATRIX
    if len(head) < space + 1 + layout.size:
        raise damaged(stream, offset, "the file is truncated inside this header")
    fields = layout.unpack_from(head, space + 1)
    minimum = spread = 0.0
    if layout is _COMPRESSED:
        minimum, spread, rows, columns = fields
    elif fields[0] != 4 or fields[-2] != 4:
        raise damaged(stream, offset, "the header is damaged")
    else:
        rows, columns = 1 if is_vector else fields[1], fields[-1]
    if (
        rows < 0
        or columns < 0
        or max(rows, 1) * columns > MAX_VALUES
        or (not is_vector and rows > columns == 0)
    ):
        raise damaged(
            stream, offset, f"the header claims {rows:,} × {columns:,} values; the limit is {MAX_VALUES:,}"
        )
    body = offset + space + 1 + layout.size
    end = body + rows * columns * _VALUE_TYPES[token].itemsize
    if token == b"CM":
        # For an empty matrix Kaldi writes its whole header struct, which is one integer longer.
        end += 8 * columns if columns else 4
    if end > stream.size:
        cause = f"the file is truncated: {rows:,} × {columns:,} values need {end - stream.size:,} more bytes"
        raise damaged(stream, offset, cause)
    return Header(token, rows, columns, is_vector, body, end, minimum, spread)


def _read_text(stream: Stream, offset: int, body: int) -> Header:
    text = bytearray()
    while True:
        block = stream.read(body + len(text), min(max(4096, len(text)), 2**20))
        if not block:
            raise damaged(stream, offset, "the file is truncated: the closing ']' is missing")
        stop = _NOT_NUMERIC.search(block)
        text += block[: stop.start()] if stop else block
        if stop and stop[0] != b"]":
            raise damaged(stream, offset, f"{shorten(stop[0].decode('latin-1'))} stands among the numbers")
        if len(text) > MAX_TEXT:
            raise damaged(stream, offset, f"more than {MAX_TEXT:,} bytes of text", "Store it in binary.")
        if stop:
            break
    lines = [line for line in text.decode().splitlines() if line.strip()]
    try:
        values = np.loadtxt(lines, ndmin=2, comments=None) if lines else np.zeros((0, 0))
    except ValueError:
        cause = "the rows differ in length, or hold something that is not a number"
        raise damaged(stream, offset, cause) from None
    # Kaldi starts a matrix's first row on a new line, and writes a vector on one.
    is_vector = len(lines) == 1 and b"\n" not in text
    return Header(b"", len(values), values.shape[1], is_vector, body, body + len(text) + 1, values=values)


def read_rows(stream: Stream, header: Header, start: int, stop: int) -> np.ndarray:
    """Rows [start, stop), in the precision that they were stored in. The result may be read-only."""
    if header.values is not None:
        return header.values[start:stop]
    if stop <= start or not header.columns:
        return np.zeros((max(stop - start, 0), header.columns), np.float32)
    if header.token == b"CM":
        return _read_by_column(stream, header, start, stop)
    value_type = _VALUE_TYPES[header.token]
    row_bytes = header.columns * value_type.itemsize
    data = stream.read(header.body + start * row_bytes, (stop - start) * row_bytes)
    values = np.frombuffer(data, value_type).reshape(stop - start, header.columns)
    if value_type.kind == "f":
        return values
    with np.errstate(all="ignore"):
        step = np.float32(header.range * (1 / np.iinfo(value_type).max))
        return np.float32(header.minimum) + values * step


_RAMP = np.arange(129, dtype=np.float32)


def _read_by_column(stream: Stream, header: Header, start: int, stop: int) -> np.ndarray:
    """`CM`: a byte is interpolated between its column's quantiles, which are at 0, 64, 192 and 255."""
    rows, columns, count = header.rows, header.columns, stop - start
    first = header.body + 8 * columns + start
    # Unless that skips several pages per column, one long read beats a short one for each column.
    if rows - count < 8192:
        data, stride = stream.read(first, (columns - 1) * rows + count), rows
    else:
        data, stride = b"".join(stream.read(first + n * rows, count) for n in range(columns)), count
    codes = np.ndarray((count, columns), np.uint8, data, strides=(1, stride))
    stored = np.frombuffer(stream.read(header.body, 8 * columns), "<u2").reshape(columns, 4)
    result = np.empty((count, columns), np.float32)
    # The operations and their order are Kaldi's, so that the bits are too.
    with np.errstate(all="ignore"):
        quantiles = np.float32(header.minimum) + np.float32(header.range) * np.float32(1 / 65535) * stored
        for left in range(0, columns, 1024):
            part = slice(left, left + 1024)
            p0, p25, p75, p100 = quantiles[part].T[:, :, None]
            table = np.empty((len(p0), 256), np.float32)
            table[:, :65] = p0 + (p25 - p0) * (_RAMP[:65] / 64)
            table[:, 65:193] = p25 + (p75 - p25) * (_RAMP[1:] / 128)
            table[:, 193:] = p75 + ((p100 - p75) * _RAMP[1:64]) * np.float64(1 / 63)
            result[:, part] = table.take(codes[:, part] + np.arange(0, table.size, 256))
    return result

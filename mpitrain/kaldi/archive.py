"""Reading matrices and vectors from archives, whole or by range.

Damaged content raises InputError. OSError passes through the functions that take a Location, so that
callers can try again.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpitrain.errors import InputError
from mpitrain.job.activity import activity
from mpitrain.kaldi.locations import Location, LocationParser, Span
from mpitrain.kaldi.matrices import Header, damaged, read_header, read_rows
from mpitrain.kaldi.streams import Stream, UnreadableFile, open_file, reading
from mpitrain.kaldi.tables import StrPath, read_entries, shorten
from mpitrain.kaldi.writer import ArchiveWriter as ArchiveWriter
from mpitrain.text import and_more

MAX_KEY = 4096
_BLANK = re.compile(rb"(?:\xef\xbb\xbf|\s)*")
_KEY = re.compile(_BLANK.pattern + rb"+([^\0- ]+)[ \t]")
_ARCHIVE_START = re.compile(_KEY.pattern + rb"(?:\0B|\s*\[(?:\s|[-+.0-9e]+[\s,\]]))")


class MatrixInfo(NamedTuple):
    rows: int
    columns: int


def _select(location: Location, span: Span | None, size: int, what: str, slack: int = 0) -> tuple[int, int]:
    if span is None:
        return 0, size
    if span[0] >= size or span[1] >= size + slack:
        raise InputError(f"{location}: the range goes beyond the {size:,} {what}. Correct the scp entry.")
    return span[0], min(span[1] + 1, size)


def _window(stream: Stream, location: Location) -> tuple[Header, int, int, int, int]:
    header = read_header(stream, location.offset)
    if header.is_vector and header.values is None:
        raise damaged(stream, location.offset, "this is a vector", "Give an archive of feature matrices.")
    # Kaldi forgives a last row up to rows + 2, which comes from rounding segment times.
    top, bottom = _select(location, location.rows, header.rows, "rows", slack=3)
    left, right = _select(location, location.columns, header.columns, "columns")
    return header, top, bottom, left, right


def _to_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.float32:
        return values
    with np.errstate(all="ignore"):
        return values.astype(np.float32)


def matrix_info(location: Location) -> MatrixInfo:
    """The shape, with the location's range applied. Of a binary matrix only the header is read."""
    with open_file(location.path, location.command) as stream:
        _, top, bottom, left, right = _window(stream, location)
    return MatrixInfo(bottom - top, right - left)


def matrix_shapes(locations: Iterable[Location]) -> np.ndarray:
    """`matrix_info` of many, faster: int32 [n, 2], with -1 where `matrix_info` would raise."""
    opened = lru_cache(1)(open_file)  # Consecutive entries are mostly in one file.

    def shape(location: Location) -> tuple[int, int]:
        activity.beat()
        try:
            _, top, bottom, left, right = _window(opened(location.path, location.command), location)
        except (InputError, OSError):
            return -1, -1
        return bottom - top, right - left

    return np.fromiter(map(shape, locations), np.dtype((np.int32, 2)))


def read_matrix(location: Location, start: int = 0, stop: int | None = None) -> np.ndarray:
    """`matrix[start:stop]` as float32, reading only those rows. They count from the location's range."""
    with open_file(location.path, location.command) as stream:
        header, top, bottom, left, right = _window(stream, location)
        rows = range(top, bottom)[start:stop]
        values = read_rows(stream, header, rows.start, rows.stop)[:, left:right]
    return np.require(_to_float32(values), requirements=["C", "W"])


def _vector(stream: Stream, header: Header, location: Location) -> np.ndarray:
    if header.rows > 1:
        cause = f"this is a matrix of {header.rows:,} × {header.columns:,}"
        raise damaged(stream, location.offset, cause, "Give an archive of vectors.")
    values = _to_float32(read_rows(stream, header, 0, header.rows)).reshape(-1)
    if location.rows is None and location.columns is None:
        return values
    if header.is_vector and location.columns is None:
        return values[slice(*_select(location, location.rows, len(values), "values", slack=3))]
    _select(location, location.rows, header.rows, "rows", slack=3)
    return values[slice(*_select(location, location.columns, len(values), "columns"))]


def read_vector(location: Location) -> np.ndarray:
    """A vector, or a matrix of one row, as float32 [n]."""
    with open_file(location.path, location.command) as stream:
        return _vector(stream, read_header(stream, location.offset), location).copy()


def entries(stream: Stream) -> Iterator[tuple[str, Location, Header]]:
    position = 0
    while position < stream.size:
        match = _KEY.match(stream.read(position, 128))
        if not match:
            head = stream.read(position, MAX_KEY + 8)
            if _BLANK.fullmatch(head):
                position += len(head)
                continue
            if not (match := _KEY.match(head)):
                raise damaged(stream, position, "no id starts here, so the archive is damaged or truncated")
        try:
            key = match[1].decode()
        except UnicodeDecodeError:
            raise damaged(stream, position, "the id is not UTF-8") from None
        offset = position + match.end()
        header = read_header(stream, offset)
        yield key, Location(stream.name, offset), header
        position = header.end


def _vectors_of_archive(stream: Stream) -> Iterator[tuple[int, str, np.ndarray]]:
    seen: dict[str, int] = {}
    for key, location, header in entries(stream):
        if (first := seen.setdefault(key, location.offset)) != location.offset:
            cause = f"{shorten(key)} is already at offset {first}"
            raise damaged(stream, location.offset, cause, "Remove one, or give them different ids.")
        yield location.offset, key, _vector(stream, header, location)


def _plain_vector(stream: Stream, offset: int, length: int) -> np.ndarray | None:
    """A shortcut for the usual entry: binary float32, and as long as the one before. Else None."""
    head = b"\0BFV \4" + length.to_bytes(4, "little")
    entry = stream.read(offset, len(head) + 4 * length)
    whole = length and len(entry) == len(head) + 4 * length and entry.startswith(head)
    return np.frombuffer(entry, "<f4", length, len(head)) if whole else None


def _vectors_of_scp(path: Path, allow_commands: bool) -> Iterator[tuple[int, str, np.ndarray]]:
    parse, opened = LocationParser(path.parent, allow_commands), lru_cache(1)(open_file)
    length = 0
    for number, key, text in read_entries(path):
        try:
            location = parse(text)
            stream = opened(location.path, location.command)
            ranged = location.rows or location.columns
            if ranged or (vector := _plain_vector(stream, location.offset, length)) is None:
                vector = _vector(stream, read_header(stream, location.offset), location)
            length = len(vector)
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
        except OSError as error:
            raise UnreadableFile.because(f"{path}:{number}: {text}", error) from None
        yield number, key, vector


def _stack(path: StrPath, vectors: Iterator[tuple[int, str, np.ndarray]]) -> tuple[list[str], np.ndarray]:
    keys: list[str] = []
    values, dim = bytearray(), 0
    for place, key, vector in vectors:
        if not len(vector):
            raise InputError(f"{path}:{place}: the vector of {shorten(key)} is empty. Remove the entry.")
        if keys and len(vector) != dim:
            raise InputError(
                f"{path}:{place}: {shorten(key)} has {len(vector)} dimensions, but {shorten(keys[0])} has "
                f"{dim}. Give vectors from one model."
            )
        keys.append(key)
        values += vector.data
        dim = len(vector)
        activity.beat()
    if not keys:
        raise InputError(f"{path}: the file is empty. Give an .ark or .scp file of vectors.")
    stacked = np.frombuffer(values, np.float32).reshape(len(keys), dim)
    if len(bad := np.flatnonzero(~np.isfinite(stacked).all(axis=1))):
        raise InputError(
            f"{path}: the vector of {shorten(keys[bad[0]])} holds NaN or infinity{and_more(len(bad))}. "
            "Extract it again or remove it."
        )
    return keys, stacked


def read_vectors(path: StrPath, allow_commands: bool = False) -> tuple[list[str], np.ndarray]:
    """All vectors of an archive or scp file, told apart by content: ids and finite float32 [n, d]."""
    with reading(path), open_file(path) as stream:
        if _ARCHIVE_START.match(stream.read(0, 2 * MAX_KEY)):
            return _stack(path, _vectors_of_archive(stream))
    return _stack(path, _vectors_of_scp(Path(path), allow_commands))

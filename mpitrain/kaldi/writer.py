"""Writing binary archives, through kaldi-io."""

import functools
import io
import os
import struct
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import replacing
from mpitrain.kaldi.locations import Location
from mpitrain.kaldi.tables import StrPath, shorten

_MATRIX_HEADER = struct.Struct("<5sbibi")


@functools.cache
def _kaldi_io() -> ModuleType:
    """Importing kaldi-io prints a banner, sets KALDI_ROOT and puts its author's folders on PATH."""
    before = dict(os.environ)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            import kaldi_io
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
    return kaldi_io


class ArchiveWriter:
    """Writes float32 matrices and vectors. The files appear, whole, when the `with` block succeeds.

    The scp file calls the archive `name`, by default its absolute path.
    """

    def __init__(self, ark: StrPath, scp: StrPath | None = None, name: str | None = None) -> None:
        self._ark_path = Path(ark)
        self._scp_path = None if scp is None else Path(scp)
        self._name = name or str(self._ark_path.parent.resolve() / self._ark_path.name)

    def __enter__(self) -> "ArchiveWriter":
        with ExitStack() as files:
            # The archive closes first, so that the scp file never points at one that is not there yet.
            self._scp = files.enter_context(replacing(self._scp_path)) if self._scp_path else None
            self._ark = files.enter_context(replacing(self._ark_path))
            self._files = files.pop_all()
        return self

    def _begin(self, key: str) -> Location:
        if key.split() != [key]:
            raise InputError(f"{self._ark_path}: the id {shorten(key)} is empty or has a space. Rename it.")
        # kaldi-io would encode the key as Latin-1.
        self._ark.write(f"{key} ".encode())
        return Location(self._name, self._ark.tell())

    def _list(self, key: str, location: Location) -> Location:
        if self._scp:
            self._scp.write(f"{key} {location}\n".encode())
        return location

    def write(self, key: str, array: np.ndarray) -> Location:
        location, array = self._begin(key), np.asarray(array, np.float32)
        file = SimpleNamespace(mode="wb", write=self._ark.write)  # kaldi-io insists on this exact mode.
        if array.ndim == 1:
            _kaldi_io().write_vec_flt(file, array)
        else:
            # Kaldi cannot read a matrix that is empty in only one direction.
            _kaldi_io().write_mat(file, array if array.size else array.reshape(0, 0))
        return self._list(key, location)

    def write_rows(self, key: str, blocks: Iterable[np.ndarray]) -> Location:
        """A matrix that need not fit in memory. If the blocks raise an InputError, nothing is written."""
        ark, start = self._ark, self._ark.tell()
        location, rows, columns = self._begin(key), 0, 0
        ark.write(bytes(_MATRIX_HEADER.size))
        try:
            for block in blocks:
                ark.write(block.astype("<f4", copy=False).tobytes())
                rows, columns = rows + len(block), block.shape[1]
        except InputError:
            ark.truncate(ark.seek(start))
            raise
        ark.seek(location.offset)
        ark.write(_MATRIX_HEADER.pack(b"\0BFM ", 4, rows, 4, columns))
        ark.seek(0, os.SEEK_END)
        return self._list(key, location)

    def __exit__(self, *error: Any) -> None:
        self._files.__exit__(*error)

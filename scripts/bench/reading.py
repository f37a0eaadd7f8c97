"""The CPU time that reading archives takes, from the page cache. Needs the `test` extra."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kaldi_native_io as native
import numpy as np

from mpitrain.kaldi.archive import ArchiveWriter, entries, read_matrix, read_vectors
from mpitrain.kaldi.streams import open_file

VECTORS = 150_000


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def crops(folder: Path, rng: np.random.Generator) -> None:
    matrix = rng.normal(size=(800, 80)).astype(np.float32)
    with native.FloatMatrixWriter(f"ark:{folder}/plain.ark") as writer:
        writer.write("a", matrix)
    with native.CompressedMatrixWriter(f"ark:{folder}/compressed.ark") as writer:
        writer.write("a", matrix, native.CompressionMethod.kSpeechFeature)
    for name in "plain", "compressed":
        [(_, location, _)] = entries(open_file(folder / f"{name}.ark"))
        taken = seconds(lambda location=location: read_matrix(location, 300, 500), 2000)
        print(f"200 of 800 rows of 80 bins, {name}: {taken * 1e6:.0f} µs")


def vectors(folder: Path, rng: np.random.Generator) -> None:
    with ArchiveWriter(folder / "x.ark", folder / "x.scp") as writer:
        for n, vector in enumerate(rng.standard_normal((VECTORS, 256), np.float32)):
            writer.write(f"id00001-a1b2c3d4e5f-{n:07}", vector)
    for path in folder / "x.ark", folder / "x.scp":
        taken = seconds(lambda path=path: read_vectors(path))
        print(f"{VECTORS:,} vectors of 256 from {path.suffix}: {taken:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        crops(Path(scratch), np.random.default_rng(0))
        vectors(Path(scratch), np.random.default_rng(0))

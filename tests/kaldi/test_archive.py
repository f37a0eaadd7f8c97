import os
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mpitrain.errors import InputError
from mpitrain.kaldi.archive import (
    ArchiveWriter,
    Location,
    matrix_info,
    matrix_shapes,
    read_matrix,
    read_vector,
    read_vectors,
)
from mpitrain.kaldi.locations import parse_location
from mpitrain.kaldi.plda_file import read_plda, write_plda
from mpitrain.kaldi.streams import Stream
from mpitrain.kaldi.tables import read_table
from tests.kaldi import native
from tests.kaldi.native import scan_archive
from tests.launch import SHARED, needs_shared, python


def random_arrays(*shapes):
    rng = np.random.default_rng(0)
    return {f"utt{n}": rng.normal(3, 10, shape).astype("f4") for n, shape in enumerate(shapes)}


def locations_of(scp):
    return {key: parse_location(text) for key, text in read_table(scp).items()}


@pytest.mark.parametrize("form", native.MATRIX_FORMS)
def test_matrices_have_the_bits_that_kaldi_reads(tmp_path, form):
    ark, scp = native.write(tmp_path, random_arrays((300, 13), (1, 1), (8, 5), (9000, 3), (9, 1100)), form)
    expected, locations = native.read(scp), locations_of(scp)
    assert dict(scan_archive(ark)) == locations
    assert matrix_shapes(locations.values()).tolist() == [list(m.shape) for m in expected.values()]
    for key, location in locations.items():
        assert matrix_info(location) == expected[key].shape
        for start, stop in (0, None), (5, 205), (8990, 9100), (3, 3):
            matrix = read_matrix(location, start, stop)
            assert_array_equal(matrix, expected[key][start:stop], strict=True)
            assert matrix.flags.writeable and matrix.flags.c_contiguous


@pytest.mark.parametrize("form", ["FM", "CM", "CM2", "text"])
@pytest.mark.parametrize("suffix", ["[0:9]", "[5:5]", "[3:19,1:2]", "[:,0:0]", "[10:22]", "[0:19,:]"])
def test_ranges_mean_what_they_do_in_kaldi(tmp_path, form, suffix):
    _, scp = native.write(tmp_path, random_arrays((20, 4)), form)
    whole = native.read(scp)["utt0"]
    scp.write_text(scp.read_text().strip() + suffix + "\n")
    expected, location = native.read(scp)["utt0"], locations_of(scp)["utt0"]
    assert 0 < expected.size <= whole.size
    # Kaldi decodes a range of a CM2 matrix with other rounding than the whole.
    np.testing.assert_allclose(read_matrix(location), expected, atol=1e-5, strict=True)
    assert_array_equal(read_matrix(location, 1, 4), read_matrix(location)[1:4])
    assert matrix_info(location) == expected.shape


@pytest.mark.parametrize("suffix", ["[0:23]", "[20:21]", "[:,0:4]", "[5:4]", "[1]", "[a:b]", "[]", "[-1:3]"])
def test_impossible_ranges_are_refused(tmp_path, suffix):
    _, scp = native.write(tmp_path, random_arrays((20, 4)), "FM")
    with pytest.raises(InputError, match="range"):
        read_matrix(parse_location(read_table(scp)["utt0"] + suffix))


@pytest.mark.parametrize("form", ["FM", "CM", "CM3"])
def test_a_crop_reads_little_of_a_long_matrix(tmp_path, form, monkeypatch):
    ark, scp = native.write(tmp_path, random_arrays((50_000, 8)), form)
    counts, read = [], Stream.read
    monkeypatch.setattr(Stream, "read", lambda self, at, count: counts.append(count) or read(self, at, count))
    assert read_matrix(locations_of(scp)["utt0"], 20_000, 20_200).shape == (200, 8)
    assert sum(counts) < ark.stat().st_size / 100


def test_the_entry_after_an_empty_compressed_matrix_is_found(tmp_path):
    arrays = {"empty": np.zeros((0, 0)), "next": np.arange(6.0).reshape(2, 3)}
    ark, scp = native.write(tmp_path, arrays, "mixed")
    locations = dict(scan_archive(ark))
    assert locations == locations_of(scp)
    assert read_matrix(locations["empty"]).shape == (0, 0)
    np.testing.assert_allclose(read_matrix(locations["next"]), arrays["next"], atol=1e-4)


@pytest.mark.parametrize("form", [*native.VECTOR_FORMS, "FM", "text"])
def test_vectors_and_one_row_matrices_are_read_from_ark_and_scp(tmp_path, form):
    arrays = random_arrays(*[7 if form in native.VECTOR_FORMS else (1, 7)] * 3)
    ark, scp = native.write(tmp_path, arrays, form)
    expected = np.stack([array.ravel() for array in arrays.values()])
    np.testing.assert_allclose(read_vector(locations_of(scp)["utt1"]), expected[1], rtol=1e-6)
    for path in scp, ark, ark.with_name("no suffix"):
        if not path.exists():
            path.write_bytes(ark.read_bytes())
        keys, vectors = read_vectors(path)
        assert keys == list(arrays)
        np.testing.assert_allclose(vectors, expected, rtol=1e-6, strict=True)


def test_a_range_of_a_vector_includes_both_ends(tmp_path):
    _, scp = native.write(tmp_path, {"vad": np.arange(9)}, "FV")
    assert read_vector(parse_location(read_table(scp)["vad"] + "[2:4]")).tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a [ 1 2 ]\nb [ 1 2 3 ]\n", "'b' has 3 dimensions, but 'a' has 2"),
        (b"a [ 1 2 ]\nb [ 1 nan ]\n", "'b' holds NaN"),
        (b"a [ nan 2 ]\n", "'a' holds NaN"),
        (b"a [ 1 2 ]\na [ 1 2 ]\n", "'a' is already at offset 2"),
        (b"a [\n 1 2\n 3 4 ]\n", "matrix of 2 × 2"),
        (b"a [\n 1 2\n 3 ]\n", "rows differ in length"),
        (b"a [ 1,5 2,5 ]\n", "',' stands among the numbers"),
        (b"a [ 1 2 ]\nb [ 1 2", "truncated"),
        (b"a [ 1 2 ]\nb", "truncated"),
        (b"a [ ]\n", "empty"),
        (b"a \0B\4\1\0\0\0\4\7\0\0\0", "integer vector"),
        (b"", "empty"),
        (b"\x1f\x8b\x08\0", "gunzip"),
        (b"a nowhere.ark:2\n", "No such file"),
        (b"a cat x |\n", "--allow-commands"),
    ],
)
def test_bad_vectors_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        read_vectors(tmp_path / "x")
    assert str(caught.value).startswith(str(tmp_path / "x"))


@pytest.mark.parametrize("form", ["FM", "CM", "CM2", "text"])
def test_every_truncation_and_wrong_offset_is_noticed(tmp_path, form):
    ark, scp = native.write(tmp_path, random_arrays((9, 2)), form)
    location, size = locations_of(scp)["utt0"], len(ark.read_bytes().rstrip(b"\n"))
    for offset in 0, location.offset + 2, size - 1, size + 100:
        with pytest.raises(InputError, match=f"x.ark:{offset}"):
            read_matrix(location._replace(offset=offset))
    for length in reversed(range(size)):
        os.truncate(ark, length)
        with pytest.raises(InputError):
            read_matrix(location, 0, 1)
    assert matrix_shapes([location]).tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    "header",
    [
        b"FM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 80),
        b"FM " + struct.pack("<bIbi", 4, 2**31, 4, 80),
        b"FM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 0),
        b"DM " + struct.pack("<bibi", 4, 2**20, 4, 80),
        b"FV " + struct.pack("<bi", 4, 2**31 - 1),
        b"CM " + struct.pack("<ffii", 0, 1, 2**31 - 1, 80),
        b"CM " + struct.pack("<ffii", 0, 1, 0, 2**27),
        b"CM2 " + struct.pack("<ffii", 0, 1, -5, -5),
    ],
)
def test_a_hostile_header_is_refused_before_any_allocation(tmp_path, header):
    (tmp_path / "x").write_bytes(b"a \0B" + header + bytes(1000))
    tracemalloc.start()
    try:
        for read in read_matrix, read_vector:
            with pytest.raises(InputError, match="claims|truncated"):
                read(Location(str(tmp_path / "x"), 2))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_file_that_vanishes_raises_oserror_and_may_come_back(tmp_path):
    ark, scp = native.write(tmp_path, random_arrays((9, 2)), "FM")
    location = locations_of(scp)["utt0"]
    before = read_matrix(location)
    away = ark.rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        read_matrix(location)
    away.rename(ark)
    assert_array_equal(read_matrix(location), before)


def test_a_named_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        read_matrix(Location(str(tmp_path / "pipe")))


def test_threads_read_the_same_and_leave_no_file_open(tmp_path):
    _, scp = native.write(tmp_path, random_arrays(*[(50, 6)] * 20), "CM")
    expected, open_before = list(native.read(scp).values()), len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(read_matrix, [*locations_of(scp).values()] * 10)), expected * 10)
    assert len(os.listdir("/dev/fd")) <= open_before


def test_a_command_gives_a_matrix_only_when_allowed():
    entry = r"printf '[\n 1 2\n 3 4 ]' |"
    with pytest.raises(InputError, match="allow_commands"):
        parse_location(entry)
    assert read_matrix(parse_location(entry + "[1:1]", allow_commands=True)).tolist() == [[3, 4]]


@pytest.mark.parametrize(("form", "shape"), [("FM", (5, 3)), ("FV", 4)])
def test_written_archives_are_kaldis_byte_for_byte(tmp_path, form, shape):
    arrays = dict(zip(["007", "话者-é"], random_arrays(shape, shape).values(), strict=True))
    ark, scp = native.write(tmp_path, arrays, form)
    expected = ark.read_bytes(), scp.read_bytes()
    with ArchiveWriter(ark, scp) as writer:
        for key, array in arrays.items():
            writer.write(key, np.asfortranarray(array, "f8"))
    assert (ark.read_bytes(), scp.read_bytes()) == expected


def test_a_failed_write_leaves_the_earlier_files(tmp_path):
    ark, scp = native.write(tmp_path, random_arrays(3), "FV")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="space"), ArchiveWriter(ark, scp) as writer:
        writer.write("good", np.ones(3))
        writer.write("not good", np.ones(3))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_writing_prints_nothing_and_keeps_the_environment(tmp_path):
    script = """
import os, sys, numpy
from mpitrain.kaldi.archive import ArchiveWriter
before = dict(os.environ)
with ArchiveWriter("x.ark") as writer:
    writer.write("a", numpy.ones(2))
assert "kaldi_io" in sys.modules and dict(os.environ) == before
"""
    result = python("-c", script, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("", "")


def test_plda_in_text_and_binary_and_its_damage(tmp_path):
    path = tmp_path / "plda"
    path.write_text("<Plda>  [ 0.1 2 ]\n [\n  1 2 \n  3 4 ]\n [ 6 5 ]\n</Plda> ")
    expected = [[0.1, 2], [[1, 2], [3, 4]], [6, 5]]
    assert [part.tolist() for part in read_plda(path)] == expected
    write_plda(path, *map(np.array, expected))
    assert [part.tolist() for part in read_plda(path)] == expected
    for length in reversed(range(path.stat().st_size - 1)):
        os.truncate(path, length)
        with pytest.raises(InputError):
            read_plda(path)
    for psi, cause in ([1, 2, 3], "do not fit"), ([1, -1], "negative"), ([1, np.nan], "NaN"):
        write_plda(path, np.zeros(2), np.eye(2), np.array(psi))
        with pytest.raises(InputError, match=cause):
            read_plda(path)


@needs_shared
@pytest.mark.parametrize(
    ("name", "read", "count", "total"),
    [
        ("archives/feats.ark", read_matrix, 10, 118851.245024),
        ("archives/feats_compressed.ark", read_matrix, 10, 118851.245024),
        ("archives/feats_ascii.ark", read_matrix, 2, 28017.573203),
        ("archives/conf.ark", read_vector, 10, 2147.618209),
        ("archives/conf_ascii.ark", read_vector, 10, 2147.618209),
        ("backend/xvectors.ark", read_vector, 1025, -1640.806613),
    ],
)
def test_files_that_kaldi_wrote(name, read, count, total):
    sums = [read(location).sum(dtype="f8") for _, location in scan_archive(SHARED / "kaldi" / name)]
    assert (len(sums), sum(sums)) == (count, pytest.approx(total, abs=1e-6))


@needs_shared
def test_kaldis_other_types_are_refused_as_features():
    with pytest.raises(InputError, match="integer vector"):
        next(scan_archive(SHARED / "kaldi/archives/ali.ark"))
    with pytest.raises(InputError, match="this is a vector"):
        read_matrix(next(scan_archive(SHARED / "kaldi/archives/conf.ark"))[1])


@needs_shared
def test_kaldis_plda_is_written_back_byte_for_byte(tmp_path):
    original = SHARED / "kaldi/backend/plda"
    write_plda(tmp_path / "plda", *read_plda(original))
    assert (tmp_path / "plda").read_bytes() == original.read_bytes()

"""What must hold for any archive and any table. scripts/fuzz.py searches for longer."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mpitrain.errors import InputError
from mpitrain.kaldi import archive, tables
from mpitrain.kaldi.datadir import TABLES, read_data_dir
from mpitrain.kaldi.locations import Location, Locations, parse_location
from tests.kaldi import native
from tests.launch import ROOT, python

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
words = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8)
matrices = arrays(
    "f4", array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.floats(-1e6, 1e6, width=32)
)
spans = st.none() | st.tuples(st.integers(0, 10**8), st.integers(0, 10**8)).map(
    lambda ends: tuple(sorted(ends))
)
edits = st.lists(
    st.tuples(st.integers(0, 200), st.integers(0, 6), st.binary(max_size=6)), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded
@given(matrices, st.sampled_from(["FM", "DM", *native.COMPRESSIONS]), st.integers(0, 12), st.integers(0, 14))
def test_any_rows_of_any_matrix_are_kaldis(folder, matrix, form, start, stop):
    ark, scp = native.write(folder, {"a": matrix, "b": matrix.T}, form)
    for (_, location), expected in zip(native.scan_archive(ark), native.read(scp).values(), strict=True):
        np.testing.assert_array_equal(archive.read_matrix(location, start, stop), expected[start:stop])


@seeded
@given(
    st.dictionaries(words, arrays("f4", 3, elements=st.floats(-1e6, 1e6, width=32)), min_size=1, max_size=4)
)
def test_any_ids_and_vectors_come_back(folder, vectors):
    with archive.ArchiveWriter(folder / "v.ark", folder / "v.scp") as writer:
        for key, vector in vectors.items():
            writer.write(key, vector)
    for name in "v.ark", "v.scp":
        keys, values = archive.read_vectors(folder / name)
        assert keys == list(vectors)
        np.testing.assert_array_equal(values, list(vectors.values()))


@seeded
@given(st.sampled_from(native.MATRIX_FORMS), edits)
def test_a_damaged_archive_is_refused_or_read_in_its_stated_shape(folder, form, edits):
    ark, _ = native.write(folder, {"a": np.eye(9, 2), "b": np.ones((1, 3))}, form)
    data = bytearray(ark.read_bytes())
    for at, length, replacement in edits:
        data[at : at + length] = replacement
    ark.write_bytes(data)
    with suppress(InputError):
        for _, location in native.scan_archive(ark):
            assert archive.read_matrix(location).shape == archive.matrix_info(location)


@seeded
@given(
    st.dictionaries(words, st.lists(words, min_size=1, max_size=3).map("  ".join), max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n\t", "\n\ufeff"]),
    st.sampled_from([" ", "\t", " \t "]),
    st.booleans(),
    st.integers(1, 20),
)
def test_how_a_table_is_saved_does_not_matter(folder, table, encoding, newline, space, last_newline, block):
    text = newline.join(key + space + value for key, value in table.items()) + newline * last_newline
    (folder / "table").write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_BLOCK", block)
        assert tables.read_table(folder / "table") == table


@seeded
@given(
    st.lists(st.builds(Location, words.map("/{} x".format), st.integers(0, 2**50), spans, spans), max_size=4)
)
def test_a_location_survives_its_scp_entry_and_its_column(locations):
    column = Locations.empty(len(locations))
    for i, location in enumerate(locations):
        column[i] = parse_location(str(location._replace(command=False)))
    assert list(column) == [location._replace(command=False) for location in locations]


@seeded
@given(
    st.sampled_from(TABLES),
    st.binary(max_size=20) | st.text("ab r.:[],|-019e\n\t", max_size=30).map(str.encode),
)
def test_any_table_is_refused_or_gives_aligned_columns(folder, name, content):
    clean = dict.fromkeys(TABLES, "a 1\nb 1\n") | {"wav.scp": "r r.wav\n", "segments": "a r 0 1\nb r 1 2\n"}
    for table, text in clean.items():
        (folder / table).write_bytes(content if table == name else text.encode())
    try:
        data = read_data_dir(folder)
        sources = [data.audio(i) for i in range(len(data))]
    except InputError as error:
        assert str(error).startswith(str(folder))
    else:
        columns = data.speakers, data.feats, data.vad, data.num_frames, data.originals, data.sessions, sources
        assert {len(column) for column in columns} == {len(set(data.ids))}


def test_the_fuzzer_runs(tmp_path):
    result = python(ROOT / "scripts/fuzz.py", "--seconds", 1, "--keep", tmp_path)
    cases, _, bugs = result.stdout.splitlines()[-1].split()[:3]
    assert int(cases) > 0 and bugs == "0"

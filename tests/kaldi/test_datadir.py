import pytest

from mpitrain.audio.decode import AudioSource
from mpitrain.errors import InputError
from mpitrain.kaldi import tables
from mpitrain.kaldi.archive import Location, read_matrix
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.kaldi.tables import read_lines, read_table
from tests.launch import SHARED, needs_shared

CLEAN = {"utt2spk": "a s\nb t\n", "wav.scp": "a /a.wav\nb /b.wav\n"}


def write(folder, tables):
    folder.mkdir(exist_ok=True)
    for name, text in tables.items():
        if text is not None:
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_lines_keep_their_numbers(tmp_path, encoding):
    (tmp_path / "t").write_bytes("a é\r\n\r\n  b\tx  y \r\n\x1a".encode(encoding))
    assert list(read_lines(tmp_path / "t")) == [(1, "a é"), (3, "b\tx  y")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1\nb 2\na 3\n", "t:3: 'a' is already on line 1"),
        (b"a 1\nb\n", "t:2: nothing follows the id 'b'"),
        (b"a,1\n", "t:1: 'a,1' is one field. Separate the fields with spaces"),
        (b"a 1\nb \xe9\n", "t:2: the text is not UTF-8"),
        (b"utterance \0BFM \4", "t:1: this is binary data"),
        (b"\x93NUMPY\1\0v", "t:1: this is binary data"),
        (b"\xff\xfea\0b", "damaged"),
        (b"a " + b"x" * 5000, "t:1: the line has more than 1,000 characters"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, content, message, monkeypatch):
    monkeypatch.setattr(tables, "MAX_LINE", 1000)
    with pytest.raises(InputError, match=message):
        read_table(write(tmp_path, {"t": content}) / "t")


def test_columns_follow_the_sorted_ids_whatever_the_order_of_the_lines(tmp_path):
    tables = {
        "utt2spk": "话 s3\n7 s2\n007 s1\n",
        "feats.scp": "7 /my data/x.ark:70[1:2]\n话 /y.ark:9[:,3:4]\n007\t/one.mat\n",
        "vad.scp": "007 /v.ark:1\n话 /v.ark:3\n7 /v.ark:2\nanother /v.ark:4\n",
        "utt2num_frames": "话 30\n007 10\n7 20\n",
        "utt2uniq": "7 007\n",
        "wav.scp": "r2 /w.ark:12\nr1 /a b.wav\n",
        "segments": "7 r1 1.5 -1\n007 r1 0 1.5\n话 r2 1e0 2 1\n",
    }
    data = read_data_dir(write(tmp_path, tables))
    assert (data.ids, data.speakers) == (["007", "7", "话"], ["s1", "s2", "s3"])
    assert list(data.feats) == [
        Location("/one.mat"),
        Location("/my data/x.ark", 70, rows=(1, 2)),
        Location("/y.ark", 9, columns=(3, 4)),
    ]
    assert [location.offset for location in data.vad] == [1, 2, 3]
    assert data.num_frames.tolist() == [10, 20, 30]
    assert (data.originals, data.sessions) == (["007", "007", "话"], ["r1", "r1", "r2"])
    assert [data.audio(i) for i in range(3)] == [
        AudioSource("/a b.wav", 0, 1.5),
        AudioSource("/a b.wav", 1.5, None),
        AudioSource("/w.ark", 1, 2, channel=1, offset=12),
    ]
    assert data.place(0) == f"{tmp_path}/feats.scp:3"
    assert {file.name for file in data.files} == set(tables)
    write(tmp_path, {"utt2session": "7 x\n007 y\n话 x\n"})
    assert read_data_dir(tmp_path).sessions == ["y", "x", "x"]


def test_relative_paths_start_at_the_current_directory_then_at_the_table(tmp_path, monkeypatch):
    scp = 'a both\nb own\nc ../both\nd "own"\ne missing\n'
    folder = write(tmp_path / "data", {"wav.scp": scp, "both": "", "own": ""})
    write(tmp_path, {"both": ""})
    monkeypatch.chdir(write(tmp_path / "data" / "here", {"both": ""}).parent / "here")
    (tmp_path / "data/here/link").symlink_to(folder)
    data = read_data_dir("link", need_speakers=False)
    expected = [folder / "here/both", folder / "own", folder / "both", folder / "own"]
    assert all(path.samefile(data.audio(i).path) for i, path in enumerate(expected))
    assert data.audio(4).path == "missing" and data.speakers is None
    monkeypatch.chdir("/")
    assert (tmp_path / "both").samefile(
        read_data_dir(folder / "here/link", need_speakers=False).audio(2).path
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"utt2spk": None}, "there is no utt2spk"),
        ({"wav.scp": None}, "neither feats.scp nor wav.scp"),
        ({"utt2spk": "\n"}, "utt2spk: the file is empty"),
        ({"wav.scp": ""}, r"^[^\n]*wav.scp: the file is empty[^\n]*$"),
        ({"wav.scp": "", "segments": "a a 0 1\nb b 0 1\n"}, "wav.scp: the file is empty"),
        ({"utt2spk": '"a"\t"s"\n"b"\t"t"\n'}, "utt2spk:1: the id is in quotes"),
        ({"utt2spk": "a s\nb t\na u\n"}, "utt2spk:3: 'a' is already on line 1"),
        ({"utt2spk": "a s\nb Jo Ann\n"}, "utt2spk:2: 'b Jo Ann' has 3 fields"),
        ({"utt2spk": "a s\nb\n"}, "utt2spk:2: nothing follows"),
        ({"utt2spk": "a s\n"}, "wav.scp:2: 'b' has no entry in utt2spk"),
        ({"wav.scp": "a /a.wav\n"}, "utt2spk:2: 'b' has no entry in wav.scp"),
        ({"wav.scp": "a /a.wav\nb x\nb y\n"}, "wav.scp:3: 'b' is already on line 2"),
        ({"wav.scp": "a /a.wav\nb cat b |\n"}, "wav.scp:2: .*--allow-commands"),
        ({"wav.scp": "c x\n"}, "(?s)3 problems in all: `mpitrain validate"),
        ({"feats.scp": "a x:1\nb x:2[3]\n"}, "feats.scp:2: .*range"),
        ({"vad.scp": "a x:1\n"}, "'b' has no entry in vad.scp"),
        ({"vad.scp": b"a x:1\nb \xff\n"}, r"vad.scp:2: the text is not UTF-8.*iconv\.$"),
        ({"utt2num_frames": "a 1\nb 2.5\n"}, "utt2num_frames:2: '2.5' is not a number of frames"),
        ({"utt2num_frames": "a 1\nb 2.000\n"}, "utt2num_frames:2: '2.000' is not"),
        ({"utt2session": "a one two\n"}, "utt2session:1: .* has 3 fields"),
        ({"utt2session": "a x\nB y\n"}, "utt2spk:2: 'b' has no entry in utt2session, .* 2 .* 'B'"),
        ({"segments": "a a 0 1\nb c 0 1\n"}, "segments:2: the recording 'c' has no entry in wav.scp"),
        ({"segments": "a a 0 1\nb b 2 1\n"}, "segments:2: it runs from 2 s to 1 s"),
        ({"segments": "a a 0 1\nb b 0 nan\n"}, "segments:2: it runs"),
        ({"segments": "a a 0 1\nb b 0,5 1,5\n"}, "segments:2: cannot read"),
        ({"segments": "a a 0 1\nb b 0\n"}, "segments:2: cannot read"),
        ({"segments": "a a 0 1\nb b 0 1\nb b 1 2\n"}, r"segments:3: 'b' is already on line 2.*ids\.$"),
    ],
)
def test_a_bad_directory_is_refused_with_the_place_and_the_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_data_dir(write(tmp_path, CLEAN | change))


def test_accents_match_however_they_are_composed(tmp_path):
    tables = {"utt2spk": "\xe9 s\n", "segments": "e\u0301 \xe9 0 1\n", "wav.scp": "e\u0301 e\u0301.wav\n"}
    data = read_data_dir(write(tmp_path, tables | {"utt2session": "e\u0301 x\n", "\xe9.wav": ""}))
    assert (data.ids, data.sessions) == (["\xe9"], ["x"])
    assert (tmp_path / "\xe9.wav").samefile(data.audio(0).path)


def test_a_broken_link_is_not_taken_for_an_absent_table(tmp_path):
    (write(tmp_path, CLEAN) / "vad.scp").symlink_to("gone")
    with pytest.raises(InputError, match="vad.scp: No such file"):
        read_data_dir(tmp_path)


def test_audio_tables_beside_features_matter_only_when_audio_is_asked_for(tmp_path):
    write(tmp_path, CLEAN | {"feats.scp": "a x:1\nb x:2\n", "wav.scp": "a cat a |\nb cat b |\n"})
    data = read_data_dir(tmp_path)
    for i in 0, 1:
        with pytest.raises(InputError, match="allow_commands"):
            data.audio(i)
    assert read_data_dir(tmp_path, allow_commands=True).audio(1) == AudioSource("cat b", command=True)


@needs_shared
def test_a_directory_that_kaldi_wrote():
    data = read_data_dir(SHARED / "kaldi/datadir")
    matrices = [read_matrix(location) for location in data.feats]
    assert [len(matrix) for matrix in matrices] == data.num_frames.tolist() == [1987, 693, 969]
    assert sum(matrix.sum(dtype="f8") for matrix in matrices) == pytest.approx(74140.143242, abs=1e-6)

"""`cluster`, and the commands that must not measure anything on its labels."""

import shutil

import pytest
import soundfile

from mpitrain.errors import InputError
from mpitrain.formats.labels import from_a_model
from mpitrain.inference import adaptation
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.kaldi.tables import read_table, write_table
from mpitrain.scoring import unlabelled
from tests import launch
from tests.inference.spoken import RATE, WAVES
from tests.scoring.samples import command, command_json


def partition(speakers):
    return sorted(
        sorted(name for name in speakers if speakers[name] == own) for own in set(speakers.values())
    )


TRUE = {name: name[:2] for name in WAVES}


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


def test_a_folders_speakers_are_found_by_one_rank_or_two(plain, tmp_path, capsys):
    (tmp_path / "audio").mkdir()
    for name, samples in (WAVES | {"silence": 0 * WAVES["s0-0"]}).items():
        soundfile.write(tmp_path / "audio" / f"{name}.wav", samples, RATE)
    result = command_json(capsys, "cluster", plain, tmp_path / "audio", tmp_path / "out")
    assert [result[key] for key in ("speakers", "utterances", "sizes", "left_out")] == [4, 12, [3] * 4, 1]
    found = read_table(tmp_path / "out/utt2spk")
    assert partition(found) == partition(TRUE)
    out = read_data_dir(tmp_path / "out")
    assert from_a_model(out.path, out.ids).all()
    done = launch.mpitrain("cluster", plain, tmp_path / "audio", tmp_path / "out", ranks=2, timeout=120)
    assert "4 speakers in 12 utterances" in done.stdout
    assert read_table(tmp_path / "out/utt2spk") == found


def test_labels_that_exist_are_kept_and_spread(plain, copy, tmp_path):
    given = {"s0-0": "ann", "s1-0": "cluster1", "s2-0": "twin1", "s2-1": "twin2"}
    write_table(copy / "utt2spk", given.items())
    command("cluster", plain, copy, tmp_path / "out")
    found = read_table(tmp_path / "out/utt2spk")
    assert given.items() <= found.items()
    assert [found[name] for name in ("s0-2", "s1-2", "s3-0")] == ["ann", "cluster1", "cluster2"]
    assert read_table(tmp_path / "out/utt2labeller").keys() == WAVES.keys() - given.keys()
    assert soundfile.info(read_data_dir(tmp_path / "out").audio(0).path).frames


def test_speakers_of_one_recording_are_neither_joined_nor_in_doubt(plain, copy, tmp_path, monkeypatch):
    """Voice 0 stands for both speakers of recording a."""
    diarised = {"s0-0": "a-speaker1", "s0-1": "a-speaker2", "s1-0": "b-speaker1", "s2-0": "b-speaker2"}
    diarised |= {"s1-1": "c-speaker1", "s1-2": "c-speaker1"}
    write_table(copy / "wav.scp", ((name, f"{name}.wav") for name in diarised))
    write_table(copy / "utt2spk", diarised.items())
    write_table(copy / "utt2session", ((name, speaker[0]) for name, speaker in diarised.items()))
    write_table(copy / "utt2labeller", ((name, "model") for name in diarised))
    monkeypatch.setattr(unlabelled, "DOUBT", -9)
    command("cluster", plain, copy, tmp_path / "out")
    found = read_table(tmp_path / "out/utt2spk")
    assert partition(found) == [["s0-0"], ["s0-1"], ["s1-0", "s1-1", "s1-2"], ["s2-0"]]
    similar = read_table(tmp_path / "out/spk2similar")
    assert set(similar[found["s0-0"]].split()) == {found["s1-0"], found["s2-0"]}

    command("combine", tmp_path / "both", tmp_path / "out", plain.with_name("data"), "--prefix")
    both = read_data_dir(tmp_path / "both")
    assert from_a_model(both.path, both.ids).tolist() == [True] * 6 + [False] * 12
    expected = {f"1-{name}": " ".join(f"1-{own}" for own in rest.split()) for name, rest in similar.items()}
    assert read_table(tmp_path / "both/spk2similar") == expected


def test_adapt_uses_only_true_labels(plain, copy, tmp_path, monkeypatch):
    write_table(copy / "utt2labeller", ((name, "model") for name in WAVES))
    with pytest.raises(InputError, match="a model labelled 12 of its 12 utterances"):
        command("adapt", plain, copy, tmp_path / "out")

    write_table(copy / "utt2labeller", [("s0-0", "model"), ("s2-1", "model")])
    used = []

    def embed_cuts(source, utterances, *rest, original=adaptation.embed_cuts):
        used.extend(map(source.id, utterances))
        return original(source, utterances, *rest)

    monkeypatch.setattr(adaptation, "embed_cuts", embed_cuts)
    command("adapt", plain, copy, tmp_path / "out", "--method", "cosine")
    assert set(used) == WAVES.keys() - {"s0-0", "s2-1"}


def test_eval_scores_only_the_trials_of_true_labels(plain, copy, tmp_path):
    write_table(copy / "utt2labeller", [("s3-1", "model")])
    command("eval", plain, copy, "--scores", tmp_path / "scores")
    assert [line.split()[1] for line in (tmp_path / "scores").read_text().splitlines()] == ["s0-1", "s1-2"]
    write_table(copy / "utt2labeller", [("s0-1", "model")])
    with pytest.raises(InputError, match="2 of its 3 trials rest on a model's labels"):
        command("eval", plain, copy)

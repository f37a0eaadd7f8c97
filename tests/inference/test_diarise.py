"""`diarise` and `Model.diarise`, and the decisions that refuse a recording of several people."""

import functools
import json
import struct

import numpy as np
import pytest
import soundfile
import soxr

import mpitrain
from mpitrain.errors import InputError
from mpitrain.evaluation.diarisation import compare
from mpitrain.formats.labels import from_a_model
from mpitrain.formats.rttm import Turn, read_rttm
from mpitrain.inference import diariser, diarising
from mpitrain.kaldi.datadir import read_data_dir
from tests import launch
from tests.corpus import sets
from tests.inference.spoken import RATE, WAVES, spoken
from tests.inference.stored import make_model
from tests.scoring.samples import command, command_json

TURN = 3.0
SLOT = 3.7


@functools.cache
def talk(*speakers):
    """None is a turn's silence."""
    samples = np.zeros((len(speakers), round(SLOT * RATE)), np.float32)
    for number, (row, speaker) in enumerate(zip(samples, speakers, strict=True)):
        if speaker is not None:
            own = spoken(speaker, 10 + number, TURN)
            row[: len(own)] = own
    return samples.ravel()


def assert_turns(turns, *speakers):
    true = [Turn(SLOT * i, SLOT * i + TURN, f"s{s}") for i, s in enumerate(speakers) if s is not None]
    errors, mapping = compare(turns, true, collar=0.35)
    assert errors.rates()["der"] < 0.05
    assert len({turn.speaker for turn in turns}) == errors.speakers
    return mapping


@pytest.fixture(scope="module")
def model(simple):
    return mpitrain.load(simple)


@pytest.fixture
def calls(tmp_path):
    folder = tmp_path / "calls"
    folder.mkdir()
    soundfile.write(folder / "a b.wav", talk(0, 1, 0), RATE)
    soundfile.write(folder / "call.wav", np.column_stack([talk(2, None), talk(None, 1)]), RATE)
    soundfile.write(folder / "hiss.wav", np.random.default_rng(0).normal(0, 0.05, 3 * RATE), RATE)
    return folder


def test_the_turns_and_the_speakers_are_found_with_any_scoring(model, plain):
    result = model.diarise(talk(0, 1, 0, 2))
    assert assert_turns(result.turns, 0, 1, 0, 2) == {"speaker1": "s0", "speaker2": "s1", "speaker3": "s2"}
    assert [speaker.seconds for speaker in result.speakers] == pytest.approx([6, 3, 3], abs=0.5)
    assert result.rttm("my talk").startswith("SPEAKER my_talk 1 0.")
    assert mpitrain.load(plain).diarise(talk(0, 1, 0, 2)) == result


def test_times_hold_for_a_model_of_another_rate(tmp_path):
    other = mpitrain.load(make_model(tmp_path / "model", sample_rate=11025))
    samples = soxr.resample(talk(0, None, None, 0), RATE, 44100)
    assert_turns(other.diarise((samples, 44100), speakers=1).turns, 0, None, None, 0)


def test_a_count_and_its_bounds_are_followed(model):
    assert len(model.diarise(talk(0, 1, 0, 2), max_speakers=2).speakers) == 2
    assert len(model.diarise(talk(0, 1), speakers=3).speakers) == 3
    for options in (
        {"speakers": 0},
        {"speakers": 2, "max_speakers": 3},
        {"min_speakers": 3, "max_speakers": 2},
    ):
        with pytest.raises(InputError, match="number of speakers"):
            model.diarise(talk(0, 1), **options)


@pytest.mark.parametrize(
    "samples", [np.zeros(0), np.zeros(RATE), np.zeros((RATE, 2)), np.sin(np.arange(50_000))]
)
def test_no_speech_gives_an_empty_result_that_says_so(model, samples):
    result = model.diarise((samples, RATE))
    assert (result.turns, result.speakers, result.note) == ([], [], diariser.NO_SPEECH)


def test_the_sides_of_a_call_are_diarised_apart_and_their_echoes_ignored(model):
    left = talk(0, None, 1)
    right = talk(None, 2, None)
    call = np.column_stack([left + 0.03 * np.roll(right, 800), right + 0.03 * np.roll(left, 800)])
    result = model.diarise(call)
    assert_turns(result.turns, 0, 2, 1)
    assert [speaker.channel for speaker in result.speakers] == [0, 1, 0]
    assert [speaker.channel for speaker in model.diarise(call, speakers=2).speakers] == [0, 1]
    assert_turns(model.diarise(np.column_stack([left, right]), channel=1).turns, None, 2, None)


def test_stereo_of_the_same_speech_has_each_speaker_once(model):
    assert_turns(model.diarise(np.column_stack([talk(0, 1), 0.5 * talk(0, 1)])).turns, 0, 1)


def test_the_enrolled_get_their_names_and_nobody_else_does(model):
    gallery = model.gallery()
    gallery.add("Ann Lee", [WAVES["s1-1"], WAVES["s1-2"]])
    gallery.add("speaker1", WAVES["s3-2"])
    result = model.diarise(talk(0, 1, 0), gallery=gallery)
    assert [(own.name, own.known) for own in result.speakers] == [("speaker2", False), ("Ann Lee", True)]
    assert " Ann_Lee " in result.rttm("a")
    assert not any(own.known for own in model.diarise(talk(0, 1), gallery=gallery, threshold=1e6).speakers)
    gallery.remove("speaker1")
    both = model.diarise(talk(0, 1), gallery=gallery, threshold=-1e6)
    assert [speaker.name for speaker in both.speakers] == ["speaker1", "Ann Lee"]


def test_names_need_a_threshold_that_means_something(model, plain):
    uncalibrated = mpitrain.load(plain)
    gallery = uncalibrated.gallery()
    gallery.add("ann", WAVES["s1-1"])
    with pytest.raises(InputError, match="names need calibrated scores"):
        uncalibrated.diarise(talk(0, 1), gallery=gallery)
    with pytest.raises(InputError, match="gallery: there is none"):
        model.diarise(talk(0, 1), false_accept=0.01)


def test_the_command_writes_a_folders_turns_segments_and_plot(simple, calls, tmp_path, capsys, caplog):
    (calls / "cut.wav").write_bytes((calls / "call.wav").read_bytes()[:30])
    outputs = tmp_path / "out.rttm", "--segments", tmp_path / "turns", "--plot", tmp_path / "turns.svg"
    rows = {
        row["recording"]: row
        for row in command_json(capsys, "diarize", simple, calls, *outputs)["recordings"]
    }
    assert rows["hiss"]["note"] == diariser.NO_SPEECH
    assert "cut.wav" in rows["cut"]["error"] and "Left out 'cut'" in caplog.text
    found = read_rttm(tmp_path / "out.rttm")
    assert list(found) == ["a_b", "call"]
    assert_turns(found["a_b"], 0, 1, 0)
    assert_turns(found["call"], 2, 1)
    assert "hiss: no speech" in (tmp_path / "turns.svg").read_text()

    data = read_data_dir(tmp_path / "turns")
    assert data.speakers == ["a_b-speaker1", "a_b-speaker1", "a_b-speaker2", "call-speaker1", "call-speaker2"]
    assert [data.audio(i).channel for i in range(5)] == [None, None, None, 0, 1]
    assert all(from_a_model(data.path, data.ids))

    # What is enrolled from the turns is known in the next diarisation.
    command("enrol", simple, tmp_path / "turns", tmp_path / "gallery")
    words = "diarise", simple, calls / "a b.wav", *outputs[:3], "--gallery", tmp_path / "gallery"
    assert [own["known"] for own in command_json(capsys, *words)["recordings"][0]["speakers"]] == [True, True]
    assert read_data_dir(tmp_path / "turns").speakers[0] == "a_b-speaker1"


@pytest.mark.parametrize("name", ["out.rttm", "turns/utt2spk"])
def test_a_corrected_output_is_not_replaced(simple, calls, tmp_path, name):
    words = "diarise", simple, calls / "call.wav", tmp_path / "out.rttm", "--segments", tmp_path / "turns"
    command(*words)
    corrected = (tmp_path / name).read_text().replace(" speaker1", " ann").replace(" call-speaker1", " ann")
    (tmp_path / name).write_text(corrected)
    with pytest.raises(InputError, match="it exists"):
        command(*words)
    assert (tmp_path / name).read_text() == corrected


def test_an_interrupted_job_does_only_what_is_left_or_has_changed(simple, calls, tmp_path, monkeypatch):
    read = []

    def reading(source, rate, original=diarising.read_channels):
        read.append(source.path.rpartition("/")[2])
        if len(read) == 3:
            raise KeyboardInterrupt
        return original(source, rate)

    monkeypatch.setattr(diarising, "read_channels", reading)
    out = tmp_path / "out" / "all.rttm"
    with pytest.raises(KeyboardInterrupt):
        command("diarise", simple, calls, out)
    assert not out.exists()
    soundfile.write(calls / "call.wav", talk(3), RATE)
    command("diarise", simple, calls, out)
    assert read[3:] == ["call.wav", "hiss.wav"]
    assert_turns(read_rttm(out)["a_b"], 0, 1, 0)
    assert sorted(path.name for path in out.parent.iterdir()) == ["all.rttm", "all.rttm.origin.json"]


def test_ranks_write_what_one_process_writes(simple, calls, tmp_path):
    (calls / "wav.scp").write_text("x a b.wav\ny call.wav\nz missing.wav\n")
    command("diarise", simple, calls, tmp_path / "one.rttm")
    done = launch.mpitrain("diarise", simple, calls, tmp_path / "two.rttm", "--json", ranks=2, timeout=120)
    assert [bool(row["error"]) for row in json.loads(done.stdout)["recordings"]] == [False, False, True]
    assert (tmp_path / "two.rttm").read_text() == (tmp_path / "one.rttm").read_text() != ""


def test_a_recording_of_over_twelve_hours_is_refused_unread(simple, tmp_path, monkeypatch):
    size = 13 * 3600 * 4000
    with open(tmp_path / "long.wav", "wb") as file:
        fields = b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, 4000, 4000, 1, 8, b"data", size
        file.write(struct.pack("<4sI8sIHHIIHH4sI", *fields))
        file.truncate(size + 44)
    monkeypatch.delattr(diarising, "read_channels")
    with pytest.raises(InputError, match="longer than 12 hours"):
        command("diarise", simple, tmp_path / "long.wav", tmp_path / "out.rttm")
    assert not (tmp_path / "out.rttm").exists()


def test_several_speakers_get_no_decision(model, simple, tmp_path, caplog):
    blend = talk(0, 1, 0, 2)
    gallery = model.gallery()
    gallery.add("s0", WAVES["s0-2"])
    for result in model.verify(WAVES["s0-2"], blend), gallery.identify(blend):
        assert result.decision is None and "several speakers" in result.note
    with pytest.raises(InputError, match="several speakers"):
        gallery.add("s0", blend)
    assert model.speech_seconds(blend) > 5

    command(
        "enrol",
        simple,
        sets.recorded(tmp_path / "data", {"a-1": blend, "b-1": talk(0, 0, 0)}),
        tmp_path / "g",
    )
    assert list(model.gallery(tmp_path / "g")) == ["b"]
    assert "several speakers" in caplog.text


def test_one_who_has_nearly_all_of_the_speech_gets_a_decision(model):
    assert model.verify(WAVES["s0-2"], talk(0, 0, 0, 1, 0, 0, 0, 0)).decision == "same"


def test_a_short_clip_costs_no_check(model, monkeypatch):
    monkeypatch.delattr(diariser, "hear_window")
    assert model.verify(WAVES["s0-2"], WAVES["s0-1"]).decision == "same"

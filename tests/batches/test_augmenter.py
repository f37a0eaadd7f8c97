import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from mpitrain.errors import InputError
from mpitrain.frontend.compute import raw_features
from mpitrain.frontend.filters import mel_matrix
from tests.batches.test_loader import run
from tests.corpus import sets

RAW = {"normalise": "none"}
FULL = {
    "speeds": [0.9, 1.1],
    **{name: {"probability": 0.5} for name in ("reverb", "noise", "babble", "telephone", "specaugment")},
}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return sets.recorded(tmp_path_factory.mktemp("speech"), sets.voices())


def tone(hertz, seconds=1.0):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(16000 * seconds)) / 16000)


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    """Speaker n hums at 1000 (n + 1) Hz."""
    waves = {f"s{s}-{u}": tone(1000 * (s + 1)) for s in range(4) for u in range(2)}
    return sets.recorded(tmp_path_factory.mktemp("tones"), waves)


def rows(folder, steps=3, **sections):
    opened, planner, loader = sets.loader(folder, **{"features": RAW} | sections)
    for plan in map(planner.plan, range(1, steps + 1)):
        for slot, row in enumerate(loader.features(loader.load(plan, range(8)).payload).numpy()):
            yield opened, plan, slot, row


def band(opened, row, hertz):
    """The power in the mel bins that hold a frequency."""
    near = mel_matrix(opened.frontend)[round(hertz / 31.25) - 2 : round(hertz / 31.25) + 3].any(axis=0)
    return np.exp(row)[:, near].sum()


def test_speed_moves_the_pitch_and_makes_a_new_speaker(tones):
    names, seen = sets.planner(tones, augment={"speeds": [1.1, 0.9, 1]}).class_names, set()
    assert len(set(names)) == 12 and names[:4] == ["s0", "s1", "s2", "s3"]
    for opened, plan, slot, row in rows(tones, augment={"speeds": [0.9, 1.1]}):
        speed, speaker = plan.speeds[slot], opened.labels[plan.utterances[slot]]
        expected = raw_features(opened.frontend, tone(1000 * (speaker + 1) * speed))[0].mean(axis=0)
        loud = expected > expected.max() - 5
        np.testing.assert_allclose(row.mean(axis=0)[loud], expected[loud], atol=0.05)
        assert names[plan.labels[slot]] == ("" if speed == 1 else f"sp{speed}-") + f"s{speaker}"
        assert plan.labels[slot] == plan.labels[slot ^ 1]
        seen.add(speed)
    assert seen == {0.9, 1, 1.1}


@pytest.mark.parametrize("name", ["noise", "music", "babble"])
@pytest.mark.parametrize("form", ["folder", "data directory", "wav.scp"])
def test_listed_sounds_are_added_at_the_drawn_ratio(tones, tmp_path, name, form):
    sets.recorded(tmp_path, {"whistle-0": 0.1 * tone(6010, 0.1)})
    source = tmp_path / "wav.scp" if form == "wav.scp" else tmp_path
    if form == "folder":
        (tmp_path / "wav.scp").unlink()
    augment = {name: {"probability": 1, "source": source, "snr": (3, 12)}}
    for opened, plan, slot, row in rows(tones, 1, augment=augment, features=RAW | {"preemphasis": 0}):
        own = 1000 * (opened.labels[plan.utterances[slot]] + 1)
        ratio = 10 * np.log10(band(opened, row, own) / band(opened, row, 6000))
        assert 3 <= plan.effects[name][slot] <= 12
        assert ratio == pytest.approx(plan.effects[name][slot], abs=0.1)


def test_babble_without_a_list_is_other_speakers_and_probabilities_hold(tones):
    sections = {
        "augment": {"babble": {"probability": 0.3, "snr": (0, 0)}},
        "features": RAW | {"preemphasis": 0},
    }
    clean, added = sets.corpus(tones, features=sections["features"]), []
    for opened, plan, slot, row in rows(tones, 25, **sections):
        own = 1000 * (opened.labels[plan.utterances[slot]] + 1)
        alone = band(opened, clean.features(plan.utterances[slot], 0, 20), own)
        others = sum(band(opened, row, hz) for hz in {1000, 2000, 3000, 4000} - {own})
        assert band(opened, row, own) == pytest.approx(alone, rel=0.01)
        added.append(others > alone / 2)
        assert added[-1] == np.isfinite(plan.effects["babble"][slot])
    assert 0.2 < np.mean(added) < 0.4


@pytest.mark.parametrize(
    "features",
    [RAW, {"normalise": "sliding", "sliding_frames": 40, "snip_edges": False, "vad": {"enabled": True}}],
)
def test_a_room_without_echo_gives_the_stored_crop(speech, tmp_path, features):
    soundfile.write(tmp_path / "click.wav", np.eye(300)[120] * 0.01, 16000, "FLOAT")
    sections = {"features": features, "batch": {"frames": (30, 100)}, "steps": 4}
    wet, _ = run(speech, "stream", augment={"reverb": {"probability": 1, "source": tmp_path}}, **sections)
    for ours, plain in zip(wet, run(speech, "stream", **sections)[0], strict=True):
        assert 0 < np.abs(ours - plain).mean() < 0.03


@pytest.mark.parametrize(
    "features", [{}, {"normalise": "sliding", "snip_edges": False, "vad": {"enabled": True}}]
)
def test_full_augmentation_has_the_same_bits_for_any_slices_workers_and_residency(speech, features):
    sections = {"features": features, "batch": {"frames": (50, 130)}}
    expected, problems = run(speech, "stream", workers=1, augment=FULL, **sections)
    assert not problems and all(np.isfinite(batch).all() for batch in expected)
    assert not np.allclose(expected[0], run(speech, "stream", **sections)[0][0], atol=1)
    for mode, ranks in ("host", 3), ("device", 2):
        found, _ = run(speech, mode, ranks, workers=ranks, augment=FULL, **sections)
        assert [batch.tobytes() for batch in found] == [batch.tobytes() for batch in expected]


def test_the_telephone_takes_the_high_band_from_the_rows_that_drew_it_and_changes_no_other_draw(speech):
    noisy = {"noise": {"probability": 1, "snr": (0, 5)}, "reverb": {"probability": 0.5}}
    both, laws = noisy | {"telephone": {"probability": 0.6}}, set()
    for (opened, plan, slot, row), (*_, wide) in zip(
        rows(speech, augment=both), rows(speech, augment=noisy), strict=True
    ):
        laws.add(law := plan.effects["telephone"]["law"][slot])
        if law:
            assert band(opened, row, 1500) == pytest.approx(band(opened, wide, 1500), rel=0.1)
            assert band(opened, row, 6000) < 1e-4 * band(opened, wide, 6000)
        else:
            np.testing.assert_array_equal(row, wide)
    assert laws == {0, 1, 2}


def test_stored_runs_keep_their_crops_rooms_and_noises(speech):
    """The expected means are what the loader of commit 71dc906 gave."""
    found = [row[:, :70].mean() for *_, row in rows(speech, 1, augment=FULL | {"telephone": {}})]
    expected = [19.4917, 11.6425, 8.9589, 16.6104, 18.3281, 10.3295, 19.4850, 20.0159]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_utterance_shorter_than_the_crop_is_augmented_whole_and_then_repeated(tones):
    augment = FULL | {"noise": {"probability": 1}, "specaugment": {}}
    for _, plan, slot, row in rows(tones, augment=augment, batch={"frames": 250}):
        period = {0.9: 109, 1: 98, 1.1: 89}[plan.speeds[slot]]
        assert len(np.unique(row, axis=0)) == period
        np.testing.assert_array_equal(row[period:], row[:-period])


def test_silence_and_tiny_utterances_stay_finite(tmp_path):
    waves = {f"s{s}-0": np.zeros(8000) for s in range(2)} | {f"s{s}-0": tone(500, 0.025) for s in (2, 3)}
    for snip_edges in True, False:
        found, _ = run(
            sets.recorded(tmp_path, waves), "auto", augment=FULL, features={"snip_edges": snip_edges}
        )
        assert np.isfinite(found).all()


def test_specaugment_zeroes_the_planned_bands_and_needs_no_audio(tmp_path):
    sets.stored(tmp_path, sets.matrices(dim=20))
    augment = {"specaugment": {"probability": 0.5, "masks": 2, "max_frames": 4, "max_bins": 3}}
    changed = []
    for (_, plan, slot, row), (*_, plain) in zip(
        rows(tmp_path, 9, augment=augment), rows(tmp_path, 9), strict=True
    ):
        expected = plain.copy()
        for (top, bottom), (left, right) in zip(*plan.masks[slot], strict=True):
            assert bottom - top <= 4 and right - left <= 3
            expected[top:bottom] = expected[:, left:right] = 0
        np.testing.assert_array_equal(row, expected)
        changed.append((row != plain).any())
    assert 0.3 < np.mean(changed) < 0.7
    with pytest.raises(InputError, match="no wav.scp.*need the audio"):
        sets.loader(tmp_path, augment={"speeds": [0.9]})


def test_decoded_audio_that_would_fill_the_disk_is_refused_first(tones, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0.3 * 2**20))
    with pytest.raises(InputError, match=r"and 0\.2 MiB of audio\), and 0\.3 MiB .*data.cache_dir"):
        sets.loader(tones, data={"cache_dir": str(tmp_path)}, augment={"speeds": [0.9]})


def test_bad_lists_are_refused_by_key(speech, tmp_path):
    def attempt(source):
        sets.loader(speech, augment={"noise": {"probability": 1, "source": source}})

    with pytest.raises(InputError, match="augment.noise.source: .*does not exist"):
        attempt(tmp_path / "musan")
    with pytest.raises(InputError, match="augment.noise.source: there is no audio"):
        attempt(tmp_path)
    (tmp_path / "a.wav").write_text("not audio at all")
    with pytest.raises(InputError, match="augment.noise.source: .*a.wav"):
        attempt(tmp_path)
    soundfile.write(tmp_path / "a.wav", tone(100), 16000)
    attempt(tmp_path)

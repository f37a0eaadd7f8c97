"""What a build of the cache does again, and what it does not."""

import logging
import os
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from mpitrain.cache import provenance
from mpitrain.cache.entries import Entry, size_of
from mpitrain.corpus import computed
from mpitrain.errors import InputError
from tests.corpus import sets


@pytest.fixture
def decoded(monkeypatch):
    """The files that builds decode. The one after `limit` interrupts them."""
    seen, blocks = SimpleNamespace(names=[], limit=None), computed.audio_blocks

    def noting(source, *rest):
        if len(seen.names) == seen.limit:
            raise KeyboardInterrupt
        seen.names.append(os.path.basename(source.path))
        return blocks(source, *rest)

    monkeypatch.setattr(computed, "audio_blocks", noting)
    return seen


@pytest.fixture
def folder(tmp_path):
    return sets.recorded(tmp_path / "set", sets.voices(5, 4, seconds=0.5))


def build(folder, cache="cache", **sections):
    data = {"cache_dir": str(folder.with_name(cache)), "residency": "stream"}
    return sets.loader(folder, data=data, augment={"speeds": [0.9]}, **sections)


def contents(cache, folders="*"):
    return {
        path.relative_to(cache): path.read_bytes()
        for path in cache.glob(f"{folders}/**/[!.]*")
        if path.is_file()
    }


def test_one_decoding_gives_the_features_and_the_audio_that_two_give(folder, tmp_path, decoded):
    next(folder.glob("*.wav")).write_bytes(b"no audio")
    build(folder)
    assert len(decoded.names) == len(set(decoded.names)) == 20
    sets.corpus(folder, data={"cache_dir": str(tmp_path / "apart")})
    build(folder, "apart")
    assert len(decoded.names) == 3 * 20
    for kind in "features-*", "audio-*":
        assert contents(tmp_path / "cache", kind) == contents(tmp_path / "apart", kind) != {}


def test_other_features_do_not_store_the_audio_again(folder, tmp_path):
    build(folder)
    before = contents(tmp_path / "cache", "audio-*")
    build(folder, features={"bins": 24})
    assert len(list((tmp_path / "cache").glob("features-*"))) == 2
    assert contents(tmp_path / "cache", "audio-*") == before


@pytest.mark.parametrize("has_features", [False, True], ids=["in both", "in audio"])
def test_an_interrupted_build_does_only_the_rest_and_gives_the_same_bytes(
    folder, tmp_path, decoded, caplog, has_features
):
    caplog.set_level(logging.INFO, "mpitrain")
    if has_features:
        sets.corpus(folder, data={"cache_dir": str(tmp_path / "cache")})
    decoded.limit = len(decoded.names) + 18
    with pytest.raises(KeyboardInterrupt):
        build(folder)
    decoded.limit, decoded.names = None, []
    digest = build(folder)[0].digest
    assert len(decoded.names) == 2 and "the remaining 2 of the 20 utterances" in caplog.text
    assert build(folder, "whole")[0].digest == digest
    for kind in "features-*", "audio-*":
        assert contents(tmp_path / "cache", kind) == contents(tmp_path / "whole", kind) != {}


def test_new_permissions_dates_and_links_rebuild_nothing(folder, tmp_path, decoded, monkeypatch):
    build(folder)
    stored = sets.stored(tmp_path / "stored", sets.matrices())
    sets.corpus(stored, data={"cache_dir": str(tmp_path / "cache")})
    before, decoded.names = contents(tmp_path / "cache"), []
    for number, path in enumerate([*folder.iterdir(), *stored.iterdir()]):
        path.chmod(0o640)
        os.utime(path, (1, 1))
        os.link(path, tmp_path / f"link{number}")
    for _ in range(2):
        build(folder)
        sets.corpus(stored, data={"cache_dir": str(tmp_path / "cache")})
        monkeypatch.setattr(provenance, "_content", None)  # The next start need not read the files again.
    assert not decoded.names and contents(tmp_path / "cache") == before


def test_one_changed_sample_is_noticed_and_costs_one_piece(folder, decoded):
    before = build(folder)[0].features(5)
    path, decoded.names = folder / "s1-1.wav", []
    status, samples = path.stat(), soundfile.read(path)[0]
    samples[3000] = 0.9
    soundfile.write(path, samples, 16000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(build(folder)[0].features(5), before)
    assert decoded.names == ["s1-1.wav"] * 2
    build(folder, features={"bins": 40})
    assert len(decoded.names) == 2 + 20, "the decoded audio does not depend on the front end"


def test_a_file_too_large_to_read_is_known_by_its_date_and_a_sample(tmp_path):
    entry, path = Entry(tmp_path), tmp_path / "large"
    path.write_bytes(bytes(1000))
    os.utime(path, (1, 1))
    provenance.record_sources(entry, "files", [path], most=100)
    path.chmod(0o600)
    assert provenance.sources_unchanged(entry, "files")
    for content, date in (bytes(999) + b"\1", 2), (b"\1" + bytes(999), 1):
        path.write_bytes(content)
        os.utime(path, (date, date))
        assert not provenance.sources_unchanged(entry, "files")


def test_the_size_is_stated_and_checked_before_any_work(tmp_path, decoded, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "mpitrain")
    folder = sets.recorded(tmp_path / "set", {f"s{n}-0": np.zeros(16000 * 4 * n) for n in range(1, 7)})
    with monkeypatch.context() as patch, pytest.raises(InputError, match="would take about 5.1 MiB"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 * 2**20))
        build(folder)
    assert not decoded.names
    build(folder)
    stated = re.search(r"about (\S+) MiB of features and (\S+) MiB of audio", caplog.text).groups()
    found = [size_of(next((tmp_path / "cache").glob(kind))) / 2**20 for kind in ("features-*", "audio-*")]
    assert list(map(float, stated)) == pytest.approx(found, abs=0.1)


def test_a_segment_with_an_absurd_end_is_skipped_and_takes_no_room(tmp_path):
    sets.recorded(tmp_path, {"a": np.zeros(16000)})
    sets.table(tmp_path / "segments", {"s-0": "a 0 1", "s-1": "a 0 1e12"})
    sets.table(tmp_path / "utt2spk", {"s-0": "s", "s-1": "s"})
    assert sets.corpus(tmp_path).frames.tolist() == [98, 0]

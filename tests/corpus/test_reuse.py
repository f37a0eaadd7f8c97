"""A corpus that has grown takes what the cache has, and gives the batches of a fresh build."""

import errno
import gc
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from mpitrain.cache import entries
from mpitrain.cache.entries import size_of
from mpitrain.cache.pruning import format_cache, list_cache, prune_cache
from mpitrain.corpus import pieces
from mpitrain.device.memory import format_size
from tests.corpus import sets
from tests.corpus.test_pieces import decoded  # noqa: F401

WAVES = sets.voices(5, 4, seconds=0.4)
NEW = ["s0-0", "s2-1", "s4-3"]
OLD = [name for name in WAVES if name not in NEW]


def list_only(folder, names):
    sets.table(folder / "wav.scp", {name: f"{name}.wav" for name in names})
    sets.table(folder / "utt2spk", {name: name.partition("-")[0] for name in names})


def build(folder, cache="cache", **features):
    data = {"cache_dir": str(folder.with_name(cache)), "residency": "stream"}
    return sets.loader(folder, data=data, augment={"speeds": [0.9]}, features=features)


def served(corpus, planner, loader):
    batches = [loader.load(planner.plan(step), range(8)).payload[0].tobytes() for step in range(1, 9)]
    usable = np.flatnonzero(corpus.frames).tolist()
    return corpus.digest, corpus.unusable, batches, [corpus.features(i).tobytes() for i in usable]


@pytest.fixture
def folder(tmp_path, monkeypatch, decoded):  # noqa: F811
    """Cached in pieces of four or five, after which three utterances were added among the others."""
    monkeypatch.setattr(pieces, "PIECES", (4, 4))
    folder = sets.recorded(tmp_path / "set", WAVES)
    (folder / "s3-2.wav").write_bytes(b"damaged")
    list_only(folder, OLD)
    build(folder)
    gc.collect()
    list_only(folder, WAVES)
    decoded.names = []
    return folder


def files(names):
    return [f"{name}.wav" for name in names]


def test_only_new_audio_is_decoded_or_takes_room(folder, tmp_path, decoded, monkeypatch):  # noqa: F811
    cache = tmp_path / "cache"
    before = size_of(cache)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=before // 4))
        grown = served(*build(folder))
    assert decoded.names == files(NEW)
    assert size_of(cache) < 1.3 * before
    assert grown == served(*build(folder, "fresh"))
    assert [bad.id for bad in grown[1]] == ["s3-2"]
    listing = format_cache(cache, list_cache(cache), pruned=False)
    assert listing.count("shared)") == 4 and listing.endswith(format_size(size_of(cache)))


def test_other_settings_share_only_the_samples(folder, decoded):  # noqa: F811
    build(folder, window="hamming")
    assert decoded.names == files([*WAVES, *NEW])


@pytest.mark.parametrize("fault", ["changed audio", "damaged piece", "no hard links", "pruned", "killed"])
def test_whatever_befalls_the_old_entry_the_batches_are_those_of_a_fresh_build(
    folder, tmp_path, monkeypatch, fault
):
    link = os.link
    calls = []

    def faulty_link(source, target):
        calls.append(source)
        if fault == "no hard links":
            raise OSError(errno.EPERM, "")
        if fault == "pruned" and len(calls) == 8:
            assert any(listed.removed for listed in prune_cache(tmp_path / "cache"))
        if fault == "killed" and len(calls) == 8:
            raise KeyboardInterrupt
        link(source, target)

    monkeypatch.setattr(entries.os, "link", faulty_link)
    if fault == "changed audio":
        path = folder / "s1-1.wav"
        status = path.stat()
        path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif fault == "damaged piece":
        path = next(tmp_path.glob("cache/features-*/*/feats.1.ark"))
        path.write_bytes(bytes(path.stat().st_size))
    elif fault == "killed":
        with pytest.raises(KeyboardInterrupt):
            build(folder)
    assert served(*build(folder)) == served(*build(folder, "fresh"))
    assert calls


def test_pruning_the_old_entry_leaves_the_new_one_whole(folder, tmp_path, decoded):  # noqa: F811
    cache = tmp_path / "cache"
    running = build(folder)
    expected = served(*running)
    before = size_of(cache)
    found = prune_cache(cache)
    assert sum(listed.removed for listed in found) == 2
    assert sum(listed.freed for listed in found) == before - size_of(cache) < before / 20
    decoded.names = []
    assert served(*running) == served(*build(folder)) == expected and not decoded.names


def test_a_shared_piece_whose_audio_changes_is_replaced_and_then_pruned(folder, tmp_path):
    cache = tmp_path / "cache"
    build(folder)
    sets.recorded(folder, WAVES | {"s1-1": WAVES["s1-0"], "s2-1": WAVES["s2-0"]})
    expected = served(*build(folder, "fresh"))
    running = build(folder)
    assert served(*running) == expected
    gc.collect()
    prune_cache(cache)
    del running
    gc.collect()
    prune_cache(cache, older_than=1)
    (features,) = cache.glob("features-*")
    assert sum(path.stat().st_size for path in features.glob("*/keys")) == 16 * len(WAVES)
    assert served(*build(folder)) == expected


def test_a_corpus_takes_no_piece_with_audio_that_it_lacks(folder, decoded):  # noqa: F811
    list_only(folder, OLD[1:])
    assert served(*build(folder)) == served(*build(folder, "fresh"))
    assert decoded.names == files(OLD[1:4]) + files(OLD[1:])


def test_two_jobs_may_grow_the_same_corpus_at_once(folder, monkeypatch):
    publish = entries.publish
    others = []

    def after_the_other_job(scratch, path):
        monkeypatch.setattr(entries, "publish", publish)
        others.append(build(folder))
        publish(scratch, path)

    monkeypatch.setattr(entries, "publish", after_the_other_job)
    assert served(*build(folder)) == served(*others[0]) == served(*build(folder, "fresh"))

"""Cache entries that are made from audio, in pieces.

A piece holds some utterances, and is an entry of its own. The pieces do not depend on the ranks, so any later
job goes on with a build, and a changed file costs only its piece. A corpus that has grown takes the pieces
that it had before (`reuse.py`). One more entry joins their tables.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.audio.decode import AudioSource, read_audio, stated_seconds
from mpitrain.cache.access import touch
from mpitrain.cache.entries import Entry, cached, folder_for, require_visible, reserved
from mpitrain.cache.provenance import copy_sources, files_behind, record_sources, sources_unchanged
from mpitrain.corpus.computed import Decoder, Product
from mpitrain.corpus.recordings import KEY, Recordings
from mpitrain.corpus.reuse import KEYS, keys_of, probably_missing, take_pieces
from mpitrain.device.memory import format_size
from mpitrain.errors import InputError
from mpitrain.files import write_atomically
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.job.progress import with_progress

log = logging.getLogger(__name__)

PIECE_UTTERANCES, PIECES = 256, (64, 2048)
"""A piece has this many utterances, unless that makes fewer or more pieces."""
CHECKSUMMED_BYTES = 2**28
"""Of one audio file. Every rank may need a part of a huge archive, and should not read all of it."""
RETRIED_SOURCES = 3
SAMPLED = 250
SAMPLING_SECONDS = 3.0
COMMANDS_PER_SAMPLE = 50


def _folder(root: Path, product: Product, recordings: Recordings) -> Path:
    key = [recordings.digest, product.rate, product.channel, product.settings]
    return folder_for(root, product.kind, key)


def _mark(root: Path, product: Product) -> str:
    """The name of an empty file in each folder of this product."""
    return folder_for(root, "product", [product.kind, product.rate, product.channel, product.settings]).name


def _folders(root: Path, product: Product, recordings: Recordings) -> list[Path]:
    """The folder for these recordings, and then those that have the same product of others."""
    own = _folder(root, product, recordings)
    mark = _mark(root, product)
    others = (folder for folder in sorted(root.glob(f"{product.kind}-*")) if folder != own)
    return [own, *(folder for folder in others if os.path.exists(folder / mark))]


def _recovered(retry: list[Any]) -> bool:
    """Whether audio that failed can be read now. Installing sox, say, changes no source file."""
    for source, rate, channel in retry:
        with suppress(InputError):
            read_audio(AudioSource(*source), rate, channel)
            return True
    return False


def _is_piece_current(piece: Entry) -> bool:
    return sources_unchanged(piece, "audio") and not _recovered(piece.facts["retry"])


def _is_usable(piece: Entry) -> bool:
    return piece.is_whole() and _is_piece_current(piece)


def piece_folders(joined: Entry) -> list[Path]:
    """A record's `file` is its piece's place in this list."""
    return [joined.folder.with_name(name) for name in joined.facts["names"]]


def own_pieces_are_current(joined: Entry, comm: Comm) -> bool:
    """Each rank checks a share of the pieces."""
    folders = piece_folders(joined)
    return all(_is_usable(Entry(folders[k])) for k in even_ranges(len(folders), comm.size)[comm.rank])


def _seconds_of(recordings: Recordings, chosen: np.ndarray) -> np.ndarray:
    """The chosen utterances' duration by a sample, and a cautious value, which outliers leave alone."""
    numbers = np.flatnonzero(chosen)
    sample = np.random.default_rng(0).choice(numbers, min(SAMPLED, len(numbers)), replace=False)
    found, deadline = [], time.monotonic() + SAMPLING_SECONDS
    for k, source in enumerate(map(recordings.source, sample.tolist())):
        if source.end is not None or not source.command or k % COMMANDS_PER_SAMPLE == 0:
            with suppress(InputError):
                found.append(stated_seconds(source))
        if time.monotonic() > deadline:
            break
    mean = float(np.mean(found or [0]))
    cautious = mean if len(found) == len(numbers) else min(mean, float(np.median(found or [0])))
    return len(numbers) * np.array([mean, cautious])


def _state_size(root: Path, products: Sequence[Product], recordings: Recordings, missing: np.ndarray) -> None:
    """`missing` has a row for each product. Also refuses at once what would fill the disk hours later."""
    count = np.count_nonzero(missing[0])
    total = recordings.count
    free = shutil.disk_usage(root).free
    first = _seconds_of(recordings, missing[0])
    sizes = {}
    for product, own in zip(products, missing, strict=True):
        seconds = first if np.array_equal(own, missing[0]) else _seconds_of(recordings, own)
        sizes[product.kind] = seconds * product.bytes_per_second
    expected, least = np.sum(list(sizes.values()), axis=0)
    parts = " and ".join(f"{format_size(size[0])} of {kind}" for kind, size in sizes.items())
    if least > free:
        raise InputError(
            f"{root}: caching {recordings.place} would take about {format_size(expected)} ({parts}), and "
            f"{format_size(free)} are free. Set data.cache_dir to a larger disk, run "
            "`mpitrain cache --prune`, or keep less with data.cache."
        )
    share = f"the remaining {count:,} of the {total:,}" if count < total else f"the {total:,}"
    log.info(
        "Caching %s utterances of %s: about %s, in %s (%s free)",
        *(share, recordings.place, parts, root, format_size(free)),
    )


def _piece_count(recordings: Recordings) -> int:
    return min(recordings.count, int(np.clip(recordings.count // PIECE_UTTERANCES, *PIECES)))


def _cut(missing: np.ndarray, pieces: int) -> list[list[int]]:
    """The utterances of each new piece. A build that goes on cuts the rest as a whole build would."""
    found: list[list[int]] = []
    for span in even_ranges(len(missing), pieces):
        utterances = (span.start + np.flatnonzero(missing[span.start : span.stop])).tolist()
        if found and len(found[-1]) + len(utterances) <= len(span):
            found[-1] += utterances
        elif utterances:
            found.append(utterances)
    return found


def _fill_pieces(
    made: Sequence[tuple[Product, Entry]],
    recordings: Recordings,
    utterances: list[int],
    keys: np.ndarray,
) -> dict[str, Any]:
    """A piece of each product, from one decoding. Returns the facts of each."""
    base = recordings.base
    sources = map(recordings.source, utterances)
    files = (file for each in sources for file in files_behind(each.path, each.command, base))
    first_product, first_entry = made[0]
    record_sources(first_entry, "audio", files, CHECKSUMMED_BYTES)
    for _, entry in made[1:]:
        copy_sources(first_entry, "audio", entry)
    for _, entry in made:
        write_atomically(entry.folder / KEYS, keys.tobytes())
    rate = first_product.rate
    channel = first_product.channel
    decode = Decoder(recordings.source, rate, channel)
    with ExitStack() as stack:
        stores = [stack.enter_context(product.storing(entry.folder)) for product, entry in made]
        records = [decode(i, stores) for i in utterances]
    for (product, entry), own in zip(made, zip(*records, strict=True), strict=True):
        entry.save("records", np.fromiter(own, product.record))
    some = decode.failed[:: len(decode.failed) // RETRIED_SOURCES + 1]
    retry = [[recordings.source(i), rate, channel] for i, _ in some]
    rows = {i: row for row, i in enumerate(utterances)}
    failed = [[rows[i], reason] for i, reason in decode.failed]
    return {"pieces": _piece_count(recordings), "failed": failed, "retry": retry}


def _make_piece(
    root: Path,
    product: Product,
    then: Product | None,
    recordings: Recordings,
    utterances: list[int],
    keys: np.ndarray,
) -> str:
    """Returns its name, which the piece of `then` has too."""
    name = hashlib.sha256(keys.tobytes()).hexdigest()[:24]
    fill = partial(_fill_pieces, recordings=recordings, utterances=utterances, keys=keys)

    def build(entry: Entry) -> dict[str, Any]:
        facts: dict[str, Any] = {}

        def build_both(other: Entry) -> dict[str, Any]:
            assert then
            facts.update(fill([(product, entry), (then, other)]))
            return facts

        if then:
            cached(_folder(root, then, recordings), name, Comm(), build_both, _is_piece_current)
        return facts or fill([(product, entry)])

    return cached(_folder(root, product, recordings), name, Comm(), build, _is_piece_current).folder.name


def _join(entry: Entry, pieces: Sequence[Entry], keys: np.ndarray) -> dict[str, Any]:
    """Save each utterance's record, from whichever piece has its key."""
    tables = []
    reasons: dict[int, str] = {}
    first = 0
    for number, piece in enumerate(pieces):
        table = piece.array("records").copy()
        table["file"] = number
        tables.append(table)
        reasons |= {first + row: reason for row, reason in piece.facts["failed"]}
        first += len(table)
        activity.beat()
    held = np.concatenate([keys_of(piece) for piece in pieces])
    order = np.argsort(held, kind="stable")
    rows = order[np.searchsorted(held[order], keys)]
    entry.save("records", np.concatenate(tables)[rows])
    failed = [[i, reasons[rows.item(i)]] for i in np.flatnonzero(np.isin(rows, list(reasons))).tolist()]
    return {"names": [piece.folder.name for piece in pieces], "failed": failed}


def cached_in_pieces(
    root: Path, product: Product, recordings: Recordings, comm: Comm, then: Product | None = None
) -> Entry:
    """The joined entry, with the array `records` and the fact `failed`. Collective.

    `then` will be asked for next, at the same rate and channel. Its pieces are made from the same decoding.
    """
    products = [product, then] if then else [product]
    folder = _folder(root, product, recordings)
    origin = os.path.abspath(recordings.place)
    uses = [use for each in products for use in reserved(_folder(root, each, recordings), origin, comm)]

    def build(entry: Entry) -> dict[str, Any]:
        keys = np.empty(recordings.count, KEY)
        folders = [folder]
        with comm.together():
            if comm.rank == 0:
                for each in products:
                    touch(_folder(root, each, recordings) / _mark(root, each))
                keys = recordings.keys()
                folders = _folders(root, product, recordings)
        comm.broadcast(keys.view(np.uint8))
        missing = np.zeros((len(products), recordings.count), bool)
        names, missing[0] = take_pieces(keys, folders, _is_usable, comm)
        with comm.together():
            if comm.rank == 0 and missing[0].any():
                if then:
                    missing[1] = probably_missing(keys, _folders(root, then, recordings))
                _state_size(root, products, recordings, missing)
        comm.broadcast(missing.view(np.uint8))
        new = _cut(missing[0], _piece_count(recordings))
        made = []
        with comm.together():
            for k in with_progress(even_ranges(len(new), comm.size)[comm.rank], product.kind.capitalize()):
                also = then if missing[:, new[k]].all() else None
                made.append(_make_piece(root, product, also, recordings, new[k], keys[new[k]]))
        names += [name for part in comm.collect(made) for name in part]
        paths = [folder / name for name in sorted(set(names))]
        require_visible(paths, comm)
        return {} if comm.rank else _join(entry, [Entry(path) for path in paths], keys)

    joined = cached(folder, "joined", comm, build, partial(own_pieces_are_current, comm=comm))
    joined.uses += uses
    return joined

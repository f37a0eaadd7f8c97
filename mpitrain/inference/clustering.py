"""`mpitrain cluster`: a data directory with the speakers that a model finds in unlabelled audio."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.corpus.tools.prepare import list_audio
from mpitrain.corpus.tools.subset import fill_subset, front_end_files, tables_in
from mpitrain.errors import InputError
from mpitrain.files import scratch_folder
from mpitrain.formats.labels import LABELLERS, SIMILAR, claim_labelled, from_a_model, publishing_labelled
from mpitrain.inference.enrolling import embed_single_speakers
from mpitrain.inference.folder import StoredModel, read_model
from mpitrain.inference.job import EmbeddingJob
from mpitrain.inference.shards import Embedded
from mpitrain.inference.sources import Source, SpeechOnly
from mpitrain.inference.vector_files import is_data_dir
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.kaldi.datadir import DataDir, read_data_dir
from mpitrain.kaldi.tables import read_table, spellings, write_table
from mpitrain.output import Output
from mpitrain.scoring.pipeline import LEAST_SECONDS
from mpitrain.scoring.unlabelled import Found, Known, cluster_utterances

MOST_UTTERANCES = 500_000
"""The time grows with the square of their number."""
HALVED = 128
"""So many utterances are also embedded in halves."""
ANONYMOUS = re.compile(r".+-speaker\d+|cluster\d+")
"""The names that `diarise` and this command make up."""


def _completed_speakers(source: Path) -> dict[str, str] | None:
    """If utt2spk leaves utterances out, the whole table, with each of them for its own speaker."""
    if not (source / "utt2spk").exists():
        return None
    listing = next(source / name for name in ("feats.scp", "segments", "wav.scp") if (source / name).exists())
    stated = read_table(source / "utt2spk")
    count = len(stated)
    speakers = {
        name: next((stated.pop(form) for form in spellings(name) if form in stated), name)
        for name in read_table(listing)
    }
    if stated:
        raise InputError(
            f"{source / 'utt2spk'}: {next(iter(stated))!r} is not in {listing.name}. Correct its id."
        )
    return speakers if count < len(speakers) else None


@contextmanager
def _complete(source: Path, out: Path, comm: Comm) -> Iterator[Path]:
    """The source as a data directory whose utt2spk, if any, is whole. Collective."""
    with ExitStack() as stack:
        with comm.together():
            if comm.rank == 0 and is_data_dir(source):
                if speakers := _completed_speakers(source):
                    folder = stack.enter_context(scratch_folder(out.parent, out))
                    fill_subset(source, folder, speakers)
                    source = folder
            elif comm.rank == 0:
                if not (source.is_dir() and (files := list_audio(source))):
                    raise InputError(f"{source}: it is no folder of audio or data directory. Check the path.")
                source = stack.enter_context(scratch_folder(out.parent, out))
                write_table(source / "wav.scp", files.items())
        yield Path(comm.share(str(source)))


def _embed(source: Source, stored: StoredModel, comm: Comm) -> tuple[Embedded, np.ndarray]:
    """The utterances, and the halves of some. Collective."""
    if isinstance(source, SpeechOnly):
        whole = embed_single_speakers(source, stored, LEAST_SECONDS, comm)
    else:
        whole = source.embed_on_ranks(np.arange(len(source.frames)), comm)
    with comm.together():
        if comm.rank == 0:
            source.warn_of_failures(whole)
    some = np.sort(np.random.default_rng(0).permutation(whole.spans[:, 0])[:HALVED])
    halves = source.embed_on_ranks(some, comm, lambda frames: [(0, -(-frames // 2)), (frames // 2, frames)])
    return whole, halves.vectors.reshape(-1, 2, stored.dim)


def _given(data: DataDir) -> list[str]:
    """Each utterance's speaker or "". Kaldi writes its own id for none."""
    return ["" if own == name else own for name, own in zip(data.ids, data.speakers or data.ids, strict=True)]


def _known(data: DataDir, speakers: list[str], by_model: np.ndarray, rows: list[int]) -> Known:
    groups = [f"speaker {speakers[i]}" if speakers[i] else f"utterance {i}" for i in rows]
    sessions = data.stated_sessions()
    places = np.array([sessions[i] if speakers[i] else "" for i in rows])
    named = [bool(speakers[i]) and not (by_model[i] and ANONYMOUS.fullmatch(speakers[i])) for i in rows]
    numbers = np.where(places == "", -1, np.unique(places, return_inverse=True)[1])
    return Known(np.unique(groups, return_inverse=True)[1], numbers, np.array(named))


def _names(found: Found, known: Known, given: list[str], taken: set[str]) -> list[str]:
    """For each speaker found. The largest anonymous one gets the lowest number."""
    names = {found.labels[row]: given[row] for row in np.flatnonzero(known.named)}
    sizes = np.bincount(found.labels)
    made_up = (f"cluster{number:0{len(str(len(sizes)))}d}" for number in itertools.count(1))
    free = (name for name in made_up if name not in taken)
    for label in np.argsort(-sizes, kind="stable"):
        names[label] = names.get(label) or next(free)
    return [names[label] for label in range(len(sizes))]


def _write(
    output: Output,
    stored: StoredModel,
    data: DataDir,
    by_model: np.ndarray,
    embedded: Embedded,
    halves: np.ndarray,
) -> dict[str, Any]:
    """An utterance with a true label stays, even if it has no embedding."""
    given = _given(data)
    rows = embedded.spans[:, 0].tolist()
    known = _known(data, given, by_model, rows)
    mean = stored.weights["embedding.mean"]
    found = cluster_utterances(embedded.vectors - mean, halves - mean, known)
    true = {data.ids[i]: name for i, name in enumerate(given) if name and not by_model[i]}
    taken = {given[rows[row]] for row in np.flatnonzero(known.named)} | set(true.values())
    names = _names(found, known, [given[i] for i in rows], taken)
    speakers = true | {data.ids[i]: names[label] for i, label in zip(rows, found.labels, strict=True)}
    similar = {
        name: " ".join(sorted(names[other] for other in others))
        for name, others in zip(names, found.similar, strict=True)
        if others
    }
    with publishing_labelled(output, "cluster", stored.identity) as folder:
        fill_subset(data.path, folder, speakers)
        write_table(folder / LABELLERS, ((name, stored.identity) for name in speakers.keys() - true.keys()))
        write_table(folder / SIMILAR, similar.items())
    sizes = Counter(speakers.values())
    return {
        "speakers": len(sizes),
        "utterances": len(speakers),
        "sizes": sorted(sizes.values(), reverse=True),
        "speakers_in_doubt": len(similar),
        "sure": 1 - np.count_nonzero(~found.sure) / len(speakers),
        "true_labels": len(true),
        "left_out": len(data) - len(speakers),
    }


def cluster(job: EmbeddingJob, out: Path, comm: Comm) -> dict[str, Any] | None:
    """Collective. Returns what was found, on rank 0."""
    summary = None
    with comm.together():
        stored = read_model(job.model, job.allow_code)
        if comm.rank == 0:
            if out.resolve() == job.data.resolve():
                raise InputError(f"{out}: this is also an input. Use another path.")
            copied = [Path(name).parts[0] for name in (*tables_in(job.data), *front_end_files(job.data))]
            output = claim_labelled(out, "cluster", [job.model, job.data], [SIMILAR, *copied])
    with _complete(job.data, out, comm) as tables:
        with comm.together():
            if comm.rank == 0:
                data = read_data_dir(tables, job.allow_commands, need_speakers=False)
                by_model = from_a_model(data.path, data.ids)
                if len(data) > MOST_UTTERANCES:
                    raise InputError(
                        f"{job.data}: it has {len(data):,} utterances, and the limit is {MOST_UTTERANCES:,}. "
                        "Cluster it in parts, and `combine` them."
                    )
        whole_job = replace(job, data=tables)
        with whole_job.start(stored, comm, None, speech_only=whole_job.has_audio(stored)) as source:
            source.path = job.data
            embedded, halves = _embed(source, stored, comm)
            with comm.together(), activity.long_job():
                if comm.rank == 0:
                    summary = _write(output, stored, data, by_model, embedded, halves)
    return summary

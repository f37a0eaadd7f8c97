"""Cutting a data directory into train, dev and held-out speakers, with no overlap to inflate results."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpitrain.corpus.tools.labels import Labels, label
from mpitrain.corpus.tools.subset import write_subset
from mpitrain.corpus.tools.trials import SPEAKERS_TO_JUDGE, Pairing
from mpitrain.errors import InputError
from mpitrain.formats.grouping import members
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.output import claim_folder

log = logging.getLogger(__name__)

PARTS = TRAIN, DEV, TEST = "train", "dev", "test"
DEV_UTTERANCES = 2
DEV_SHARE = 0.1
"""By default dev/ gets at most this share of the utterances that are not held out."""


@dataclass
class Split:
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Part → utterances and speakers."""
    targets: int = 0
    nontargets: int = 0


def _spare_sessions(sessions: np.ndarray, wanted: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Which utterances lie in the smallest sessions: at most `wanted` sessions, and never the last two."""
    names, sizes = np.unique(sessions, return_counts=True)
    order = np.lexsort((rng.random(len(names)), sizes))[: max(min(wanted, len(names) - 2), 0)]
    return np.isin(sessions, names[order[np.cumsum(sizes[order]) <= most]])


def _spare_utterances(sessions: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Which utterances are taken from the sessions in turn, the largest first. Each session keeps one."""
    groups = sorted(members(sessions, rng.permutation(len(sessions))), key=len, reverse=True)
    turns = [group[turn] for turn in range(1, most + 1) for group in groups if turn < len(group)]
    return np.isin(np.arange(len(sessions)), turns[:most])


def _dev_of_person(labels: Labels, own: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """The rows, copies included, that one person can spare. Half, and at least two, remain.

    Whole sessions are the better check, since training has not heard their channel. They are taken only
    where they are small, since a model learns what does not matter from one person's different sessions.
    """
    distinct = own[np.unique(labels.originals[own], return_index=True)[1]]
    sessions = labels.sittings[distinct]
    spare = max(min(len(distinct) // 2, len(distinct) - 2), 0)
    whole = _spare_sessions(sessions, wanted, min(spare, max(wanted, int(DEV_SHARE * len(distinct)))), rng)
    single = _spare_utterances(sessions, min(spare, wanted), rng)
    chosen = distinct[whole if whole.sum() >= single.sum() else single]
    return own[np.isin(labels.originals[own], labels.originals[chosen])]


def _choose_dev(
    labels: Labels, among: np.ndarray, wanted: int | None, rng: np.random.Generator
) -> np.ndarray:
    """The rows for dev/. Without a number, those who have most speech give theirs until the share is full."""
    people = members(labels.people, among)
    people.sort(key=lambda own: (-len(own), rng.random()))
    given = [_dev_of_person(labels, own, DEV_UTTERANCES if wanted is None else wanted, rng) for own in people]
    if wanted is None:
        fitting = int(np.sum(np.cumsum(list(map(len, given))) <= DEV_SHARE * len(among)))
        given = given[: max(fitting, 2)]  # An EER takes two speakers.
    return np.sort(np.concatenate(given))


def _default_test_speakers(count: int) -> int:
    """A quarter, up to twice what it takes to judge a model, and a tenth of a large corpus."""
    if count < 4:
        return 0
    return max(2, min(count // 4, 2 * SPEAKERS_TO_JUDGE), count // 10)


def _choose_test(labels: Labels, pairing: Pairing, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """Whether each utterance is held out. People who can give fair trials are taken first."""
    everyone = np.arange(len(labels.people))
    genders = pairing.genders[np.unique(labels.people, return_index=True)[1]]
    gives_targets = pairing.gives_targets(labels.people, everyone, across_sessions=False)
    order = np.lexsort((rng.random(len(genders)), genders == 0, ~gives_targets))
    if pairing.crosses_sessions(everyone):
        crosses = pairing.gives_targets(labels.people, everyone, across_sessions=True)[order]
        # Training needs people with several sessions too, so it keeps half if the test set can do without.
        for_test = max(SPEAKERS_TO_JUDGE, crosses.sum() // 2)
        several = order[crosses]
        order = np.concatenate([several[:for_test], order[~crosses], several[for_test:]])
    genders = genders[order]
    # A nontarget trial may need two of one gender, so the first two such people come first.
    if len(repeats := np.setdiff1d(np.arange(len(order)), np.unique(genders, return_index=True)[1])):
        pair = np.flatnonzero(genders == genders[repeats[0]])[:2]
        order = np.concatenate([order[pair], np.delete(order, pair)])
    return np.isin(labels.people, order[:wanted])


def split(
    path: Path,
    out_dir: Path,
    *,
    dev_utterances: int | None = None,
    test_speakers: int | None = None,
    same_gender: bool | None = None,
    cross_session: bool | None = None,
    trials: int = 100_000,
    seed: int = 0,
) -> Split:
    """Write train/, dev/ and test/ with its trials. Every utterance goes to exactly one of them."""
    output = claim_folder(out_dir, dict.fromkeys(PARTS))
    data = read_data_dir(path, allow_commands=True)  # Commands are only copied.
    ids = data.ids
    speakers = data.speakers or []
    labels = label(data)
    pairing = Pairing(data, labels, same_gender, cross_session)
    rng = np.random.default_rng(seed)
    result = Split()

    count = labels.people.max() + 1
    if test_speakers is None:
        test_speakers = _default_test_speakers(count)
    if test_speakers and not 2 <= test_speakers <= count - 2:
        raise InputError(
            f"{path}: cannot hold out {test_speakers} of its {count} speakers, since trials and training "
            "each need two. Change --test-speakers; 0 holds out none."
        )
    held_out = _choose_test(labels, pairing, test_speakers, rng)
    rest = np.flatnonzero(~held_out)
    dev = _choose_dev(labels, rest, dev_utterances, rng)
    parts = {TRAIN: np.setdiff1d(rest, dev), DEV: dev, TEST: np.flatnonzero(held_out)}
    if not len(dev) and not held_out.any():
        raise InputError(
            f"{path}: nothing would be cut. A dev set needs --dev-utterances above 0 and speakers with "
            "three utterances; a test set needs --test-speakers and four speakers."
        )
    drawn = pairing.draw(parts[TEST], trials, rng, ", or pass --test-speakers 0") if held_out.any() else None

    with output.publishing() as scratch:
        for name, rows in parts.items():
            if speaker_of := {ids[i]: speakers[i] for i in rows.tolist()}:
                write_subset(path, scratch / name, speaker_of)
                result.sizes[name] = len(speaker_of), len(set(speaker_of.values()))
        if drawn:
            (scratch / TEST / "trials").write_text(drawn.as_text(ids), "utf-8")
    if drawn:
        result.targets = len(drawn.targets)
        result.nontargets = len(drawn.nontargets)
        pairing.warn_if_misleading(drawn, out_dir / TEST / "trials")
    elif count < 4:
        log.warning("%s: with fewer than four speakers none is held out, so nothing can judge a model.", path)
    return result

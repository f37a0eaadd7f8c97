"""Cutting a data directory into train, dev and held-out speakers, with no overlap to inflate results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mpitrain.data.tools.subset import write_subset
from mpitrain.errors import InputError
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.output import claim_folder
from mpitrain.scoring.ids import Numbering

PARTS = TRAIN, DEV, TEST = "train", "dev", "test"


@dataclass
class Split:
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Part → utterances and speakers."""
    targets: int = 0
    nontargets: int = 0


@dataclass(frozen=True)
class _Labels:
    """Numbers from 0, for each utterance."""

    speakers: np.ndarray
    originals: np.ndarray
    people: np.ndarray
    """Speakers that share an original, such as speed-changed copies, are one person."""
    units: np.ndarray
    """What stays together: a session with its copies, or an original when a person has only one session."""


def _linked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Number the groups of utterances that are joined through an equal `a` or an equal `b`."""
    size = a.max() + b.max() + 2
    links = coo_array((np.ones(len(a), bool), (a, b + a.max() + 1)), (size, size))
    return connected_components(links, directed=False)[1][a].astype(np.int64)


def _members(groups: np.ndarray, among: np.ndarray) -> list[np.ndarray]:
    order = among[np.argsort(groups[among], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def _label(speakers: np.ndarray, originals: np.ndarray, sessions: np.ndarray) -> _Labels:
    people = _linked(speakers, originals)
    own_sessions = np.unique(people * len(people) + sessions, return_inverse=True)[1]
    units = _linked(own_sessions, originals)
    unit_counts = np.bincount(people[np.unique(units, return_index=True)[1]])
    units = np.where(unit_counts[people] > 1, units, len(units) + originals)
    return _Labels(speakers, originals, people, units)


def _choose_dev(labels: _Labels, own: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """One person's smallest units, until they hold `wanted` originals. Half, and at least two, remain.

    Up to a tenth of the person's data may go to reaching `wanted` units, so that dev pairs cross sessions.
    """
    distinct = own[np.unique(labels.originals[own], return_index=True)[1]]
    units, sizes = np.unique(labels.units[distinct], return_counts=True)
    chosen, taken, total = [], 0, len(distinct)
    for n in np.lexsort((rng.random(len(units)), sizes))[:wanted]:
        after = taken + sizes[n]
        if after > min(total / 2, total - 2) or (taken >= wanted and after > total / 10):
            break
        chosen.append(units[n])
        taken = after
    return own[np.isin(labels.units[own], chosen)]


def _pairs(
    members: np.ndarray, allowed: Callable[[np.ndarray], np.ndarray], limit: int, rng: np.random.Generator
) -> np.ndarray:
    """[n, 2]: all allowed pairs, or a random `limit` of them, in memory that is bounded by the limit."""
    draws = 8 * limit + 10_000
    if len(members) ** 2 <= draws:
        pairs = np.stack(np.triu_indices(len(members), 1), axis=1)
    else:
        first, second = np.sort(rng.integers(len(members), size=(2, draws // 2)), axis=0)
        pairs = np.stack(np.divmod(np.unique(first * len(members) + second), len(members)), axis=1)
    return rng.permutation(members[pairs][allowed(members[pairs])])[:limit]


def _draw_trials(
    labels: _Labels, test: np.ndarray, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    def differ(column: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return lambda pairs: column[pairs[:, 0]] != column[pairs[:, 1]]

    speakers = _members(labels.speakers, test)
    share = -(-(limit // 2) // len(speakers))
    targets = np.concatenate([_pairs(own, differ(labels.units), share, rng) for own in speakers])
    targets = rng.permutation(targets)[: limit // 2]
    return targets, _pairs(test, differ(labels.people), limit - len(targets), rng)


def _choose_test(path: Path, labels: _Labels, wanted: int | None, rng: np.random.Generator) -> np.ndarray:
    """Whether each utterance is held out. People who can give a target trial are taken first."""
    count = labels.people.max() + 1
    if wanted is None:
        wanted = max(2, count // 10) if count >= 4 else 0
    if wanted and not 2 <= wanted <= count - 2:
        raise InputError(
            f"{path}: cannot hold out {wanted} of its {count} speakers, since trials and training each "
            "need two. Change --test-speakers; 0 holds out none."
        )
    unit_counts = np.bincount(labels.people[np.unique(labels.units, return_index=True)[1]])
    return np.isin(labels.people, np.lexsort((rng.random(count), unit_counts < 2))[:wanted])


def split(
    path: Path,
    out_dir: Path,
    *,
    dev_utterances: int = 2,
    test_speakers: int | None = None,
    trials: int = 100_000,
    seed: int = 0,
) -> Split:
    """Write train/, dev/ and test/ with its trials. Every utterance goes to exactly one of them."""
    output = claim_folder(out_dir, dict.fromkeys(PARTS))
    data = read_data_dir(path, allow_commands=True)  # Commands are only copied.
    ids, speakers = data.ids, data.speakers or []
    columns = speakers, data.originals or ids, data.sessions or speakers
    labels = _label(*(Numbering().numbers(column).astype(np.int64) for column in columns))
    rng, result = np.random.default_rng(seed), Split()

    held_out = _choose_test(path, labels, test_speakers, rng)
    rest = np.flatnonzero(~held_out)
    dev = np.concatenate(
        [_choose_dev(labels, own, dev_utterances, rng) for own in _members(labels.people, rest)]
    )
    parts = {TRAIN: np.setdiff1d(rest, dev), DEV: dev, TEST: np.flatnonzero(held_out)}
    if not len(dev) and not held_out.any():
        raise InputError(
            f"{path}: nothing would be cut. A dev set needs --dev-utterances above 0 and speakers with "
            "three utterances; a test set needs --test-speakers and four speakers."
        )
    lines = []
    if held_out.any():
        targets, nontargets = _draw_trials(labels, parts[TEST], trials, rng)
        if not len(targets):
            raise InputError(
                f"{path}: no speaker has two different utterances, so there is no target trial. "
                "Check utt2spk, or pass --test-speakers 0."
            )
        result.targets, result.nontargets = len(targets), len(nontargets)
        for pairs, label in (targets, "target"), (nontargets, "nontarget"):
            lines += [f"{ids[a]} {ids[b]} {label}\n" for a, b in pairs.tolist()]

    with output.publishing() as scratch:
        for name, members in parts.items():
            if speaker_of := {ids[i]: speakers[i] for i in members.tolist()}:
                write_subset(path, scratch / name, speaker_of)
                result.sizes[name] = len(speaker_of), len(set(speaker_of.values()))
        if lines:
            (scratch / TEST / "trials").write_text("".join(sorted(lines)), "utf-8")
    return result

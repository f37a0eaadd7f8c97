"""Which parts of the utterances are embedded, and the trials that are formed from them."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from mpitrain.errors import InputError
from mpitrain.evaluation.bootstrap import RELIABLE_ERRORS
from mpitrain.formats.grouping import members
from mpitrain.frontend.conditions import MIXED
from mpitrain.scoring.durations import Lengths

CUT_SECONDS = 0.5, 1, 2, 4, 8, 16, 32
MOST_UTTERANCES = 3000
MOST_PER_SPEAKER = 30
FEWEST_PER_SPEAKER = 6
MOST_ENROLLED = 8
TARGETS = 30_000
NONTARGETS = 120_000
"""At most about so many trials are drawn."""
SAME_CONDITION = 4
"""A test in the enrolment's channel is so many times as likely to be drawn as another."""
ENOUGH_WITH_SESSIONS = 10
"""With so many speakers of several sessions, or half of all, the others give no target trials."""


@dataclass(frozen=True)
class Labelled:
    """Columns of numbers, with a row for each utterance or cut."""

    speaker: np.ndarray
    session: np.ndarray
    """Unique over speakers."""
    utterance: np.ndarray
    """Copies of one utterance share it."""
    gender: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Labelled":
        return Labelled(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def by_speaker(self) -> list[np.ndarray]:
        """The rows of each speaker that has any."""
        return members(self.speaker)


@dataclass(frozen=True)
class Cuts:
    labels: Labelled
    vectors: np.ndarray
    seconds: np.ndarray
    step: np.ndarray
    """0 for an utterance's shortest cut, 1 for the next, and so on."""
    conditions: np.ndarray
    """The simulated channel, from 0, or −1 for none."""

    def __getitem__(self, rows: np.ndarray) -> "Cuts":
        return Cuts(
            self.labels[rows], self.vectors[rows], self.seconds[rows], self.step[rows], self.conditions[rows]
        )

    @property
    def longest(self) -> np.ndarray:
        """The row of each utterance's longest cut."""
        return np.flatnonzero(np.append(self.step[1:] == 0, True))


def cut_spans(frames: int, frame_shift: float, seed: int = 0) -> list[tuple[int, int]]:
    """Parts of rising length at random places. The last is the whole utterance, unless that is very long."""
    sizes = [max(round(seconds / frame_shift), 1) for seconds in CUT_SECONDS]
    sizes = [size for size in sizes[:-1] if 1.3 * size < frames] + [min(frames, sizes[-1])]
    starts = np.random.default_rng([frames, seed]).integers(frames - np.array(sizes) + 1).tolist()
    return [(start, start + size) for start, size in zip(starts, sizes, strict=True)]


def choose_utterances(labels: Labelled, per_speaker: int = MOST_PER_SPEAKER) -> np.ndarray:
    """All of a small set. Of a large one, a sample that has as many speakers and sessions as it can."""
    random = np.random.default_rng(0)
    speakers = [random.permutation(rows) for rows in labels.by_speaker]
    speakers = [speakers[number] for number in random.permutation(len(speakers))]
    speakers.sort(key=lambda rows: (np.ptp(labels.session[rows]) == 0, len(rows) == 1))
    speakers = speakers[: MOST_UTTERANCES // FEWEST_PER_SPEAKER]
    sizes = np.array([len(rows) for rows in speakers])
    each = next(n for n in range(per_speaker, 0, -1) if np.minimum(sizes, n).sum() <= MOST_UTTERANCES)
    chosen = []
    for rows in speakers:
        rows = rows[np.argsort(labels.session[rows], kind="stable")]
        place_in_session = np.arange(len(rows)) - np.searchsorted(labels.session[rows], labels.session[rows])
        chosen.append(rows[np.argsort(place_in_session, kind="stable")[:each]])
    return np.sort(np.concatenate(chosen))


def has_sessions(labels: Labelled) -> np.ndarray:
    """For each speaker, whether there are several."""
    return np.array([np.ptp(labels.session[rows]) > 0 for rows in labels.by_speaker])


def sessions_suffice(labels: Labelled) -> bool:
    return bool(has_sessions(labels).sum() >= min(ENOUGH_WITH_SESSIONS, len(labels.by_speaker) / 2))


def sides_apart(labels: Labelled) -> np.ndarray:
    """For each row a number that the two sides of a target trial must differ in, or −1 if it gives none."""
    result = np.full(len(labels.speaker), -1)
    enough = sessions_suffice(labels)
    for rows, several in zip(labels.by_speaker, has_sessions(labels), strict=True):
        if several:
            result[rows] = labels.session[rows]
        elif not enough and np.ptp(labels.utterance[rows]):
            result[rows] = labels.utterance[rows]
    return result


@dataclass(frozen=True)
class Pairs:
    """Trials between enrolments, which are single cuts or means of several, and cuts."""

    enrolments: np.ndarray
    enrolment_seconds: np.ndarray
    """Of an enrolment's mean utterance."""
    enrol: np.ndarray
    test: np.ndarray
    speakers: np.ndarray
    """[2, trials]"""
    lengths: Lengths
    conditions: np.ndarray
    """The simulated channel that both sides share, which may be CLEAN, or else MIXED."""
    smallest_rate: float
    """The least false-accept rate that these trials can measure."""

    @cached_property
    def targets(self) -> np.ndarray:
        return np.asarray(self.speakers[0] == self.speakers[1])


def _enrolments(
    cuts: Cuts, rows: np.ndarray, apart: np.ndarray, random: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For one speaker's rows, each enrolment's members and the rows that it may be tested against."""
    own = apart[rows]
    found = [(row[None], rows[own != apart[row]]) for row in rows]
    for row in random.choice(rows, len(rows) // 2):
        # Some enrolments are of one session and some of several, and a test's session is in none.
        kept_out = random.choice(own[own != apart[row]]) if apart[row] >= 0 else None
        alike = (cuts.step[rows] == cuts.step[row]) & (own != kept_out)
        alike &= cuts.conditions[rows] == cuts.conditions[row]
        if random.random() < 0.5:
            alike &= cuts.labels.session[rows] == cuts.labels.session[row]
        members = random.permutation(rows[alike])[: random.integers(2, MOST_ENROLLED + 1)]
        if len(members) > 1:
            found.append((members, rows[~np.isin(own, apart[members])]))
    return found


def _some(pool: np.ndarray, count: float, favoured: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """At least one, if the pool has any. This is sampling without replacement, by exponential clocks."""
    clocks = random.exponential(size=len(pool)) / np.where(favoured[pool], SAME_CONDITION, 1)
    taken = max(int(count), 1)
    return pool if taken >= len(pool) else pool[np.argpartition(clocks, taken)[:taken]]


def draw_pairs(cuts: Cuts) -> Pairs:
    """Target pairs cross sessions where the data allows, and nontarget pairs have one gender."""
    labels = cuts.labels
    random = np.random.default_rng(0)
    apart = sides_apart(labels)
    if (apart < 0).all():
        raise InputError("no speaker has two different utterances")
    # There are three enrolments for every two cuts.
    targets_each = TARGETS / np.count_nonzero(apart >= 0) / 1.5
    others_each = NONTARGETS / len(apart) / 1.5
    members = []
    tests = []
    for rows in labels.by_speaker:
        others = labels.speaker != labels.speaker[rows[0]]
        alike = others & (labels.gender == labels.gender[rows[0]])
        strangers = np.flatnonzero(alike if alike.any() else others)
        for own, same in _enrolments(cuts, rows, apart, random):
            favoured = cuts.conditions == cuts.conditions[own[0]]
            drawn = (
                _some(same, targets_each, favoured, random),
                _some(strangers, others_each, favoured, random),
            )
            members.append(own)
            tests.append(np.concatenate(drawn))
    enrol = np.repeat(np.arange(len(tests)), list(map(len, tests)))
    test = np.concatenate(tests)
    first = np.array([own[0] for own in members])[enrol]
    counts = np.array(list(map(len, members)))
    seconds = np.array([cuts.seconds[own].sum() for own in members])
    speakers = labels.speaker[np.stack([first, test])]
    nontargets = speakers[0] != speakers[1]
    speaker_pairs, utterance_pairs = (
        _distinct_pairs(column[first[nontargets]], column[test[nontargets]])
        for column in (labels.speaker, labels.utterance)
    )
    # Errors cluster in pairs of like voices, so more utterances of the same speakers help only so far.
    smallest = min(max(RELIABLE_ERRORS / utterance_pairs, 0.1 / speaker_pairs), 0.5)
    means = np.stack([cuts.vectors[own].mean(axis=0) for own in members])
    lengths = Lengths(seconds[enrol], counts[enrol], cuts.seconds[test])
    conditions = np.where(cuts.conditions[first] == cuts.conditions[test], cuts.conditions[test], MIXED)
    return Pairs(means, seconds / counts, enrol, test, speakers, lengths, conditions, smallest)


def _distinct_pairs(a: np.ndarray, b: np.ndarray) -> int:
    return len(np.unique(np.minimum(a, b).astype(np.int64) << 32 | np.maximum(a, b)))

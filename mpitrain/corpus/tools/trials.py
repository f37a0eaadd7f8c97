"""Drawing a trial list, for `trials` and `split`."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpitrain.corpus.tools.labels import Labels, has_several, label
from mpitrain.errors import InputError
from mpitrain.evaluation.bootstrap import FEWEST_SPEAKERS
from mpitrain.files import write_atomically
from mpitrain.formats.grouping import members
from mpitrain.kaldi.datadir import DataDir, read_data_dir
from mpitrain.kaldi.tables import shorten
from mpitrain.output import claim_file
from mpitrain.text import and_more, plural

log = logging.getLogger(__name__)

SPEAKERS_TO_JUDGE = 10
TRIALS_TO_JUDGE = 300
"""With fewer, a list without errors does not show that their rate is under 1% (the rule of three)."""

Allowed = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Two arrays of utterances → which of these pairs may be drawn."""


@dataclass(frozen=True)
class Trials:
    targets: np.ndarray
    nontargets: np.ndarray
    """[n, 2] utterances, the lower number first."""

    def as_text(self, ids: list[str]) -> str:
        kinds = (self.targets, "target"), (self.nontargets, "nontarget")
        return "".join(
            sorted(f"{ids[a]} {ids[b]} {kind}\n" for pairs, kind in kinds for a, b in pairs.tolist())
        )


def _pairs(rows: np.ndarray, allowed: Allowed, limit: int, rng: np.random.Generator) -> np.ndarray:
    """[n, 2]: all allowed pairs, or a random `limit` of them, in memory that is bounded by the limit."""
    draws = 8 * limit + 10_000
    if len(rows) ** 2 <= draws:
        first, second = np.nonzero(rows[:, None] < rows)
    else:
        first, second = np.sort(rng.integers(len(rows), size=(2, draws // 2)), axis=0)
        first, second = np.divmod(np.unique(first * len(rows) + second), len(rows))
    first = rows[first]
    second = rows[second]
    chosen = rng.permutation(np.flatnonzero(allowed(first, second)))[:limit]
    return np.column_stack([first[chosen], second[chosen]])


def _require_genders(data: DataDir, genders: list[str]) -> None:
    table = data.path / "spk2gender"
    if missing := sorted({name for name, own in zip(data.speakers or [], genders, strict=True) if not own}):
        cause = "no such file"
        if table.is_file():
            cause = f"{shorten(missing[0])}{and_more(len(missing))} has no entry of m or f"
        raise InputError(
            f"{table}: {cause}, and --same-gender needs every speaker's gender. Write a line `speaker m` or "
            "`speaker f` for each, or leave out the option to use the genders that are known."
        )


def _are_enough(able: int, of: int) -> bool:
    """Whether a list may rest on those speakers alone who can keep a rule."""
    return able > 0 and able >= min(FEWEST_SPEAKERS, of / 2)


class Pairing:
    """The pairs that a data directory offers.

    A rule that is True must be kept, and one that is None is kept as far as the tables allow.
    """

    def __init__(
        self, data: DataDir, labels: Labels, same_gender: bool | None, cross_session: bool | None
    ) -> None:
        if cross_session and data.sessions is None:
            raise InputError(
                f"{data.path}: there is neither utt2session nor segments, and --cross-session needs the "
                "sessions. Write a utt2session, with a line `utterance session` for each."
            )
        self._data = data
        self._labels = labels
        self._same_gender = same_gender
        self._cross_session = cross_session
        genders = [""] * len(data) if same_gender is False else data.genders()
        if same_gender:
            _require_genders(data, genders)
        self.genders = np.fromiter(map(("", "m", "f").index, genders), np.int8, len(data))
        """For each utterance. 0 is unknown."""

    def gives_targets(self, groups: np.ndarray, among: np.ndarray, across_sessions: bool) -> np.ndarray:
        """For each of the speakers or people, whether the rows `among` hold a target pair."""
        if across_sessions:
            return has_several(groups, self._labels.sittings, among[self._labels.has_session[among]])
        return has_several(groups, self._labels.units, among)

    def crosses_sessions(self, among: np.ndarray) -> bool:
        """Whether every pair of a list of these rows is to cross sessions."""
        if self._cross_session is not None:
            return self._cross_session
        speakers = self._labels.speakers
        return _are_enough(
            self.gives_targets(speakers, among, across_sessions=True).sum(),
            of=self.gives_targets(speakers, among, across_sessions=False).sum(),
        )

    def _impostors(self, among: np.ndarray) -> np.ndarray:
        """The rows for nontarget pairs: those of a known gender, if these are enough."""
        genders = self.genders[among][np.unique(self._labels.people[among], return_index=True)[1]]
        sizes = np.bincount(genders)[1:]
        return among[self.genders[among] > 0] if _are_enough(sizes[sizes > 1].sum(), len(genders)) else among

    def _draw_targets(
        self, among: np.ndarray, limit: int, across: bool, rng: np.random.Generator
    ) -> np.ndarray:
        speakers = self._labels.speakers
        sessions = self._labels.sittings if across else self._labels.units
        if across:  # Often few speakers have several sessions, and the others need no share.
            able = self.gives_targets(speakers, among, across_sessions=True)
            among = among[self._labels.has_session[among] & able[speakers[among]]]
        groups = members(speakers, among)
        share = math.ceil(limit / len(groups))
        pairs = [_pairs(own, lambda a, b: sessions[a] != sessions[b], share, rng) for own in groups]
        return rng.permutation(np.concatenate(pairs))[:limit]

    def _draw_nontargets(
        self, among: np.ndarray, limit: int, across: bool, rng: np.random.Generator
    ) -> np.ndarray:
        people = self._labels.people
        sessions = self._labels.sessions
        genders = self.genders

        def is_allowed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            may_be_alike = (genders[a] == genders[b]) | (genders[a] == 0) | (genders[b] == 0)
            allowed = (people[a] != people[b]) & may_be_alike
            return allowed & (sessions[a] != sessions[b]) if across else allowed

        pairs = _pairs(self._impostors(among), is_allowed, limit, rng)
        if not len(pairs) and not self._same_gender:  # One man and one woman, for example.
            return _pairs(among, lambda a, b: people[a] != people[b], limit, rng)
        return pairs

    def draw(self, among: np.ndarray, limit: int, rng: np.random.Generator, or_else: str = "") -> Trials:
        """Targets fill up to half of the limit, evenly over speakers. `or_else` ends an error's advice."""
        across = self.crosses_sessions(among)
        targets = self._draw_targets(among, limit // 2, across, rng)
        if not len(targets):
            what, table = ("sessions", "utt2session") if across else ("utterances", "utt2spk")
            raise InputError(
                f"{self._data.path}: no speaker has two different {what}, so there is no target trial. "
                f"Check {table}{or_else}."
            )
        nontargets = self._draw_nontargets(among, limit - len(targets), across, rng)
        if not len(nontargets):
            raise InputError(
                f"{self._data.path}: there is no nontarget trial. That takes two speakers, and with "
                f"--same-gender two of one gender. Add speakers{or_else}."
            )
        return Trials(targets, nontargets)

    def warn_if_misleading(self, trials: Trials, place: Path) -> None:
        """Of a list that is too small to judge a model, or easy where the user did not ask for that."""
        a, b = trials.targets.T
        stated = self._labels.has_session
        sittings = self._labels.sittings
        easy = int(np.sum(~(stated[a] & stated[b]) | (sittings[a] == sittings[b])))
        if easy and self._cross_session is not False:
            log.warning(
                f"{place} is an easy list: {easy:,} of {len(a):,} target pairs are not known to cross "
                "sessions, so the channel helps to match them. That takes a utt2session, and speakers with "
                "two sessions."
            )
        first, second = self.genders[trials.nontargets.T]
        easy = int(np.sum((first == 0) | (first != second)))
        if easy and self._same_gender is not False:
            log.warning(
                f"{place} is an easy list: {easy:,} of {len(first):,} nontarget pairs are not known to be of "
                "one gender. That takes a spk2gender, and speakers who share a gender."
            )
        kinds = trials.targets, trials.nontargets
        speakers = min(len(np.unique(self._labels.people[pairs])) for pairs in kinds)
        if speakers < SPEAKERS_TO_JUDGE or min(map(len, kinds)) < TRIALS_TO_JUDGE:
            log.warning(
                f"{place} is too small to judge a model: its {len(a):,} target and {len(first):,} nontarget "
                f"trials rest on {plural(speakers, 'speaker')}, so even an EER of 0% may be luck. That takes "
                f"at least {SPEAKERS_TO_JUDGE} speakers and {TRIALS_TO_JUDGE} trials of each kind."
            )


def write_trials(
    path: Path,
    out: Path,
    *,
    same_gender: bool | None = None,
    cross_session: bool | None = None,
    trials: int = 100_000,
    seed: int = 0,
) -> Trials:
    data = read_data_dir(path, allow_commands=True)  # No audio is read.
    pairing = Pairing(data, label(data), same_gender, cross_session)
    drawn = pairing.draw(np.arange(len(data)), trials, np.random.default_rng(seed))
    text = drawn.as_text(data.ids).encode()

    def is_the_same(old: Path) -> bool:
        """A published list looks just like one of ours, so no other list is ever replaced."""
        return old.stat().st_size == len(text) and old.read_bytes() == text

    write_atomically(claim_file(out, "this same trial list", is_the_same, [path]), text)
    pairing.warn_if_misleading(drawn, out)
    return drawn

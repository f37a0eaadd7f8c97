"""Trial lists and score files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import replacing
from mpitrain.scoring.columns import Block, count_fields, read_columns
from mpitrain.scoring.ids import Numbering, match_ids, numbered
from mpitrain.scoring.origin import Origin, write_origin

LABELS = dict.fromkeys(["target", "tgt", "1", "1.0", "true"], True) | dict.fromkeys(
    ["nontarget", "non-target", "non_target", "imp", "0", "0.0", "-1", "false"], False
)
WRITTEN_LINES = 50_000


@dataclass(frozen=True)
class Side:
    """One column of ids: trial i has names[codes[i]]."""

    names: list[str]
    codes: np.ndarray

    def equals(self, other: "Side") -> bool:
        return self.names == other.names and np.array_equal(self.codes, other.codes)


@dataclass(frozen=True)
class Trials:
    path: Path
    lines: np.ndarray
    enrol: Side
    test: Side
    values: np.ndarray | None
    """A trial list's labels, True for a target, or a score file's scores."""

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, trial: int) -> str:
        return f"{self.path}:{self.lines[trial]}"

    def pair(self, trial: int) -> str:
        return " ".join(side.names[side.codes[trial]] for side in (self.enrol, self.test))

    def keys(self) -> np.ndarray:
        return self.enrol.codes.astype(np.int64) * len(self.test.names) + self.test.codes

    def targets(self) -> np.ndarray:
        """The labels, which must be of both classes."""
        if self.values is None:
            raise InputError(f"{self.path}: the trials have no labels. Add `target` or `nontarget` to each.")
        if self.values.all() or not self.values.any():
            kind = "target" if self.values[0] else "nontarget"
            raise InputError(
                f"{self.path}: all {len(self)} trials are {kind} trials, one class only. "
                "Use a list with both targets and nontargets."
            )
        return self.values

    def find(self, side: Side, known: Mapping[str, int], where: object) -> np.ndarray:
        """The number in `known` of each of a side's names; any that is missing is an error."""
        found = match_ids(side.names, known)
        if missing := int((found < 0).sum()):
            code = int(np.argmin(found))
            more = f" (and {missing - 1} more)" if missing > 1 else ""
            raise InputError(
                f"{self.place(int(np.argmax(side.codes == code)))}: {side.names[code]!r} is missing from "
                f"{where}{more}. Add what is missing, or remove those trials."
            )
        return found


def _label_share(column: Sequence[str]) -> float:
    return sum(word.lower() in LABELS for word in column) / len(column)


def _labels(path: Path, block: Block, column: int) -> np.ndarray:
    words = block.columns[column]
    meanings = {word: LABELS.get(word.lower()) for word in dict.fromkeys(words)}
    for word, meaning in meanings.items():
        if meaning is None:
            place = f"{path}:{block.lines[words.index(word)]}"
            raise InputError(f"{place}: {word!r} is not a label. Use target and nontarget, or 1 and 0.")
    return np.fromiter(map(meanings.__getitem__, words), bool, len(words))


def _number(word: str) -> float:
    try:
        return float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan


def _scores(path: Path, block: Block, column: int) -> np.ndarray:
    words = block.columns[column]
    try:
        scores = np.fromiter(map(float, words), np.float64, len(words))
    except ValueError:
        # Beside decimal points, a comma would group thousands: 1,234 is not taken for 1.234 there.
        points = any("." in word for word in words)
        scores = np.array([np.nan if points and "," in word else _number(word) for word in words])
    if not np.isfinite(scores).all():
        row = int(np.argmin(np.isfinite(scores)))
        raise InputError(
            f"{path}:{block.lines[row]}: {words[row]!r} is not a finite score. Lines are `enrol test score`, "
            "and commands take the score file and the trial list in the order that --help shows."
        )
    return scores


def _trial_layout(path: Path, block: Block) -> dict[str, int]:
    if len(block.columns) == 2:
        return {"enrol": 0, "test": 1}
    if len(block.columns) != 3:
        raise InputError(
            f"{path}:{block.lines[0]}: {count_fields(len(block.columns))}. A trial is `enrol test`, with "
            "or without a label before or after; more need a header with modelid, segmentid and targettype."
        )
    first, last = _label_share(block.columns[0]), _label_share(block.columns[2])
    if first == last == 1 and not block.columns[2][0][-1].isalpha():
        raise InputError(
            f"{path}: the first and the last column could both be the label. Write target and nontarget."
        )
    return {"label": 0, "enrol": 1, "test": 2} if first > last else {"enrol": 0, "test": 1, "label": 2}


def _score_layout(path: Path, block: Block) -> dict[str, int]:
    """`enrol test score`, with a label after it as WeSpeaker writes, or `score enrol test`."""
    width = len(block.columns)
    if width not in (3, 4) or width == 4 and _label_share(block.columns[3]) < 1:
        raise InputError(f"{path}:{block.lines[0]}: {count_fields(width)}. Lines are `enrol test score`.")
    first, last = ([_number(word) for word in block.columns[column][:100]] for column in (0, 2))
    fractional = any(value % 1 for value in first)
    if width == 3 and np.isnan(last).any() and np.isfinite(first).all() and fractional:
        return {"score": 0, "enrol": 1, "test": 2}
    return {"enrol": 0, "test": 1, "score": 2}


def _read(path: Path, value: str) -> Trials:
    guess, parse = (_trial_layout, _labels) if value == "label" else (_score_layout, _scores)
    header, blocks = read_columns(path)
    first = next(blocks)
    layout = header or guess(path, first)
    enrol, test = Numbering(), Numbering()
    parts = []
    for block in chain([first], blocks):
        codes = enrol.numbers(block.columns[layout["enrol"]]), test.numbers(block.columns[layout["test"]])
        parts.append((block.lines, *codes, *([parse(path, block, layout[value])] if value in layout else [])))
    lines, enrol_codes, test_codes, *values = map(np.concatenate, zip(*parts, strict=True))
    sides = Side(enrol.names, enrol_codes), Side(test.names, test_codes)
    return Trials(path, lines, *sides, values[0] if values else None)


def _sorted_keys(trials: Trials, what: str) -> tuple[np.ndarray, np.ndarray]:
    """The pairs' keys in order, and their trials. A pair may be repeated, but not with another value."""
    keys = trials.keys()
    order = np.argsort(keys)
    keys = keys[order]
    if trials.values is not None:
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        clashes = repeats[
            ~np.isclose(trials.values[order[repeats]], trials.values[order[repeats + 1]], atol=0)
        ]
        if len(clashes):
            earlier, later = sorted(order[clashes[0] : clashes[0] + 2])
            raise InputError(
                f"{trials.place(later)}: {trials.pair(later)!r} has another {what} on line "
                f"{trials.lines[earlier]}. Remove the wrong line."
            )
    return keys, order


def read_trials(path: str | Path) -> Trials:
    trials = _read(Path(path), "label")
    _sorted_keys(trials, "label")
    return trials


def read_scores(path: str | Path, trials: Trials) -> np.ndarray:
    """The score of each trial, joined by ids. Scores of other trials are ignored."""
    scored = _read(Path(path), "score")
    if scored.values is None:
        raise InputError(f"{path}: its header names no column of scores. Call that column `score` or `LLR`.")
    keys, order = _sorted_keys(scored, "score")
    if scored.enrol.equals(trials.enrol) and scored.test.equals(trials.test):
        return scored.values
    enrol, test = (
        match_ids(wanted.names, numbered(present.names))[wanted.codes]
        for wanted, present in ((trials.enrol, scored.enrol), (trials.test, scored.test))
    )
    wanted = np.where((enrol < 0) | (test < 0), -1, enrol * len(scored.test.names) + test)
    # Looking keys up in their own order keeps the search within the CPU's cache.
    by_key, positions = np.argsort(wanted), np.empty(len(wanted), np.int64)
    positions[by_key] = np.searchsorted(keys, wanted[by_key]).clip(max=len(keys) - 1)
    missing = np.flatnonzero(keys[positions] != wanted)
    if len(missing):
        more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise InputError(
            f"{trials.place(missing[0])}: the score of {trials.pair(missing[0])!r} is missing from "
            f"{path}{more}. Score this trial list."
        )
    return scored.values[order[positions]]


def write_scores(path: Path, trials: Trials, scores: np.ndarray, origin: Origin | None = None) -> None:
    """White space in an id becomes `_`, which `match_ids` takes for the same id."""
    enrol, test = (
        np.array(["_".join(name.split()) for name in side.names], object)
        for side in (trials.enrol, trials.test)
    )
    with replacing(path) as file:
        for start in range(0, len(trials), WRITTEN_LINES):
            part = slice(start, start + WRITTEN_LINES)
            rows = np.column_stack(
                [enrol[trials.enrol.codes[part]], test[trials.test.codes[part]], scores[part]]
            )
            file.write(("%s %s %.9g\n" * len(rows) % tuple(rows.ravel().tolist())).encode())
    write_origin(path, origin or {})

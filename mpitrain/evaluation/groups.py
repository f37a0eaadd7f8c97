"""Dividing trials into groups by a table of `id value` lines, for `metrics --by`."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.evaluation.speakers import SEPARATOR
from mpitrain.formats.grouping import members
from mpitrain.formats.ids import match_ids, numbered
from mpitrain.formats.sheets import (
    SEPARATORS,
    as_number,
    first_lines,
    is_missing,
    read_cells,
    refuse_unclear_commas,
    split_line,
)
from mpitrain.formats.trials import Trials
from mpitrain.kaldi.genders import find_gender
from mpitrain.kaldi.tables import read_table, shorten

MOST_NUMBERS = 8
NUMERIC_GROUPS = 4
"""A table of more than eight different numbers is cut into four ranges."""
UNKNOWN = "(not listed)"
_UNIT = re.compile(r"(?<=\d) ?([^\W\d_]+|%)$")


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _separator(path: Path) -> str:
    """The one that follows the id in most lines, so that a title does not decide."""
    lines = [line for _, line in first_lines(path)]

    def count(separator: str) -> int:
        rows = (split_line(line, separator) for line in lines)
        return sum(len(row) > 1 and len(row[0].split()) == 1 and bool(row[1]) for row in rows)

    # `a, hall` also has two fields between spaces, and so may the title of a table that has commas.
    # So the order of the separators decides among those that fit half of the lines.
    return max(SEPARATORS, key=lambda separator: min(count(separator), len(lines) / 2))


def _find_rows(names: list[str], ids: list[str], path: Path, speakers: dict[str, str]) -> np.ndarray:
    """Each name's place in `ids`, or -1: by the name, else by its speaker, else by its first part."""
    known = numbered(ids)
    rows = match_ids(names, known, path)
    by_speaker = {name.replace(" ", "_"): row for name, row in known.items()}
    owners = [*speakers.values(), None]
    utterances = match_ids(names, numbered(list(speakers)), path)
    for i in np.flatnonzero(rows < 0).tolist():
        speaker = owners[utterances[i]] or SEPARATOR.split(names[i], 1)[0]
        rows[i] = by_speaker.get(_tidy(speaker), -1)
    return rows


def _read_table(path: Path, separator: str, id_column: int) -> dict[str, dict[str, int]]:
    """Id → its values → a line of each. The value follows the id, or else comes before it."""
    table: dict[str, dict[str, int]] = {}
    for number, cells in read_cells(path, separator):
        if len(cells) > id_column:
            others = cells[id_column + 1 :] or cells[:id_column] or [""]
            value = _tidy(" ".join(others) if separator == " " else others[0])
            values = table.setdefault(_tidy(cells[id_column]), {})
            values.setdefault(UNKNOWN if is_missing(value) else value, number)
    return table


def _read_values(path: Path, trials: Trials, speakers: dict[str, str]) -> tuple[list[str], dict[str, int]]:
    """The values of the enrolment ids and then of the test ids, and a line on which each value stands.

    A title or a header is a row like any other, whose id no trial has.
    """
    separator = _separator(path)
    for id_column in 0, 1:  # pandas puts a row number first.
        table = _read_table(path, separator, id_column)
        ids = list(table)
        sides = trials.enrol, trials.test
        rows = np.concatenate([_find_rows(side.names, ids, path, speakers) for side in sides])
        if (rows >= 0).any():
            break
    values = {-1: UNKNOWN}
    lines: dict[str, int] = {}
    for row in np.unique(rows[rows >= 0]).tolist():
        (value, number), *others = table[ids[row]].items()
        if others:
            raise InputError(
                f"{path}:{others[0][1]}: {shorten(ids[row])} has another value on line {number}. Remove one."
            )
        values[row] = value
        if value != UNKNOWN:
            lines.setdefault(value, number)
    if not lines:
        raise InputError(
            f"{path}: it lists none of the trials' ids or speakers, such as {trials.test.names[0]!r}, with a "
            "value. Give lines of `id value`, and --utt2spk if the ids are speakers."
        )
    return [values[row] for row in rows.tolist()], lines


def _as_numbers(path: Path, lines: dict[str, int]) -> dict[str, float] | None:
    """Value → number, if the values are measurements. They may all have one unit, as in `3.5 s`."""
    units = {match[1] for value in lines if (match := _UNIT.search(value))}
    bare = {value: _UNIT.sub("", value) if len(units) == 1 else value for value in lines}
    numbers = {value: number for value in lines if (number := as_number(bare[value])) is not None}
    looks_numeric = sum(
        bool(re.fullmatch(r"[-+.,'\s\d]+", word)) and "-" not in word[1:] for word in bare.values()
    )
    if max(len(numbers), looks_numeric) <= max(MOST_NUMBERS, len(lines) / 2):
        return None
    for value, line in lines.items():
        if value not in numbers and value.lower() not in ("none", "na"):
            raise InputError(
                f"{path}:{line}: {shorten(value)} is not one plain number, in a table of numbers. "
                "Write a number such as 1234.5, or n/a."
            )
    refuse_unclear_commas(path, {bare[value]: lines[value] for value in numbers})
    return numbers


def _folded(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".")


def _group_names(values: Iterable[str]) -> dict[str, str]:
    """Value → the first spelling of it. Case does not count, nor `m` against `male` in a table of genders."""
    genders = {value: find_gender(value) for value in values}
    are_genders = None not in genders.values()
    first: dict[str, str] = {}
    return {
        value: first.setdefault(gender if are_genders and gender else _folded(value), value)
        for value, gender in genders.items()
    }


def _by_words(values: list[str], enrol: np.ndarray, test: np.ndarray) -> tuple[list[str], np.ndarray]:
    words, codes = np.unique(values, return_inverse=True)
    pairs = np.minimum(codes[enrol], codes[test]) * len(words) + np.maximum(codes[enrol], codes[test])
    kinds, group = np.unique(pairs, return_inverse=True)
    return [
        " / ".join(dict.fromkeys(words[list(divmod(kind, len(words)))].tolist())) for kind in kinds
    ], group


def _by_quartiles(smaller: np.ndarray) -> tuple[list[str], np.ndarray]:
    edges = np.unique(np.nanquantile(smaller, np.linspace(0, 1, NUMERIC_GROUPS + 1), method="lower"))
    if len(edges) == 1:
        edges = edges.repeat(2)
    names = [f"{low:g} to {high:g}" for low, high in pairwise(edges)] + [UNKNOWN]
    return names, np.where(np.isnan(smaller), len(names) - 1, np.searchsorted(edges[1:-1], smaller, "right"))


def group_trials(trials: Trials, path: Path, utt2spk: Path) -> dict[str, np.ndarray]:
    """Each group's trials. Words group by both sides' values, and numbers by the smaller one's quartile."""
    values, lines = _read_values(path, trials, read_table(utt2spk) if utt2spk.is_file() else {})
    enrol = trials.enrol.codes
    test = trials.test.codes + len(trials.enrol.names)
    if (numbers := _as_numbers(path, lines)) is None:
        name_of = _group_names(lines)
        names, group = _by_words([name_of.get(value, UNKNOWN) for value in values], enrol, test)
    else:
        measured = np.array([numbers.get(value, np.nan) for value in values])
        # A side may well be unlisted, such as a speaker who is enrolled from several utterances.
        names, group = _by_quartiles(np.fmin(measured[enrol], measured[test]))
    return {names[group[rows[0]]]: rows for rows in members(group)}

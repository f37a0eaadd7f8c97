"""Trial lists, score files and enrolment lists as fields, however they were separated, titled or quoted."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.kaldi.tables import read_lines
from mpitrain.pulse import pulse

BLOCK_LINES = 50_000
TITLE_LINES = 10
"""A header is looked for in so many lines."""
HEADINGS = {
    "enrol": r"model(id)?|enroll?(ment)?(id|utt|file)?",
    "test": r"segment(id)?|test(id|utt|file)?",
    "label": r"target(type)?|label|istarget|key",
    "score": r"llr|score",
}

Header = dict[str, int] | None
"""The positions of the columns that a header names, if there is one."""


@dataclass(frozen=True)
class Block:
    """Consecutive lines, as equally long columns."""

    lines: np.ndarray
    columns: Sequence[Sequence[str]]


def _open(path: Path) -> tuple[Header, str | None, int, Iterator[tuple[int, str]]]:
    """The header, the separator (None is white space), the first line's width, and the lines of data."""
    lines = (line for line in read_lines(path) if line[1][0] not in "#;,`" or _holds_data(line[1]))
    head = list(islice(lines, TITLE_LINES))
    for index, (_, text) in enumerate(head):
        for separator in "\t", ";", ",", None:
            fields = _split(text, separator)
            if header := _header(fields):
                return header, separator, len(fields), chain(head[index + 1 :], lines)
    first = head[0][1] if head else ""
    separator = _separator(first)
    return None, separator, len(_split(first, separator)), chain(head, lines)


def read_columns(path: Path) -> tuple[Header, Iterator[Block]]:
    """The header and at least one block."""
    header, separator, width, lines = _open(path)
    return header, _blocks(path, lines, separator, width)


def read_rows(path: Path) -> tuple[Header, Iterator[tuple[int, list[str]]]]:
    """The header, and each line's number and fields, of which there may be any number."""
    header, separator, _, lines = _open(path)
    return header, ((number, _split(text, separator)) for number, text in lines)


def count_fields(count: int) -> str:
    return "1 field" if count == 1 else f"{count} fields"


def _holds_data(text: str) -> bool:
    """False for a comment, a spreadsheet's empty row and a Markdown fence."""
    return bool(text.strip(";,\t ")) and not re.match(r"#+(\s|$)|```", text)


def _header(fields: list[str]) -> Header:
    found: dict[str, int] = {}
    for position, field in enumerate(fields):
        for name, pattern in HEADINGS.items():
            if re.fullmatch(pattern, re.sub(r"[\s_-]", "", field.lower())):
                found.setdefault(name, position)
    is_trial = any(re.fullmatch(r"nontarget|[-+]?[.\d]+", field) for field in fields)
    return found if {"enrol", "test"} <= found.keys() and not is_trial else None


def _separator(text: str) -> str | None:
    """Ids hold no white space, so a comma separates only if none is left between commas."""
    for separator in ";", ",":
        fields = _split(text, separator)
        if len(fields) > 1 and all(len(field.split()) < 2 for field in fields):
            return separator
    return None


def _split(text: str, separator: str | None) -> list[str]:
    if separator is None:
        return [field.strip('"') for field in text.split()]
    try:
        fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True)) if '"' in text else None
    except csv.Error:
        fields = None
    fields = [field.strip() for field in fields or text.split(separator)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _blocks(
    path: Path, lines: Iterator[tuple[int, str]], separator: str | None, width: int
) -> Iterator[Block]:
    empty = True
    while True:
        numbers, texts = [], []
        for number, text in islice(lines, BLOCK_LINES):
            numbers.append(number)
            texts.append(text)
        if not texts:
            break
        empty = False
        columns = None if separator else _plain_columns(texts, width)
        yield Block(np.array(numbers), columns or _columns(path, numbers, texts, separator, width))
        pulse.beat()
    if empty:
        raise InputError(f"{path}: it holds no trials. Check the command that wrote it.")


def _plain_columns(texts: list[str], width: int) -> list[list[str]] | None:
    """The usual case, in one split. The marks between lines show whether each had `width` fields."""
    joined = " \0 ".join(texts)
    fields = joined.split()
    if '"' in joined or len(fields) + 1 != len(texts) * (width + 1):
        return None
    if fields[width :: width + 1].count("\0") != len(texts) - 1:
        return None
    return [fields[column :: width + 1] for column in range(width)]


def _columns(
    path: Path, numbers: list[int], texts: list[str], separator: str | None, width: int
) -> list[list[str]]:
    fields: list[str] = []
    for number, text in zip(numbers, texts, strict=True):
        row = _split(text, separator)
        if separator and 1 < len(row) < width:
            row += [""] * (width - len(row))  # Empty last cells. A needed one is reported by its reader.
        if len(row) != width:
            raise InputError(
                f"{path}:{number}: {count_fields(len(row))}, where the first has {width}: {text[:100]!r}. "
                "Give every line the same fields, and no id a space."
            )
        fields += row
    return [fields[column::width] for column in range(width)]

"""What the first id of a trial stands for: one utterance, or the mean of those that a list gives it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.scoring.columns import read_rows
from mpitrain.scoring.embeddings import Embeddings
from mpitrain.scoring.ids import match_ids, numbered
from mpitrain.scoring.trials import Trials


def read_listing(path: Path) -> dict[str, list[tuple[int, str]]]:
    """Each id's utterances, with their lines. They stand on one line, as in spk2utt, or on several."""
    header, rows = read_rows(path)
    listing: dict[str, list[tuple[int, str]]] = {}
    for number, fields in rows:
        if header:
            fields = [field for name in ("enrol", "test") for field in fields[header[name] :][:1]]
        if fields:
            listing.setdefault(fields[0], []).extend((number, field) for field in fields[1:] if field)
    return listing


@dataclass(frozen=True)
class Enrolment:
    """By default, the first id is one of the test side's utterances."""

    embeddings: Embeddings | None = None
    listing: Path | None = None

    def members(self, trials: Trials, known: dict[str, int], where: object) -> tuple[np.ndarray, np.ndarray]:
        """The rows in `known` of all enrolment utterances, and which of the trials' ids each belongs to."""
        if self.listing is None:
            return trials.find(trials.enrol, known, where), np.arange(len(trials.enrol.names))
        listing = read_listing(self.listing)
        lists, groups = list(listing.values()), []
        wanted = trials.find(trials.enrol, numbered(list(listing)), self.listing)
        for name, entries in zip(trials.enrol.names, (lists[row] for row in wanted), strict=True):
            # ASVspoof writes `id first,second`.
            members = [
                (number, part)
                for number, field in entries
                for part in ([field] if field in known else field.split(","))
                if part
            ]
            if not members:
                raise InputError(f"{self.listing}: {name!r} has no utterances. List them after it.")
            rows = match_ids([member for _, member in members], known)
            if (rows < 0).any():
                number, member = members[int(np.argmin(rows))]
                raise InputError(
                    f"{self.listing}:{number}: {member!r}, of {name!r}, is missing from {where}. Add it."
                )
            groups.append(np.unique(rows))
        return np.concatenate(groups), np.repeat(np.arange(len(groups)), [len(group) for group in groups])

"""Data directories whose speakers a model found, and which say so.

`utt2labeller` gives the model's identity for each such utterance. It travels through `split` and `combine` as
any table of utterances does. `labels.json` has the files' checksums, so that none is replaced once corrected.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mpitrain.files import write_atomically
from mpitrain.formats.origin import checksum
from mpitrain.formats.ours import labelled_by
from mpitrain.kaldi.datadir import TABLES
from mpitrain.kaldi.tables import read_table, spellings
from mpitrain.output import Inputs, Output, claim_folder

FORMAT = 1
LABELLERS = "utt2labeller"
SIMILAR = "spk2similar"
"""A speaker, then those who may be the same person. After `split`, some of those may be absent."""
RECORD = "labels.json"
TRUE_LABELS_NEEDED = (
    "Figures from a model's own labels are too good. Label some speakers by ear, or check the model's labels "
    f"and remove those utterances from {LABELLERS}."
)


def from_a_model(folder: Path, ids: Iterable[str]) -> np.ndarray:
    """For each utterance, whether a model gave it its speaker. Nothing may be measured on such labels."""
    path = folder / LABELLERS
    table = read_table(path) if path.exists() else {}
    return np.array([not table.keys().isdisjoint(spellings(name)) for name in ids])


def claim_labelled(folder: Path, command: str, inputs: Inputs, others: Iterable[str] = ()) -> Output:
    """`others` are further files that the command may write."""
    names = dict.fromkeys([RECORD, LABELLERS, "spk2utt", *others, *TABLES[::-1]], labelled_by(command))
    return claim_folder(folder, names, inputs)


@contextmanager
def publishing_labelled(output: Output, command: str, model: str) -> Iterator[Path]:
    """A folder to fill with the tables."""
    with output.publishing() as scratch:
        yield scratch
        sums = {
            str(file.relative_to(scratch)): checksum(file)
            for file in sorted(scratch.rglob("*"))
            if file.is_file()
        }
        record = {"format": FORMAT, "command": command, "model": model, "sha256": sums}
        write_atomically(scratch / RECORD, json.dumps(record, indent=2) + "\n")

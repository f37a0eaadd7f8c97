"""Writing some utterances of a data directory as a data directory of their own."""

import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.frontend.record import RECORD_NAME
from mpitrain.kaldi.locations import LocationParser, parse_recording
from mpitrain.kaldi.tables import read_lines, spellings, write_speakers, write_table

_BY_UTTERANCE = ("utt2*", "feats.scp", "vad.scp", "segments", "text")
_BY_RECORDING = ("wav.scp", "reco2*")
_BY_SPEAKER = ("spk2*", "cmvn.scp")
_COPIED = (RECORD_NAME, "frame_shift", "conf")


def _path_rewriter(table: Path) -> Callable[[str], str]:
    """Makes an entry's path absolute, to be valid in the new folder. Commands are copied, never run."""
    if table.name == "wav.scp":
        return lambda text: parse_recording(text, table.parent, allow_commands=True).entry
    if table.suffix == ".scp":
        parse = LocationParser(table.parent, allow_commands=True)
        return lambda text: str(parse(text))
    return str


def _rows(table: Path, keys: Collection[str]) -> Iterator[tuple[str, str]]:
    rewrite = _path_rewriter(table)
    for number, text in read_lines(table):
        name, *rest = text.split(None, 1)
        if key := next((form for form in spellings(name) if form in keys), None):
            try:
                yield key, rewrite("".join(rest))
            except InputError as error:
                raise InputError(f"{table}:{number}: {error}") from None


def write_subset(source: Path, target: Path, speaker_of: dict[str, str]) -> None:
    """Keep the lines of Kaldi's usual tables that concern these utterances, and the front end's record."""
    target.mkdir()
    write_speakers(target, speaker_of, speaker_of.values())
    recordings: Collection[str] = speaker_of
    if (source / "segments").exists():
        recordings = {word for _, rest in _rows(source / "segments", speaker_of) for word in rest.split()[:1]}
    speakers = set(speaker_of.values())
    for patterns, keys in (_BY_UTTERANCE, speaker_of), (_BY_RECORDING, recordings), (_BY_SPEAKER, speakers):
        for table in (table for pattern in patterns for table in source.glob(pattern)):
            if table.is_file() and not (target / table.name).exists():
                write_table(target / table.name, _rows(table, keys))
    for name in _COPIED:
        for file in (source / name, *(source / name).glob("*")):
            if file.is_file():
                copy = target / file.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)

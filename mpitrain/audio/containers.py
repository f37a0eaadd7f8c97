"""Recognise an audio file by its content, and present it in a form that libsndfile reads correctly."""

import copy
import os
import re
import struct

import numpy as np
import soundfile

from mpitrain.audio import ffmpeg
from mpitrain.errors import InputError
from mpitrain.kaldi.streams import Stream

_FOR_FFMPEG = re.compile(
    rb"....ftyp|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75\x8e\x66|#!AMR|\xff[\xf0\xf1\xf8\xf9]", re.DOTALL
)
_FOR_LIBSNDFILE = re.compile(
    rb"(?:RIFF|RIFX|RF64)....WAVE|riff|fLaC|OggS|NIST_1A|FORM....AIF|\.snd|caff|ID3|\xff[\xe2-\xfd\xff]",
    re.DOTALL,
)
_PACKED_SPHERE = re.compile(rb"sample_coding[^\n]*(shorten|wavpack|shortpack)")
_FALSE_LENGTHS = 0x7FFF0000
"""A program that writes WAV to a pipe cannot know the length, and states 0 or something above this."""
_LENGTH_FIELDS = {b"FORM": ">4xI", b"RIFX": ">4xI", b".snd": ">4xII", b"riff": "<16xQ", b"RF64": "<20xQ"}
"""AIFF, big-endian WAV, AU, W64 and RF64: the header fields that add up to the file's length."""
_TRIMMED_SAMPLES, _MP3_DELAY = 4 * 1152, 529
"""The most samples that a decoder drops from a lossy file whose header does, or does not, ask for it."""


class SoundReader(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which disturbs MP3 and fails on FLAC from a pipe."""
        return False


def is_audio(head: bytes) -> bool:
    """Whether a file's first 16 bytes are those of a usual format."""
    return bool(_FOR_LIBSNDFILE.match(head) or _FOR_FFMPEG.match(head))


def holds_audio(stream: Stream) -> bool:
    """Whether a file is in any format that is read, though it may be damaged."""
    return is_audio(stream.read(0, 16)) or ffmpeg.has_audio(View(stream))


class View:
    """Part of a stream as a file object, with some bytes replaced."""

    def __init__(self, stream: Stream, offset: int = 0) -> None:
        self.stream, self.offset = stream, offset
        self.size = max(stream.size - offset, 0)
        self.patches: dict[int, bytes] = {}
        self.error: OSError | None = None
        """The decoders call back into `read`, where an exception would be lost."""
        self._position = 0

    def peek(self, position: int, count: int) -> bytes:
        return self.stream.read(self.offset + position, max(0, min(count, self.size - position)))

    def read(self, count: int) -> bytes:
        try:
            data = self.peek(self._position, count)
        except OSError as error:
            self.error, data = error, b""
        for start, patch in self.patches.items():
            if -len(patch) < (at := start - self._position) < len(data):
                data = (data[: max(at, 0)] + patch[max(-at, 0) :] + data[at + len(patch) :])[: len(data)]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max(0, (0, self._position, self.size)[whence] + offset), 2**62)
        return self._position

    def tell(self) -> int:
        return self._position

    def reopened(self) -> "View":
        """With a position of its own, at the start."""
        view = copy.copy(self)
        view.seek(0)
        return view


def _repair_wav(view: View, piped: bool) -> None:
    """Replace a placeholder length with the true one, and refuse a truncated file."""
    whole = 8 + int.from_bytes(view.peek(4, 4), "little")
    if view.offset:
        view.size = min(view.size, whole)
    position, byte_rate = 12, 0
    for _ in range(1000):
        if len(chunk := view.peek(position, 20)) < 8:
            return
        stated, present = int.from_bytes(chunk[4:8], "little"), view.size - position - 8
        if chunk.startswith(b"fmt "):
            byte_rate = int.from_bytes(chunk[16:], "little")
        elif chunk.startswith(b"data"):
            # Some programs count the header in the length, so a little may be missing.
            if not piped and present + byte_rate // 10 < stated < _FALSE_LENGTHS:
                raise _truncated(view, present, stated)
            if stated > present or (stated == 0 and whole != view.size):
                view.patches[4] = struct.pack("<I", min(view.size - 8, 2**32 - 1))
                view.patches[position + 4] = struct.pack("<I", min(present, 2**32 - 1))
            return
        position += 8 + stated + stated % 2


def _check_sphere(view: View) -> None:
    header = view.peek(0, 4096).partition(b"end_head")[0]
    stated = 1
    for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        value = re.search(name + rb" -\w+ ([0-9]{1,18})", header)
        stated *= int(value[1]) if value else 0
    if stated > view.size:
        raise _truncated(view, max(view.size - 1024, 0), stated)


def _check_length(view: View) -> None:
    """libsndfile reads a truncated file of these formats as a shorter recording."""
    head = view.peek(0, 28).ljust(28, b"\0")
    if layout := _LENGTH_FIELDS.get(head[:4]):
        stated = sum(struct.unpack_from(layout, head))
        # Allow for a miscounted header, and for a pipe's placeholder: sox states about 0x7F000000 in AIFF.
        if view.size + 256 < stated < 0x7E000000:
            raise _truncated(view, view.size, stated)


def _truncated(view: View, present: int, stated: int) -> InputError:
    return InputError(
        f"{view.stream.name}: the file is truncated: it has {present:,} of its {stated:,} bytes of audio. "
        "Copy it again."
    )


def _is_read_whole(view: View, open_ended: bool) -> bool:
    """Whether libsndfile reads all of it: it guesses an MP3's length, and stops after one of joined files."""
    try:
        with SoundReader(view) as sound:
            is_mpeg, frames = sound.subtype.startswith("MPEG"), sound.frames
            if open_ended or not (is_mpeg or sound.format == "OGG"):
                return True
            if is_mpeg:
                block = np.empty((2**16, sound.channels), np.float32)
                frames = sum(iter(lambda: len(sound.read(out=block)), 0))
            rate = sound.samplerate
    except soundfile.LibsndfileError:
        return False
    seconds, trimmed = ffmpeg.packet_seconds(view)
    return round(seconds * rate) <= frames + (_TRIMMED_SAMPLES if trimmed or not is_mpeg else _MP3_DELAY)


def _decodable(view: View, piped: bool, legacy: bool) -> View:
    name, head = view.stream.name, view.peek(0, 16)
    # In an archive, only WAV says where it ends and the next entry starts.
    open_ended = bool(view.offset) and not head.startswith(b"RIFF")
    if head.startswith(b"AUDIO") and len(head) == 16 and not legacy:
        # kaldiio's archives: the size of the length, the length, and a whole audio file.
        start, size = 6 + head[5], int.from_bytes(head[6 : 6 + head[5]], "little")
        if size > view.size - start:
            raise _truncated(view, max(view.size - start, 0), size)
        view.offset, view.size, open_ended = view.offset + start, size, False
        head = view.peek(0, 16)
    if not head:
        raise InputError(f"{name}: empty, without even a header. Replace it or remove the entry.")
    packing = _PACKED_SPHERE.search(view.peek(0, 4096)) if head.startswith(b"NIST_1A") else None
    if head.startswith(b"RIFF"):
        _repair_wav(view, piped)
    elif head.startswith(b"NIST_1A") and not packing:
        _check_sphere(view)
    elif not (piped or legacy):
        _check_length(view)
    usual = _FOR_LIBSNDFILE.match(head) and not (packing or _FOR_FFMPEG.match(head))
    if usual and (legacy or _is_read_whole(view, open_ended)):
        return view
    if open_ended or (legacy and not _FOR_FFMPEG.match(head)):
        cause = "no audio that can be read starts at this offset"
    else:
        try:
            return View(ffmpeg.convert(view, name))
        except ffmpeg.Undecodable as error:
            cause = str(error)
    if packing:
        raise InputError(
            f"{name}: this SPHERE file is compressed with {packing[1].decode()}, and cannot be read "
            f"({cause}). Convert it with sph2pipe, or write `sph2pipe -f wav FILE |` in wav.scp."
        )
    if is_audio(head) or ffmpeg.has_audio(view):
        raise InputError(f"{name}: the audio is damaged ({cause}). Replace the file.")
    raise InputError(f"{name}: this is no audio format that is known. Convert it to WAV or FLAC.")


def view_of(stream: Stream, offset: int = 0, piped: bool = False, legacy: bool = False) -> View:
    """The audio as libsndfile reads it whole: as it is, or decoded by FFmpeg. See `AudioSource.legacy`."""
    view = View(stream, offset)
    try:
        return _decodable(view, piped, legacy)
    finally:
        if view.error:
            raise view.error

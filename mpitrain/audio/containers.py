"""Know an audio file by its content, and present it so that libsndfile reads it right."""

import os
import re
import shutil
import struct

from mpitrain.errors import InputError
from mpitrain.kaldi.streams import Stream, run_program

# ffmpeg is told the format, because its own guess may be a playlist that names other files or hosts.
_FOR_FFMPEG = {
    "mp4": re.compile(rb"....ftyp", re.DOTALL),
    "matroska": re.compile(rb"\x1a\x45\xdf\xa3"),
    "asf": re.compile(rb"\x30\x26\xb2\x75\x8e\x66"),
    "amr": re.compile(rb"#!AMR"),
    "aac": re.compile(rb"\xff[\xf0\xf1\xf8\xf9]"),
}
_FOR_LIBSNDFILE = re.compile(
    rb"(?:RIFF|RIFX|RF64)....WAVE|riff|fLaC|OggS|NIST_1A|FORM....AIF|\.snd|caff|ID3|\xff[\xe2-\xff]",
    re.DOTALL,
)
_PACKED_SPHERE = re.compile(rb"sample_coding[^\n]*(shorten|wavpack|shortpack)")
_FALSE_LENGTHS = 0x7FFF0000
"""A program that writes WAV to a pipe cannot know the length, and states 0 or something above this."""


def is_audio(head: bytes) -> bool:
    """Whether a file's first 16 bytes are those of a format that is read. UTF-16 text starts like MPEG."""
    known = _FOR_LIBSNDFILE.match(head) or any(pattern.match(head) for pattern in _FOR_FFMPEG.values())
    return bool(known) and not head.startswith(b"\xff\xfe")


class View:
    """Part of a stream as a file object, with some bytes replaced."""

    def __init__(self, stream: Stream, offset: int = 0) -> None:
        self.stream, self.offset = stream, offset
        self.size = max(stream.size - offset, 0)
        self.patches: dict[int, bytes] = {}
        self.error: OSError | None = None
        """libsndfile calls back into `read`, where an exception would be lost."""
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


def _mend_wav(view: View, piped: bool) -> None:
    """Put the true length in the place of a false one, and refuse a file that was cut short."""
    whole = 8 + int.from_bytes(view.peek(4, 4), "little")
    if view.offset:
        view.size = min(view.size, whole)
    position, bytes_a_second = 12, 0
    for _ in range(1000):
        if len(chunk := view.peek(position, 20)) < 8:
            return
        stated, present = int.from_bytes(chunk[4:8], "little"), view.size - position - 8
        if chunk.startswith(b"fmt "):
            bytes_a_second = int.from_bytes(chunk[16:], "little")
        elif chunk.startswith(b"data"):
            # Some programs count the header in the length, so a little may be missing.
            if not piped and present + bytes_a_second // 10 < stated < _FALSE_LENGTHS:
                raise _truncated(view, present, stated)
            if stated > present or (stated == 0 and whole != view.size):
                view.patches[4] = struct.pack("<I", min(view.size - 8, 2**32 - 1))
                view.patches[position + 4] = struct.pack("<I", min(present, 2**32 - 1))
            return
        position += 8 + stated + stated % 2


def _check_sphere(view: View) -> None:
    header = view.peek(0, 4096).partition(b"end_head")[0]
    if packing := _PACKED_SPHERE.search(header):
        raise InputError(
            f"{view.stream.name}: this SPHERE file is compressed with {packing[1].decode()}. "
            "Convert it with sph2pipe, or write `sph2pipe -f wav FILE |` in wav.scp."
        )
    stated = 1
    for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        value = re.search(name + rb" -\w+ ([0-9]{1,18})", header)
        stated *= int(value[1]) if value else 0
    if stated > view.size:
        raise _truncated(view, max(view.size - 1024, 0), stated)


def _truncated(view: View, present: int, stated: int) -> InputError:
    return InputError(
        f"{view.stream.name}: the file is truncated: it has {present:,} of its {stated:,} bytes of audio. "
        "Copy it again."
    )


def unwrap(stream: Stream) -> Stream:
    """The stream itself, or ffmpeg's WAV of it when libsndfile does not know the format."""
    head = stream.read(0, 16)
    for container, pattern in _FOR_FFMPEG.items():
        if pattern.match(head):
            if not shutil.which("ffmpeg"):
                raise InputError(f"{stream.name}: reading {container} audio needs ffmpeg. Install it.")
            reading = f"-nostdin -v error -xerror -protocol_whitelist file -f {container} -i file:/dev/fd/0"
            writing = "-map 0:a:0 -c:a pcm_f32le -f wav pipe:1"
            words = ["ffmpeg", *reading.split(), *writing.split()]
            converted = run_program(words, f"{stream.name}: ffmpeg", stdin=stream.descriptor)
            converted.name = stream.name
            return converted
    return stream


def view_of(stream: Stream, offset: int, piped: bool) -> View:
    view = View(stream, offset)
    head = view.peek(0, 16)
    if not head:
        raise InputError(f"{stream.name}: empty, without even a header. Replace it or remove the entry.")
    if head.startswith(b"RIFF"):
        _mend_wav(view, piped)
    elif head.startswith(b"NIST_1A"):
        _check_sphere(view)
    elif not is_audio(head):
        raise InputError(f"{stream.name}: this is no audio format that is known. Convert it to WAV or FLAC.")
    return view

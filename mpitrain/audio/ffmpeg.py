"""FFmpeg's decoders, through PyAV, for the audio that libsndfile cannot read whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import soundfile

from mpitrain.errors import Failure, InputError
from mpitrain.job.activity import activity
from mpitrain.kaldi import streams

# A playlist names other files or hosts. So only formats that hold their own audio are read, and no
# protocol is allowed.
_OPTIONS = {
    "format_whitelist": (
        "aac,ac3,act,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,eac3,flac,flv,ilbc,ircam,loas,matroska,mov,mp3,"
        "mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,tak,truehd,tta,voc,w64,wav,wv,xwma"
    ),
    "protocol_whitelist": "none",
}
_STATE_THEIR_LENGTH = {"ape", "flac", "mov", "nistsphere", "tak", "tta", "wv"}
_MISSING_SECONDS = 0.25
"""A stated length may include the encoder's delay and padding."""


class Undecodable(Exception):
    """The message is the cause."""


@contextmanager
def _track(file: Any) -> Iterator[Any]:
    import av  # Most corpora never need it.

    file.seek(0)
    try:
        with av.open(file, "r", container_options=_OPTIONS, metadata_errors="replace") as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise Undecodable("it has no audio track in a codec that is known")
            yield container.streams.audio[0]
    except av.FFmpegError as error:
        raise Undecodable(error.strerror) from None


def has_audio(file: Any) -> bool:
    try:
        with _track(file):
            return True
    except Undecodable:
        return False


def packet_seconds(file: Any) -> tuple[float, bool]:
    """The length of all packets, without decoding them, and whether a header says to trim some of it."""
    try:
        with _track(file) as track:
            # The duration of an Ogg file's last packet, less its padding, can wrap round below zero.
            durations = (packet.duration or 0 for packet in track.container.demux(track))
            ticks = sum(duration for duration in durations if duration < 2**31)
            return float(ticks * track.time_base), bool(track.start_time)
    except Undecodable:
        return 0.0, False


def _frames(track: Any) -> Iterator[Any]:
    import av

    container, good, skipped, end = track.container, 0, 0, 0.0
    for packet in container.demux(track):
        if packet.is_corrupt and track.frames:
            raise Undecodable("it is truncated")
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # In MP3, tags between joined files and padding at the end arrive as packets.
            if container.format.name != "mp3":
                raise
            skipped += 1
            continue
        for frame in frames:
            good, end = good + 1, max(end, frame.time or 0) + frame.samples / frame.sample_rate
            yield frame
        activity.beat()
    if not good or skipped > good / 10:
        raise Undecodable("too little of it can be decoded")
    stated = float((track.duration or 0) * track.time_base)
    if container.format.name.split(",")[0] in _STATE_THEIR_LENGTH and end < stated - _MISSING_SECONDS:
        raise Undecodable(f"it is truncated, with {end:.2f} of its {stated:.2f} s")


def convert(file: Any, name: str) -> streams.Stream:
    """The first audio track as float samples in a temporary file, in which segments can seek."""
    import av

    with tempfile.TemporaryFile() as output:
        with _track(file) as track, ExitStack() as stack:
            sound, form = None, None
            for frame in _frames(track):
                if sound is None:
                    layout, rate, channels = frame.layout, frame.sample_rate, frame.layout.nb_channels
                    sound = soundfile.SoundFile(
                        output.fileno(), "w", rate, channels, "FLOAT", format="RF64", closefd=False
                    )
                    stack.enter_context(sound)
                # Joined files may differ in rate and channels. The first decides.
                if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                    resampler = av.AudioResampler("flt", layout, rate)
                for part in resampler.resample(frame):
                    try:
                        sound.write(part.to_ndarray().reshape(-1, channels))
                    except (soundfile.LibsndfileError, AssertionError):  # The latter is a short write.
                        folder = tempfile.gettempdir()
                        raise Failure(f"{folder}: no room to decode {name}. Set TMPDIR.") from None
                if 4 * channels * sound.frames > streams.MAX_OUTPUT:
                    raise InputError(f"{name}: over {streams.MAX_OUTPUT:,} bytes decoded. Cut it in parts.")
        return streams.Stream(os.dup(output.fileno()), name)

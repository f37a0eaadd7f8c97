"""The bytes behind an scp entry: a file, or the output of a command."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mpitrain.errors import InputError
from mpitrain.kaldi.tables import StrPath, shorten

MAX_OUTPUT = 2**32
"""Bytes that one command may write."""
_STOPPED = {status for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) for status in (-n, 128 + n)}


class UnreadableFile(InputError, OSError):
    """An I/O error, worded for users. It may be temporary, so callers can catch OSError and retry."""

    @classmethod
    def because(cls, name: object, error: OSError) -> "UnreadableFile":
        failure = cls(f"{name}: {error.strerror or error}. Check the path and the file system.")
        failure.errno = error.errno
        return failure


class Stream(AbstractContextManager["Stream"]):
    """An open file that is read by position, so that threads can share it."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.name = name
        status = os.fstat(descriptor)
        self.size = status.st_size
        self.is_file = stat.S_ISREG(status.st_mode)

    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes, or fewer where the file ends."""
        if not 0 <= offset < self.size:
            return b""
        count = min(count, self.size - offset)
        data = os.pread(self.descriptor, count, offset)
        while len(data) < count:
            more = os.pread(self.descriptor, count - len(data), offset + len(data))
            if not more:
                raise OSError(errno.EIO, "The file shrank while it was read", self.name)
            data += more
        return data

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    __del__ = close

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn an OSError in the block into an UnreadableFile."""
    try:
        yield
    except OSError as error:
        raise UnreadableFile.because(name, error) from None


def open_file(path: StrPath, command: bool = False) -> Stream:
    """The file, or a command's output. Nothing is cached, so a removed file is missing for every rank."""
    name = os.fspath(path)
    if command:
        return run_command(name)
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    stream = Stream(os.open(name, os.O_RDONLY | os.O_NONBLOCK), name)
    if not stream.is_file:
        stream.close()
        raise InputError(f"{name}: this is a folder, pipe or device. Give a file.")
    return stream


def in_memory(content: bytes, name: str) -> Stream:
    with open(os.memfd_create(name), "wb") as file:
        file.write(content)
        file.flush()
        return Stream(os.dup(file.fileno()), name)


def run_command(command: str, tries: int = 3) -> Stream:
    """Run a `… |` entry from the current directory, and keep its output in a temporary file.

    It fails if any stage of its pipeline does. A signal that asks the job to stop must not count as bad
    data: mpirun and Ctrl-C signal a process group, so the command runs in its own, and if a scheduler's
    signal still ends it, it is run again.
    """
    shell = ["bash", "-o", "pipefail"] if shutil.which("bash") else ["/bin/sh"]
    words, name = [*shell, "-c", "--", command], f"the command {shorten(command, 200)}"
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as process:
            try:
                while process.stdout and (block := process.stdout.read(2**20)):
                    output.write(block)
                    if output.tell() > MAX_OUTPUT:
                        raise InputError(f"{name}: more than {MAX_OUTPUT:,} bytes of output. Cut it up.")
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode in _STOPPED and tries > 1:
            return run_command(command, tries - 1)
        # The shell reports SIGPIPE when a later stage, such as `head`, needed no more input.
        if process.returncode not in (0, 128 + signal.SIGPIPE):
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 1000))
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            said = f", saying {shorten(last_line, 200)}" if last_line else ""
            raise InputError(
                f"{name}: ended with exit status {process.returncode}{said}. Fix it or remove the entry."
            )
        output.flush()
        return Stream(os.dup(output.fileno()), name)

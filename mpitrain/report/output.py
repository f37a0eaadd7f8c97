"""Write a file that the user named, without destroying one of another kind."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.files import write_atomically


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None


def check_output(path: Path, signature: str) -> None:
    """`signature` is how such a file begins: only an earlier one, or an empty file, may be replaced."""
    with _explained(path):
        if path.exists():
            if not path.is_file():
                raise InputError(f"{path}: not a regular file. Give the name of the file to write.")
            with path.open("rb") as file:
                beginning = file.read(len(signature.encode()))
            if beginning not in (b"", signature.encode()):
                raise InputError(f"{path}: exists, and this command did not write it. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)


def write_output(path: Path, content: str, signature: str) -> None:
    check_output(path, signature)
    with _explained(path):
        write_atomically(path, content.encode(errors="replace"))

"""Write a file that the user named, without destroying one of another kind."""

from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.files import write_atomically


def write_output(path: Path, content: str, signature: str) -> None:
    """`signature` is how such a file begins: only an earlier one, or an empty file, is replaced."""
    try:
        if path.exists():
            if not path.is_file():
                raise InputError(f"{path}: not a regular file. Give the name of the file to write.")
            with path.open("rb") as file:
                beginning = file.read(len(signature.encode()))
            if beginning not in (b"", signature.encode()):
                raise InputError(f"{path}: exists, and this command did not write it. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None

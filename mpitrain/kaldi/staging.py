"""Writing a set of tables so that nothing is overwritten, and a failure leaves nothing behind."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpitrain.errors import InputError


@contextmanager
def staged(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield a scratch folder whose content moves into `folder` at the end. None of `names` may be there."""
    for name in names:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name}: it exists already. Remove it, or choose another folder.")
    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
            yield Path(scratch)
            for entry in sorted(Path(scratch).iterdir()):
                entry.rename(folder / entry.name)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{folder}: cannot write here ({error.strerror}). Choose another folder.") from None
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()

"""Fixtures that are made once for the whole suite, however many pytest-xdist workers ask for them."""

import fcntl
import os
import shutil

import pytest


def once(fill):
    """A fixture named like `fill(folder)`, whose value is that folder. Tests must not change it."""

    @pytest.fixture(scope="session", name=fill.__name__)
    def fixture(tmp_path_factory):
        root = tmp_path_factory.getbasetemp()
        root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
        folder = root / f"{fill.__module__}.{fill.__name__}"
        with open(f"{folder}.lock", "a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.getsize(lock.name):
                shutil.rmtree(folder, ignore_errors=True)  # Left by a worker that failed to fill it.
                folder.mkdir()
                fill(folder)
                lock.write("filled")
        return folder

    return fixture

"""How much memory there is for resident data."""

import ctypes
import os
import shutil
from contextlib import suppress
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.job.comm import Comm

USABLE_SHARE = 0.8


def format_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def give_back() -> None:
    """Return freed memory to the system. Only glibc holds on to it, and only glibc has this call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_room() -> float:
    """The tightest limit on the way up from this process's cgroup, in version 2 or 1, less what is in use."""
    room, root = float("inf"), Path("/sys/fs/cgroup")
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for level in Path(path), *Path(path).parents:
                folder = root / controllers / level.relative_to("/")
                with suppress(OSError, ValueError, KeyError):
                    stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    room = min(room, int((folder / limit).read_text()) - int(stats[used]))
    return room


def free_host_memory() -> float:
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return min(free, _cgroup_room())


def shared_room(comm: Comm) -> float:
    """Bytes free for one copy a machine, on the machine that has fewest. Collective."""
    room = free_host_memory()
    if comm.local_size > 1:
        with suppress(OSError):
            room = min(room, shutil.disk_usage("/dev/shm").free)
    return min(comm.collect(room))


def require_room(place: Path, needed: int, free: float, where: str) -> None:
    """All ranks must give the same sizes."""
    if needed > USABLE_SHARE * free:
        raise InputError(
            f"data.residency: {place} takes {format_size(needed)}, but {where} has room for "
            f"{format_size(USABLE_SHARE * free)}. Use stream.",
            everywhere=True,
        )

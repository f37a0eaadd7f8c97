"""How much memory there is, for resident data and for a whole job."""

import ctypes
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.job.comm import Comm
from mpitrain.job.startup_watchdog import memory_limit

USABLE_SHARE = 0.8


def format_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def give_back() -> None:
    """Return freed memory to the system. Only glibc holds on to it, and only glibc has this call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_limits() -> Iterator[tuple[Path, int, int]]:
    """Each limit on the way up from this process's cgroup, in version 2 or 1: folder, bytes, bytes in use."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for level in Path(path), *Path(path).parents:
                folder = Path("/sys/fs/cgroup") / controllers / level.relative_to("/")
                with suppress(OSError, ValueError, KeyError):
                    stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield folder, int((folder / limit).read_text()), int(stats[used])


def _physical() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _meminfo(field: str, otherwise: int) -> int:
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/meminfo").read_text().split(f"{field}:")[1].split()[0])
    return otherwise


def free_host_memory() -> float:
    return min(
        [_meminfo("MemAvailable", _physical()), *(limit - used for _, limit, used in _cgroup_limits())]
    )


def job_capacity(comm: Comm) -> int:
    """The most memory that all ranks together could get, with swap and if nothing else ran. Collective."""
    swap = _meminfo("SwapTotal", 0)
    limits = [(limit + swap, f"cgroup {folder.stat().st_ino}") for folder, limit, _ in _cgroup_limits()]
    if own := memory_limit():
        limits.append((own[0], f"rank {comm.rank}"))
    size, name = min([(_physical() + swap, "machine"), *limits])
    # Ranks under the same limit share it. Two machines may have one name, but each has one first rank.
    found = comm.collect([comm.hosts[comm.rank], name, size, comm.local_rank])
    machines = Counter(host for host, _, _, local_rank in found if local_rank == 0)
    shared = {(host, name): size for host, name, size, _ in found}
    return sum(size * max(machines[host], 1) for (host, _), size in shared.items())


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

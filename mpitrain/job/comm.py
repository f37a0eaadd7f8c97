"""The ranks of a job. No other module imports mpi4py, and this one only under a launcher.

Arrays travel as buffers and everything else as JSON. Every call waits by polling, so that a rank with
nothing to do leaves its core to those that work.

MPI may read a non-blocking call's arguments until it completes. In mpi4py 4.1 the request keeps them alive,
except for `Iallreduce`, whose buffers the caller must hold, and `Iallgatherv`, which cannot be used at all:
it frees its own copy of the counts on return.
"""

import functools
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mpitrain.errors import Failure, InputError, Stopped
from mpitrain.job import launcher
from mpitrain.job.activity import activity

MPI: Any = None
Request = Any

SPIN_SECONDS = 0.002
LONGEST_SLEEP = 0.002
BACKGROUND_POLLS, BACKGROUND_SLEEP = 32, 0.001
"""One poll moves only a few packets, so a thread in the background makes several between its sleeps."""
HEADER_TAG, TEXT_TAG = 1001, 1002
_calling = threading.Lock()
"""The library is started for calls from one thread at a time."""


def even_ranges(count: int, parts: int) -> list[range]:
    """Cut range(count) into consecutive parts that differ by one at most. The last are the longest,
    because rank 0 has other work too."""
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def cut(whole: range, longest: int) -> list[range]:
    """Into the fewest even parts of at most that length."""
    return [whole[part.start : part.stop] for part in even_ranges(len(whole), -(-len(whole) // longest))]


def _bytes(array: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        raise ValueError("MPI needs a contiguous array")
    return array.reshape(-1).view(np.uint8)


def _are_done(requests: Sequence[Request]) -> bool:
    with _calling:
        return not requests or bool(MPI.Request.Testall(requests))


class Comm:
    """A communicator. Without an argument, one rank that needs no MPI library."""

    def __init__(self, mpi: Any = None) -> None:
        self._mpi = mpi
        self.rank: int = mpi.Get_rank() if mpi else 0
        self.size: int = mpi.Get_size() if mpi else 1
        self._machine = mpi.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank) if mpi else None
        self.local_rank: int = self._machine.Get_rank() if self._machine else 0
        self.local_size: int = self._machine.Get_size() if self._machine else 1
        self.spans_hosts = self.local_size < self.size
        self._windows: list[Any] = []
        self.hosts: list[str] = self.collect(socket.gethostname())

    def wait(self, requests: Sequence[Request], *, for_arrival: bool = False) -> None:
        """Complete requests. Time spent `for_arrival` of other ranks is timed as waiting, not as work."""
        start = time.perf_counter()
        activity.waiting = True
        try:
            while not _are_done(requests):
                waited = time.perf_counter() - start
                # A transfer advances only while both ends poll, so it sleeps only after a second.
                if waited > (SPIN_SECONDS if for_arrival else 1.0):
                    time.sleep(min(waited / 50, LONGEST_SLEEP))
                else:
                    os.sched_yield()
        finally:
            activity.beat()
            activity.waiting = False
        if for_arrival:
            activity.waited += time.perf_counter() - start

    def _start(self, call: str, *args: Any) -> Request:
        with _calling:
            return getattr(self._mpi, call)(*args)

    def barrier(self) -> None:
        """What any rank wrote to a `shared_array` before it, all ranks of its machine see after it."""
        if self.size > 1:
            self._sync_windows()
            self.wait([self._start("Ibarrier")], for_arrival=True)
            self._sync_windows()

    def _sync_windows(self) -> None:
        """MPI's barrier orders processes, but not their loads and stores."""
        with _calling:
            for window in self._windows:
                window.Sync()

    def broadcast(self, array: np.ndarray, root: int = 0) -> None:
        """Overwrite `array` with the root's."""
        if self.size > 1:
            self.barrier()
            self.wait([self._start("Ibcast", _bytes(array), root)])

    def sum_over_ranks(self, array: np.ndarray) -> np.ndarray:
        """The sum of a small array, the same on every rank and in every run on this many ranks."""
        return array if self.size == 1 else self._allreduce(array, MPI.SUM)

    def max_over_ranks(self, array: np.ndarray) -> np.ndarray:
        return array if self.size == 1 else self._allreduce(array, MPI.MAX)

    def _allreduce(self, array: np.ndarray, operation: Any) -> np.ndarray:
        own, total = np.ascontiguousarray(array), np.empty(array.shape, array.dtype)
        self.wait([self._start("Iallreduce", own, total, operation)], for_arrival=True)
        return total

    def gather_rows(self, rows: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Every rank's rows, in rank order, on rank 0. The others get no rows."""
        if self.size == 1:
            return rows
        whole = np.empty((0 if self.rank else sum(counts), *rows.shape[1:]), rows.dtype)
        self.barrier()
        target = None if self.rank else self._parts(whole, counts)
        self.wait([self._start("Igatherv", np.ascontiguousarray(rows), target)])
        return whole

    def allgather_rows(self, rows: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        if self.size == 1:
            return rows
        whole = np.empty((sum(counts), *rows.shape[1:]), rows.dtype)
        start = sum(counts[: self.rank])
        whole[start : start + len(rows)] = rows
        self.fill_in(whole, counts)
        return whole

    def fill_in(self, whole: np.ndarray, counts: Sequence[int]) -> None:
        """All-gather in place: each rank holds its own rows of `whole`, and receives all the others."""
        if self.size == 1:
            return
        self.barrier()
        if len(set(counts)) == 1:
            # MPI has no float16. Counted in bytes, a rank's rows would pass older libraries' limit sooner.
            items = _bytes(whole).view(f"u{whole.itemsize}")
            self.wait([self._start("Iallgather", MPI.IN_PLACE, items)])
        else:
            parts = enumerate(np.split(whole, np.cumsum(counts)[:-1]))
            self.wait([self._start("Ibcast", _bytes(part), rank) for rank, part in parts if part.size])

    def scatter_rows(self, whole: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """This rank's rows of rank 0's array. Elsewhere `whole` gives only the type and a row's shape."""
        if self.size == 1:
            return whole
        rows = np.empty((counts[self.rank], *whole.shape[1:]), whole.dtype)
        self.barrier()
        source = None if self.rank else self._parts(np.ascontiguousarray(whole), counts)
        self.wait([self._start("Iscatterv", source, rows)])
        return rows

    @staticmethod
    def _parts(whole: np.ndarray, counts: Sequence[int]) -> list[Any]:
        row = int(np.prod(whole.shape[1:]))
        return [whole, [count * row for count in counts]]

    def start_send(self, array: np.ndarray, to: int, tag: int = 0) -> Request:
        return self._start("Isend", _bytes(array), to, tag)

    def start_receive(self, array: np.ndarray, source: int, tag: int = 0) -> Request:
        return self._start("Irecv", _bytes(array), source, tag)

    def start_exchange(
        self, sent: np.ndarray | None, counts: Sequence[int], received: np.ndarray, senders: Collection[int]
    ) -> Request:
        """Each of the `senders` gives every other rank its part of `sent`. Rank r's arrives in row r."""
        count, others = counts[self.rank], np.arange(self.size) != self.rank
        starts, sizes = np.cumsum(counts) - counts, others * counts * (sent is not None)
        source = [received[:0] if sent is None else sent, (sizes.tolist(), (starts * (sizes > 0)).tolist())]
        expected = [count * (rank in senders and rank != self.rank) for rank in range(self.size)]
        places = (count * np.arange(self.size)).tolist()
        return self._start("Ialltoallv", source, [received, (expected, places)])

    def send(self, value: Any, to: int) -> None:
        """A JSON value, for that rank's `receive`."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        header = np.array([self.rank, len(text)], np.int64)
        parts = (header, HEADER_TAG), (text, TEXT_TAG)
        self.wait([self.start_send(part, to, tag) for part, tag in parts], for_arrival=True)

    def receive(self, source: int | None = None) -> tuple[int, Any]:
        """The sender's rank and the next value from `source`, or from any rank."""
        header, source = np.empty(2, np.int64), MPI.ANY_SOURCE if source is None else source
        self.wait([self.start_receive(header, source, HEADER_TAG)], for_arrival=True)
        sender, length = header.tolist()
        text = np.empty(length, np.uint8)
        self.wait([self.start_receive(text, sender, TEXT_TAG)])
        return sender, json.loads(text.tobytes())

    @staticmethod
    def done(request: Request) -> bool:
        """Whether a transfer has ended. Never waits."""
        return _are_done([request])

    def collect(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        return self._values(value, self.allgather_rows)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on rank 0. The others get an empty list."""
        return self._values(value, self.gather_rows)

    def _values(self, value: Any, move: Callable[[np.ndarray, Sequence[int]], np.ndarray]) -> list[Any]:
        text = json.dumps(value).encode()
        lengths = self.allgather_rows(np.array([len(text)]), [1] * self.size).tolist()
        whole = move(np.frombuffer(text, np.uint8), lengths)
        return [json.loads(part.tobytes()) for part in np.split(whole, np.cumsum(lengths)[:-1]) if len(part)]

    def share(self, value: Any) -> Any:
        """Rank 0's JSON value, on every rank."""
        return self.collect(None if self.rank else value)[0]

    def split(self, colour: int) -> "Comm":
        """The ranks that give the same colour."""
        if self.size == 1:
            return self
        self.barrier()
        return Comm(self._mpi.Split(colour, self.rank))

    def for_another_thread(self) -> "Background":
        self.barrier()
        return Background(self._mpi.Dup())

    def shared_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An uninitialised array that the ranks of one machine share, for the life of the process.

        Between one rank's write and another's read must come this communicator's `barrier`, or a `collect`.
        """
        if self._machine is None or self.local_size == 1:
            return np.empty(shape, dtype)
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.wait([self._machine.Ibarrier()], for_arrival=True)
        window = MPI.Win.Allocate_shared(0 if self.local_rank else max(size, 1), 1, comm=self._machine)
        window.Lock_all(MPI.MODE_NOCHECK)  # `Sync` is allowed only while the window is locked.
        self._windows.append(window)
        return np.ndarray(shape, dtype, window.Shared_query(0)[0])

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, raise that failure on all. The block must not communicate."""
        mine = None
        try:
            yield
        except Failure as failure:
            mine = [failure.exit_status, str(failure)]
        failed = [(rank, outcome) for rank, outcome in enumerate(self.collect(mine)) if outcome]
        if failed:
            rank, (status, message) = failed[0]
            if rank:
                message += f" (Seen by rank {rank} on {self.hosts[rank]}, and not by rank 0.)"
            kinds = {kind.exit_status: kind for kind in (Failure, InputError, Stopped)}
            raise kinds[status](message, everywhere=True)

    def abort(self, status: int) -> None:
        """End every rank of the job."""
        if self.size > 1:
            self._mpi.Abort(status)


class Background(Comm):
    """For a thread that transfers while the others compute. It mostly sleeps, until its work is `awaited`."""

    def __init__(self, mpi: Any) -> None:
        self._awaited = threading.Event()
        with self.awaited():
            super().__init__(mpi)

    @contextmanager
    def awaited(self) -> Iterator[None]:
        self._awaited.set()
        try:
            yield
        finally:
            self._awaited.clear()

    def wait(self, requests: Sequence[Request], *, for_arrival: bool = False) -> None:
        while not any(_are_done(requests) for _ in range(BACKGROUND_POLLS)):
            if self._awaited.wait(BACKGROUND_SLEEP):
                return super().wait(requests, for_arrival=for_arrival)


@functools.cache
def world() -> Comm:
    """All ranks that the launcher started."""
    global MPI
    if (launch := launcher.launch()) is None:
        return Comm()
    launcher.check_before_init(launch)
    import mpi4py

    # Batch norm communicates from a TensorFlow thread, while the main thread waits for it.
    mpi4py.rc.thread_level = "serialized"
    from mpi4py import MPI

    launcher.check_after_init(launch, MPI.COMM_WORLD.Get_size())
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise Failure(
            "this MPI library allows calls from the main thread only. "
            "Use a build with MPI_THREAD_SERIALIZED, such as the mpich wheel."
        )
    return Comm(MPI.COMM_WORLD)

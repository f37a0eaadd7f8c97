"""Latency and speed of the links from rank 0. As a program, prints them as JSON."""

import json
import sys
import time
from statistics import median
from typing import Any

import numpy as np

from mpitrain.errors import Failure
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm, world

LARGE_MESSAGE = 8 * 2**20
SECONDS_PER_TEST = 0.25
FEWEST_ROUNDS, MOST_ROUNDS = 3, 500


def _one_way_seconds(comm: Comm, peer: int, size: int) -> float:
    """Half the median round trip from rank 0 to `peer`. A message's first byte says if more follow."""
    message = np.ones(size, np.uint8)
    if comm.rank == peer:
        while message[0]:
            comm.wait([comm.start_receive(message, 0)])
            comm.wait([comm.start_send(message, 0)])
        return 0.0
    trips: list[float] = []
    while message[0]:
        message[0] = len(trips) < (MOST_ROUNDS if sum(trips) < SECONDS_PER_TEST else FEWEST_ROUNDS)
        start = time.perf_counter()
        comm.wait([comm.start_send(message, peer)])
        comm.wait([comm.start_receive(message, peer)])
        trips.append(time.perf_counter() - start)
    # The first trip also sets the connection up.
    return median(trips[1:]) / 2


def peers(hosts: list[str]) -> list[int]:
    """The first rank of each host, not counting rank 0."""
    return sorted({host: rank for rank, host in reversed(list(enumerate(hosts))) if rank}.values())


def measure_links(comm: Comm) -> list[dict[str, Any]]:
    """One link at a time, as `train` would use it. Collective."""
    links = []
    for peer in peers(comm.hosts):
        comm.barrier()
        activity.beat()
        if comm.rank in (0, peer):
            latency, large = (_one_way_seconds(comm, peer, size) for size in (8, LARGE_MESSAGE))
            if comm.rank == 0:
                speed = LARGE_MESSAGE / large
                links.append(
                    {"rank": peer, "host": comm.hosts[peer], "latency": latency, "bytes_per_second": speed}
                )
    return list(comm.share(links))


if __name__ == "__main__":
    try:
        measured = measure_links(world())
    except Failure as failure:
        sys.exit(str(failure) if getattr(failure, "reports", True) else 0)
    if world().rank == 0:
        print(json.dumps(measured))

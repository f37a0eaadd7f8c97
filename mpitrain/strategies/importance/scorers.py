"""The ranks that only score, and rank 0's connections to them.

Rank 0 sends a header and the parameters; a scorer answers with lines of JSON. Rank 0 only starts transfers
and polls them. It waits once, when it dismisses the scorers.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpitrain.job.comm import Comm, Request
from mpitrain.job.stopping import StopRequests
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Layout
from mpitrain.strategies.importance.sweep import Scored, Sweep

HEADER, PARAMETERS, ANSWER = 11, 12, 13
DISMISSED = -1.0
"""In place of the margin: no parameters follow."""
ANSWER_BYTES = 2**17
SPANS_SENT = 500


def serve(comm: Comm, trainers: int, sweep: Sweep, first_step: int, stop_requests: StopRequests) -> None:
    """Score this rank's tasks in turn. Once all are scored, wait for newer parameters."""
    timers, header = Timers(), np.zeros(2)
    vector = np.empty(sweep.norms.layout.size, np.float32)
    own = range(len(sweep.tasks))[comm.rank - trainers :: comm.size - trainers]
    # A resumed job starts elsewhere, or short jobs would never reach the end of the corpus.
    tasks = itertools.cycle(np.roll(own, np.random.default_rng(first_step).integers(len(own) or 1)).tolist())

    def answer(**message: Any) -> None:
        line = json.dumps(message | {"stop": stop_requests.reason()}).encode() + b"\n"
        comm.wait([comm.start_send(np.frombuffer(line, np.uint8), 0, ANSWER)], for_arrival=True)

    def snapshot(steps: int) -> dict[str, Any]:
        """The timers, to be averaged over training steps like those of the other ranks."""
        found = timers.snapshot("scorer")
        return found | {"steps": steps, "trace": found["trace"][-SPANS_SENT:]}

    next_header = comm.start_receive(header, 0, HEADER)
    step, margin, left, first_fetch = first_step, 0.0, 0, None
    while True:
        timers.begin_step(step, warm_up=first_fetch is None)
        with timers("step"):
            while left and not comm.done(next_header):
                with timers("score"):
                    scored = sweep.score(next(tasks), step, margin)
                with timers("send"):
                    answer(scored=scored)
                left -= 1
            with timers("fetch"):
                comm.wait([next_header], for_arrival=True)
                step, margin, left = int(header[0]), float(header[1]), len(own)
                if margin != DISMISSED:
                    comm.wait([comm.start_receive(vector, 0, PARAMETERS)])
                    sweep.norms.use(sweep.norms.layout.unpack(vector))
                    next_header = comm.start_receive(header, 0, HEADER)
        first_fetch = first_fetch or step
        answer(timing=snapshot(step - first_fetch), last=margin == DISMISSED)
        if margin == DISMISSED:
            return


class _Connection:
    def __init__(self, comm: Comm, rank: int) -> None:
        self.rank, self.buffer = rank, bytearray(ANSWER_BYTES)
        self.sending: list[Request] = []
        self.receiving: Request | None = None
        self.timing = Timers().snapshot("scorer")
        self.listen(comm)

    def listen(self, comm: Comm) -> None:
        self.receiving = comm.start_receive(np.frombuffer(self.buffer, np.uint8), self.rank, ANSWER)


class Scorers:
    """`comm` holds all ranks. Only rank 0 has connections, so elsewhere this does nothing."""

    def __init__(self, comm: Comm, trainers: int, layout: Layout, stop_requests: StopRequests) -> None:
        self._comm, self._layout, self._stop_requests = comm, layout, stop_requests
        self._scorers = [_Connection(comm, rank) for rank in range(trainers, comm.size) if comm.rank == 0]
        self._arrived: list[Scored] = []

    def poll(self) -> None:
        for scorer in self._scorers:
            scorer.sending = [request for request in scorer.sending if not self._comm.done(request)]
            while scorer.receiving is not None and self._comm.done(scorer.receiving):
                self._read(scorer)

    def _read(self, scorer: _Connection) -> None:
        message = json.loads(scorer.buffer[: scorer.buffer.index(b"\n")])
        if "scored" in message:
            self._arrived.append(Scored(*message["scored"]))
        scorer.timing = message.get("timing", scorer.timing)
        if message["stop"]:
            self._stop_requests.pass_on(message["stop"])
        scorer.receiving = None
        if not message.get("last"):
            scorer.listen(self._comm)

    def take(self) -> list[Scored]:
        arrived, self._arrived = self._arrived, []
        return arrived

    def offer(self, weights: Mapping[str, np.ndarray], step: int, margin: float) -> None:
        """A scorer that has not yet fetched the last parameters misses these."""
        if ready := [scorer for scorer in self._scorers if not scorer.sending]:
            parts = (np.array([step, margin], np.float64), HEADER), (self._layout.pack(weights), PARAMETERS)
            for scorer in ready:
                scorer.sending = [self._comm.start_send(part, scorer.rank, tag) for part, tag in parts]

    def timings(self) -> list[tuple[str, dict[str, Any]]]:
        """Each scorer's host, and its timers as they were at its last fetch."""
        return [(self._comm.hosts[scorer.rank], scorer.timing) for scorer in self._scorers]

    def dismiss(self, step: int) -> None:
        """A second call does nothing."""
        comm, header = self._comm, np.array([step, DISMISSED], np.float64)
        for scorer in self._scorers:
            if scorer.receiving is not None:
                scorer.sending.append(comm.start_send(header, scorer.rank, HEADER))
        for scorer in self._scorers:
            while scorer.receiving is not None:
                comm.wait([scorer.receiving], for_arrival=True)
                self._read(scorer)
            comm.wait(scorer.sending)
            scorer.sending = []

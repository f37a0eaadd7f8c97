"""Bring every rank's timers to rank 0, for the log and for timing.json."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpitrain.job.comm import Comm
from mpitrain.job.timers import Timers
from mpitrain.report.timing import format_timing, save_timing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimingLog:
    comm: Comm
    timers: Timers
    run_dir: Path
    facts: dict[str, Any]
    role: str = "trainer"
    others: Callable[[], list[tuple[str, dict[str, Any]]]] = list
    """The host and the snapshot of each rank beyond those of `comm`."""

    def report(self) -> None:
        """Collective."""
        snapshots = self.comm.gather(self.timers.snapshot(self.role))
        if self.comm.rank == 0 and snapshots[0]["steps"] + snapshots[0]["warm_up_steps"]:
            hosts = self.comm.hosts + [host for host, _ in self.others()]
            snapshots += [snapshot for _, snapshot in self.others()]
            save_timing(self.run_dir, snapshots, hosts, self.facts)
            log.info("%s", format_timing(snapshots, hosts, self.facts))

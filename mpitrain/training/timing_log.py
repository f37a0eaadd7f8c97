"""Bring every rank's timers to rank 0, for the log and for timing.json."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpitrain.comm import Comm
from mpitrain.report.timing import format_timing, save_timing
from mpitrain.timers import Timers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimingLog:
    comm: Comm
    timers: Timers
    run_dir: Path
    facts: dict[str, Any]
    role: str = "trainer"

    def report(self) -> None:
        """Collective."""
        snapshots = self.comm.gather(self.timers.snapshot(self.role))
        if self.comm.rank == 0 and snapshots[0]["steps"] + snapshots[0]["warm_up_steps"]:
            save_timing(self.run_dir, snapshots, self.comm.hosts, self.facts)
            log.info("%s", format_timing(snapshots, self.comm.hosts, self.facts))

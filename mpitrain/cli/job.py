"""Run a command so that it ends with one message and the right exit status."""

import logging
import sys
from collections.abc import Callable

from mpitrain.errors import Failure


def run_job(command: Callable[[], None], *, on_ranks: bool) -> int:
    log = logging.getLogger("mpitrain")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        command()
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        return failure.exit_status
    return 0

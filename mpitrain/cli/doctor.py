import argparse
import json
import os
from pathlib import Path

from mpitrain.cli.arguments import add_json
from mpitrain.errors import Failure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    parser.set_defaults(timeout=180.0)


def run(args: argparse.Namespace) -> None:
    from mpitrain.doctor.examine import examine
    from mpitrain.doctor.text import format_findings
    from mpitrain.job.comm import world
    from mpitrain.job.watchdog import Watchdog

    comm = world()
    with Watchdog(comm, Path.cwd() if comm.size > 1 and os.access(".", os.W_OK) else None, args.timeout):
        found = examine(comm)
    if comm.rank == 0:
        print(json.dumps(found) if args.json else format_findings(found), flush=True)
    if found["problems"]:
        raise Failure(f"the installation has {len(found['problems'])} problem(s).", everywhere=True)

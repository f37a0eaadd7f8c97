"""`mpitrain measure`"""

import argparse
import json
from pathlib import Path

from mpitrain.cli.extract import add_model_and_data, count, open_data
from mpitrain.cli.scoring_options import add_allow_commands
from mpitrain.files import write_atomically
from mpitrain.output import begins, claim_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_and_data(parser)
    add("out", type=Path, metavar="OUT_TSV", help="gets a line for each utterance")
    add("--layers", choices=["all", "last"], default="all", help="as sampling.layers (default: all)")
    add("--frames", type=count, default=1000, metavar="N", help="the most of an utterance (default: 1000)")
    add("--suspects", type=count, default=10, metavar="N", help="likely wrong labels to list (default: 10)")
    add_allow_commands(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.folder import read_model
    from mpitrain.inference.loading import start_embedder
    from mpitrain.job.comm import world
    from mpitrain.job.watchdog import Watchdog
    from mpitrain.strategies.importance.findings import HEADER, as_text

    comm = world()
    with comm.together():
        stored = read_model(args.model, args.allow_code)
        if comm.rank == 0:
            out = claim_file(args.out, "a table of losses", begins(HEADER), [args.model, args.data])
    with Watchdog(comm, None, args.timeout):
        embedder = start_embedder(stored, comm, args.threads)
        from mpitrain.strategies.importance.measure import measure

        corpus = open_data(args, stored.frontend, comm, need_speakers=True)
        findings = measure(stored, embedder, corpus, comm, args.layers, args.frames)
    with comm.together():
        if comm.rank == 0:
            write_atomically(out, findings.table())
            summary = findings.summary(args.suspects)
            print(json.dumps(summary) if args.json else as_text(summary))

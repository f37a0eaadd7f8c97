import argparse
import json
from pathlib import Path

from mpitrain.cli.arguments import add_allow_commands, add_json


def _checkpoint(text: str) -> str | int:
    if text in ("best", "last"):
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not best, last or the number of a step")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CONFIG_OR_RUN", type=Path)
    add("--data", metavar="DATA", help="a data directory instead of data.dev")
    add("--checkpoint", metavar="best|last|STEP", type=_checkpoint, default="last")
    add("--base-vectors", metavar="EMBEDDINGS", action="append", help="for a piggyback run")
    add_allow_commands(parser)
    add("--allow-code", action="store_true", help="import the code that the run's model names")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mpitrain.job.comm import world
    from mpitrain.training.check import check

    comm = world()
    step, result = check(
        args.source,
        comm,
        data=args.data,
        which=args.checkpoint,
        base_vectors=args.base_vectors,
        allow_commands=args.allow_commands,
        allow_code=args.allow_code,
    )
    if comm.rank == 0:
        from mpitrain.training.dev_check import format_measures

        print(json.dumps({"step": step} | result) if args.json else f"step {step}: {format_measures(result)}")

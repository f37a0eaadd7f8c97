"""The `mpitrain` command. Only the chosen command's module is imported, so that light ones start fast."""

import argparse
import importlib
import io
import sys
from functools import partial

from mpitrain import __version__
from mpitrain.cli.job import printing_once, run_job

COMMANDS = {
    "train": "train a model, or go on from the last checkpoint",
    "simulate": "train asynchronously with simulated workers, or replay a run",
    "check": "dev loss, accuracy and EER of a checkpoint",
    "timing": "time by stage and rank",
    "config": "print the full config, with comments",
    "synth": "write synthetic voices and a config that trains on them",
    "prepare": "make a data directory from folders named after speakers",
    "split": "cut dev utterances and held-out speakers from a data directory",
    "validate": "list every problem of a data directory",
    "features": "compute features and write a data directory with feats.scp",
    "extract": "write the embeddings of a data directory",
    "eval": "extract, score the trials and print the metrics",
    "backend": "train centring, LDA and PLDA",
    "score": "score a trial list",
    "calibrate": "train calibration, or fusion of several score files",
    "metrics": "EER and detection costs of a score file",
    "verify": "compare two audio files",
    "export": "write a model as ONNX or SavedModel, front end included",
    "report": "compare runs on one HTML page",
    "measure": "loss and gradient norm of each utterance, and the likeliest wrong labels",
    "doctor": "check the installation and measure the links between ranks",
}
RUN_ON_RANKS = {"train", "check", "features", "extract", "eval", "measure", "doctor"}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="mpitrain", description="Train speaker embeddings over MPI.")
    parser.add_argument("--version", action="version", version=f"mpitrain {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"mpitrain.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, command=name)
            return command.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Ids may be in a script that the locale lacks.
    with printing_once():
        args = parse(sys.argv[1:])
    on_ranks, stoppable = args.command in RUN_ON_RANKS, args.command in ("train", "simulate")
    find_timeout = partial(args.find_timeout, args) if args.command == "train" else None
    sys.exit(
        run_job(partial(args.run, args), on_ranks=on_ranks, stoppable=stoppable, find_timeout=find_timeout)
    )

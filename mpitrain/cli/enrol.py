import argparse
from pathlib import Path

from mpitrain.cli.arguments import add_allow_commands, add_model_and_data, as_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument("gallery", type=Path, metavar="GALLERY", help="a file to make, or to add to")
    add_allow_commands(parser)


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.galleries import enrol
    from mpitrain.inference.loading import EmbeddingJob
    from mpitrain.job.comm import world

    enrol(as_options(EmbeddingJob, args), args.gallery, world())

import argparse
import logging
import shlex
from pathlib import Path

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", type=Path, help="gets train/, dev/, test/ and config.yaml")


def run(args: argparse.Namespace) -> None:
    from mpitrain.audio.synth import write_corpus

    config = write_corpus(args.dir)
    log.info("Wrote the voices. Train on them with: mpirun -n 2 mpitrain train %s", shlex.quote(str(config)))

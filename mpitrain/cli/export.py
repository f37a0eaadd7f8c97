import argparse
import logging
from pathlib import Path

from mpitrain.cli.arguments import add_model

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="FILE.onnx, or a folder for a SavedModel")


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.export import export_model

    written, difference = export_model(args.model, args.out, args.allow_code)
    log.info(
        "Wrote %s. The outputs are within %.1e of the original's.", ", ".join(map(str, written)), difference
    )

"""`mpitrain verify`"""

import argparse
import json
from pathlib import Path

from mpitrain.cli.scoring_options import add_method_options, add_model
from mpitrain.errors import InputError
from mpitrain.inference.folder import read_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("a", type=Path, metavar="A", help="an audio file")
    parser.add_argument("b", type=Path, metavar="B", help="another audio file")
    add_method_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.model import Model

    if args.method in (None, "dplda") and not args.backend:
        read_model(args.model, args.allow_code).refuse_piggyback(args.model, "verify")
    for path in args.a, args.b:
        if not path.exists():
            raise InputError(f"{path}: no such file. Give an audio file.")
    options = {name: getattr(args, name) for name in ("method", "backend", "calibration", "allow_code")}
    model = Model(args.model, **options)
    score = model.score(args.a, args.b)
    if args.json:
        print(json.dumps({"score": score, "method": model.method, "calibrated": bool(args.calibration)}))
    else:
        print(f"{score:.4f} ({model.method}{', calibrated' if args.calibration else ''})")

import argparse
import json
from pathlib import Path

from mpitrain.cli.arguments import add_json, add_model
from mpitrain.cli.scoring_options import add_method_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("a", type=Path, metavar="A", help="an audio file")
    parser.add_argument("b", type=Path, metavar="B", help="another audio file")
    add_method_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.model import verify

    score, method = verify(
        args.model, args.a, args.b, args.method, args.backend, args.calibration, args.allow_code
    )
    if args.json:
        print(json.dumps({"score": score, "method": method, "calibrated": bool(args.calibration)}))
    else:
        print(f"{score:.4f} ({method}{', calibrated' if args.calibration else ''})")

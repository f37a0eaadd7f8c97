import argparse
import json
from dataclasses import asdict
from pathlib import Path

from mpitrain.cli.arguments import add_json, add_model, as_options, at_least
from mpitrain.cli.scoring_options import add_method_options, add_rule_options
from mpitrain.scoring.decisions import Rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("gallery", type=Path, metavar="GALLERY", help="from `mpitrain enrol`")
    parser.add_argument("audio", type=Path, nargs="+", metavar="AUDIO", help="files of one speaker each")
    parser.add_argument(
        "--top", type=at_least(1), default=3, metavar="K", help="candidates shown (default 3)"
    )
    add_rule_options(parser, "that the speaker is in the gallery", "strangers")
    add_method_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.deciding import ModelOptions, identify

    found = identify(
        as_options(ModelOptions, args), args.gallery, args.audio, as_options(Rule, args), args.top
    )
    results = list(zip(args.audio, found, strict=True))
    if args.json:
        print(json.dumps({"results": [{"audio": str(file), **asdict(result)} for file, result in results]}))
        return
    for file, result in results:
        answer = result.speaker or ("none of these" if result.decision else "no decision")
        candidates = ", ".join(
            f"{candidate.speaker} {candidate.score:.2f}" for candidate in result.candidates
        )
        limit = "" if result.threshold is None else f"; threshold {result.threshold:.2f}"
        print(f"{file}: {answer} ({candidates}{limit})")
    if found[0].note:
        print(found[0].note)

"""The options that `score`, `eval` and `metrics` share."""

import argparse
import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from mpitrain.scoring.evaluation import format_metrics
from mpitrain.scoring.metrics import Cost
from mpitrain.scoring.origin import Weights
from mpitrain.scoring.system import DEFAULT_TOP, METHODS, System, SystemOptions

DEFAULT_PRIORS = (0.01, 0.05, 0.001)


def probability(text: str) -> float:
    if not 0 < (value := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return value


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def add_allow_commands(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-commands", action="store_true", help="run scp entries that end in |")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run directory or its model/ folder")
    parser.add_argument("--allow-code", action="store_true", help="import a network that is the user's code")


def add_method_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--method", choices=METHODS, help="default: plda with --backend, else the model's, else cosine")
    add("--backend", type=Path, metavar="DIR", help="from `mpitrain backend` or Kaldi; or a plda file")
    add("--calibration", type=Path, metavar="FILE", help="from `mpitrain calibrate`")


def add_system_options(parser: argparse.ArgumentParser) -> None:
    add_method_options(parser)
    add = parser.add_argument
    add(
        "--enrol",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a list of `id utterance...` lines, or the enrolment side's own .ark, .scp or .npz; "
        "give it twice for both",
    )
    add("--cohort", type=Path, metavar="EMBEDDINGS", help="normalise the scores against these (AS-norm)")
    add("--cohort-top", type=int, metavar="N", help=f"highest cohort scores used (default {DEFAULT_TOP})")
    add(
        "--base-vectors",
        type=Path,
        action="append",
        default=[],
        metavar="EMBEDDINGS",
        help="for a piggyback model, the other system's vectors; may be repeated",
    )
    add_allow_commands(parser)


def system_from(
    args: argparse.Namespace, weights: Weights | None, default_method: str, vectors: Path | None = None
) -> System:
    options = SystemOptions(*(getattr(args, field.name) for field in fields(SystemOptions)))
    return options.load(weights, default_method, vectors)


def system_files(args: argparse.Namespace) -> list[Path | None]:
    return [args.model, args.backend, args.cohort, args.calibration, *args.enrol, *args.base_vectors]


def add_metric_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--p-target",
        type=probability,
        action="append",
        metavar="P",
        help="a target prior for the costs; may be repeated (default 0.01, 0.05 and 0.001)",
    )
    add("--c-miss", type=positive, default=1.0, metavar="C", help="the cost of a miss (default 1)")
    add("--c-fa", type=positive, default=1.0, metavar="C", help="the cost of a false alarm (default 1)")
    add("--utt2spk", type=Path, metavar="FILE", help="speakers, for the confidence intervals")
    add("--json", action="store_true", help="print one JSON object")


def costs_from(args: argparse.Namespace) -> list[Cost]:
    return [Cost(prior, args.c_miss, args.c_fa) for prior in args.p_target or DEFAULT_PRIORS]


def print_metrics(args: argparse.Namespace, result: dict[str, Any]) -> None:
    print(json.dumps(result) if args.json else format_metrics(result))

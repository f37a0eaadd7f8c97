"""The options that `score`, `eval` and `metrics` share."""

import argparse
import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpitrain.errors import InputError
from mpitrain.scoring.calibration import read_calibration
from mpitrain.scoring.embeddings import models_of, read_embeddings, vector_files
from mpitrain.scoring.enrolment import Enrolment
from mpitrain.scoring.evaluation import format_metrics
from mpitrain.scoring.metrics import Cost
from mpitrain.scoring.origin import Weights
from mpitrain.scoring.system import DEFAULT_TOP, METHODS, System, choose_method

DEFAULT_PRIORS = (0.01, 0.05, 0.001)
ARCHIVE_SUFFIXES = (".ark", ".scp", ".npz")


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
        metavar="EMBEDDINGS",
        help="for a piggyback model, the other system's vectors; may be repeated",
    )
    add_allow_commands(parser)


def system_from(
    args: argparse.Namespace, weights: Weights | None, default_method: str, vectors: Path | None = None
) -> System:
    archives = [path for path in args.enrol if path.suffix in ARCHIVE_SUFFIXES]
    listings = [path for path in args.enrol if path not in archives]
    if len(listings) > 1:
        raise InputError("--enrol: two lists are given. Join them, or name the archive .ark, .scp or .npz.")
    if args.cohort_top is not None and (args.cohort_top < 2 or not args.cohort):
        raise InputError(
            "--cohort-top: it needs --cohort, and at least 2 scores. Correct it or leave it out."
        )
    method = choose_method(
        args.method, weights, default_method, args.backend, models_of(vectors, *archives, args.cohort)
    )
    enrol, cohort, base = (
        read_embeddings(*paths, allow_commands=args.allow_commands) if paths else None
        for paths in (archives, args.cohort and [args.cohort], args.base_vectors)
    )
    enrolment = Enrolment(enrol, listings[0] if listings else None)
    system = System(method, enrolment, cohort, args.cohort_top or DEFAULT_TOP, None, base)
    return replace(
        system, calibration=args.calibration and read_calibration(args.calibration, [system.origin])
    )


def system_files(args: argparse.Namespace) -> list[Path | None]:
    vectors = filter(None, [args.cohort, *args.enrol, *(args.base_vectors or [])])
    return [args.backend, args.calibration, *(file for path in vectors for file in vector_files(path))]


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


def prepare_output(path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, a result that would take the place of an input or a folder."""
    if path.is_dir():
        raise InputError(f"{path}: this is a folder. Give the path of a file.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: this is a device or a pipe. Give the path of a file.")
    if path.exists() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{path}: this is also an input, and would be overwritten. Use another path.")
    path.parent.mkdir(parents=True, exist_ok=True)

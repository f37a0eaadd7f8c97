"""`mpitrain calibrate`"""

import argparse
import logging
from pathlib import Path

import numpy as np

from mpitrain.cli.scoring_options import prepare_output, probability
from mpitrain.scoring.calibration import (
    protect_other_file,
    read_calibration,
    train_calibration,
    write_calibration,
)
from mpitrain.scoring.evaluation import evaluate
from mpitrain.scoring.metrics import Cost
from mpitrain.scoring.origin import read_origin
from mpitrain.scoring.trials import read_scores, read_trials, write_scores

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trials", type=Path, metavar="TRIALS", help="a trial list; training needs its labels")
    add("out", type=Path, metavar="OUT", help="where the calibration goes; with --apply, the scores")
    add("scores", type=Path, nargs="+", metavar="SCORES", help="one score file for each system")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--p-target", type=probability, default=0.01, metavar="P", help="the prior (default 0.01)")
    either("--apply", type=Path, metavar="CALIBRATION", help="write calibrated or fused scores instead")


def run(args: argparse.Namespace) -> None:
    trials = read_trials(args.trials)
    scores = np.column_stack([read_scores(path, trials) for path in args.scores])
    prepare_output(args.out, [args.trials, args.apply, *args.scores])
    origins = [read_origin(path) for path in args.scores]
    if args.apply:
        write_scores(args.out, trials, read_calibration(args.apply, origins)(scores))
        log.info("Wrote %s scores: %s", f"{len(trials):,}", args.out)
        return
    protect_other_file(args.out)
    calibration = train_calibration(scores, trials.targets(), args.p_target)
    write_calibration(args.out, calibration, args.p_target, origins)
    result = evaluate(calibration(scores), trials.targets(), [Cost(args.p_target)])
    if result["eer"] == 0:
        log.warning("these trials hold no errors to learn from, so the scale is a guess. Use harder trials.")
    terms = " ".join(f"{w:+.4g}·s{i}" for i, w in enumerate(calibration.weights, start=1))
    log.info(
        "llr = %.4g %s; Cllr on these trials %.4f: %s", calibration.offset, terms, result["cllr"], args.out
    )

import argparse
import logging
from pathlib import Path

from mpitrain.cli.arguments import probability
from mpitrain.scoring.calibration import apply_to_files, calibrate_files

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
    if args.apply:
        count = apply_to_files(args.apply, args.trials, args.out, args.scores)
        log.info("Wrote %s scores: %s", f"{count:,}", args.out)
        return
    calibration, cllr = calibrate_files(args.trials, args.out, args.scores, args.p_target)
    terms = " ".join(f"{w:+.4g}·s{i}" for i, w in enumerate(calibration.weights, start=1))
    log.info("llr = %.4g %s; Cllr on these trials %.4f: %s", calibration.offset, terms, cllr, args.out)

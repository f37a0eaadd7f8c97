import argparse
from pathlib import Path

from mpitrain.cli.scoring_options import add_metric_options, costs_from, print_metrics
from mpitrain.scoring.evaluation import evaluate
from mpitrain.scoring.speakers import trial_speakers
from mpitrain.scoring.trials import read_scores, read_trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", type=Path, metavar="SCORES", help="`enrol test score` lines, in any order")
    parser.add_argument("trials", type=Path, metavar="TRIALS", help="a trial list with labels")
    add_metric_options(parser)


def run(args: argparse.Namespace) -> None:
    trials = read_trials(args.trials)
    targets = trials.targets()
    scores = read_scores(args.scores, trials)
    speakers = trial_speakers(trials, args.utt2spk, args.trials.parent)
    print_metrics(args, evaluate(scores, targets, costs_from(args), speakers))

import argparse

from mpitrain.cli.train import add_arguments, claimed_config
from mpitrain.job.comm import Comm

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    config = claimed_config(args, Comm())
    from mpitrain.training.train import train

    train(config, Comm(), simulated=True)

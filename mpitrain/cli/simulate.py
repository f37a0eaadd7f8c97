import argparse

from mpitrain.cli.train import add_arguments
from mpitrain.comm import Comm
from mpitrain.config.load import load_config

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    from mpitrain.training.train import train

    train(config, Comm(), simulated=True)

"""`mpitrain train` and `mpitrain simulate`"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file; `mpitrain config` shows every key")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="a dotted key and a YAML value")


def run(args: argparse.Namespace) -> None:
    from mpitrain.job.comm import Comm, world
    from mpitrain.training.run.claim import claim_run
    from mpitrain.training.train import train

    simulated = args.command == "simulate"
    comm = Comm() if simulated else world()
    train(claim_run(args.config, args.overrides, comm), comm, simulated)

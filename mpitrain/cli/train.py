import argparse
from pathlib import Path

from mpitrain.config.schema import Config
from mpitrain.job.comm import Comm, world


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file; `mpitrain config` shows every key")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="a dotted key and a YAML value")


def claimed_config(args: argparse.Namespace, comm: Comm) -> Config:
    """The config, once its run directory is known to hold nothing that training would destroy."""
    from mpitrain.training.run.claim import claim_run_dir, load_run_config

    with comm.together():
        config = load_run_config(args.config, args.overrides)
        if comm.rank == 0:
            claim_run_dir(Path(config.run_dir))
    return config


def run(args: argparse.Namespace) -> None:
    comm = world()
    config = claimed_config(args, comm)
    from mpitrain.training.train import train

    train(config, comm)

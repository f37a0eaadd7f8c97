import argparse

from mpitrain.comm import world
from mpitrain.config.load import load_config
from mpitrain.config.schema import ParallelConfig
from mpitrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file; `mpitrain config` shows every key")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="a dotted key and a YAML value")
    parser.set_defaults(find_timeout=find_timeout)


def find_timeout(args: argparse.Namespace) -> float:
    try:
        return load_config(args.config, args.overrides).parallel.timeout
    except InputError:
        return ParallelConfig().timeout  # `run` reports it, once the ranks can agree on who does.


def run(args: argparse.Namespace) -> None:
    comm = world()
    with comm.together():
        config = load_config(args.config, args.overrides)
    from mpitrain.training.train import train

    train(config, comm)

import argparse
import json
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", nargs="?", help="a YAML file; without one, the defaults")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="a dotted key and a YAML value")
    parser.add_argument("--json", action="store_true", help="print one JSON object, without the comments")


def run(args: argparse.Namespace) -> None:
    from mpitrain.config.load import load_template
    from mpitrain.config.show import dump_config

    path, overrides = args.config, args.overrides
    if path is not None and "=" in path and not os.path.exists(path):
        path, overrides = None, [path, *overrides]
    config = load_template(path, overrides)
    print(json.dumps(config.model_dump(mode="json")) if args.json else dump_config(config).rstrip())

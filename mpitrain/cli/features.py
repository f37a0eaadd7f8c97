import argparse
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a data directory with wav.scp")
    add("out_data", type=Path, metavar="OUT_DATA", help="the data directory to write; new or empty")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="config keys, such as features.kind=mfcc")
    add("--config", type=Path, help="take the front end from this training config")
    add("--allow-commands", action="store_true", help="run the entries of wav.scp that end in `|`")


def run(args: argparse.Namespace) -> None:
    from mpitrain.config.load import load_template
    from mpitrain.data.feature_dir import write_feature_dir
    from mpitrain.job.comm import world
    from mpitrain.job.watchdog import Watchdog

    comm = world()
    allowed = ["data.allow_commands=true"] if args.allow_commands else []
    with comm.together():
        config = load_template(args.config, [*args.overrides, *allowed])
    # The heartbeats go beside the output, which must not exist until it is whole.
    with Watchdog(comm, args.out_data.absolute().parent, config.parallel.timeout):
        done = write_feature_dir(args.data, args.out_data, config, comm)
    skipped = f"; {done.skipped:,} skipped, see bad_utterances.tsv" if done.skipped else ""
    sizes = f"{done.utterances:,} utterances, {done.frames:,} frames of {done.dim} dimensions"
    log.info("Wrote %s: %s%s", args.out_data, sizes, skipped)

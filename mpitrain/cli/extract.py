"""`mpitrain extract`"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mpitrain.cli.scoring_options import add_allow_commands, add_model, positive
from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.data.corpus import Corpus
    from mpitrain.frontend.record import FrontEnd
    from mpitrain.inference.shards import Windows
    from mpitrain.job.comm import Comm


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def add_model_and_data(parser: argparse.ArgumentParser) -> None:
    """The arguments that `eval` has too."""
    add = parser.add_argument
    add_model(parser)
    add("data", type=Path, metavar="DATA", help="a data directory, with feats.scp or wav.scp")
    add("--cache-dir", metavar="DIR", help="as data.cache_dir")
    add("--residency", choices=["auto", "stream", "host", "device"], default="stream", help="default: stream")
    add("--threads", type=count, metavar="N", help="as parallel.threads")
    add("--timeout", type=positive, default=600.0, metavar="SECONDS", help="as parallel.timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_and_data(parser)
    add("out_dir", type=Path, metavar="OUT_DIR", help="gets xvector.ark and xvector.scp")
    add("--format", choices=["ark", "npz"], default="ark", help="npz writes xvector.npz, for NumPy")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--speaker-means", action="store_true", help="also write spk_xvector and num_utts.ark")
    either("--window", type=positive, metavar="SECONDS", help="embed sliding windows, and write segments")
    add("--hop", type=positive, metavar="SECONDS", help="from one window to the next (default: half of one)")
    add_allow_commands(parser)


def open_data(
    args: argparse.Namespace, frontend: FrontEnd, comm: Comm, need_speakers: bool = False
) -> Corpus:
    from mpitrain.config.schema import DataConfig
    from mpitrain.data.corpus import open_corpus

    options = {name: getattr(args, name) for name in ("cache_dir", "residency", "allow_commands")}
    data = DataConfig(train=str(args.data), **options)
    return open_corpus(args.data, data, comm, frontend=frontend, need_speakers=need_speakers)


def _windows(args: argparse.Namespace, frame_shift: float) -> Windows | None:
    from mpitrain.inference.shards import Windows

    if args.window is None:
        if args.hop:
            raise InputError("--hop: it is the step of --window. Give that too.")
        return None
    frames, hop = (
        round(min(seconds / frame_shift, 2**30)) for seconds in (args.window, args.hop or args.window / 2)
    )
    if min(frames, hop) < 1:
        raise InputError(f"--window, --hop: a frame takes {frame_shift:g} s. Give at least that for each.")
    return Windows(frames, hop)


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.extraction import Request, extract
    from mpitrain.inference.folder import read_model
    from mpitrain.inference.loading import start_embedder
    from mpitrain.job.comm import world
    from mpitrain.job.watchdog import Watchdog

    comm = world()
    with comm.together():
        stored = read_model(args.model, args.allow_code)
        windows = _windows(args, stored.frontend.frame_shift)
        request = Request(args.out_dir, args.format, args.speaker_means, windows)
        output = request.claim(args.model, args.data) if comm.rank == 0 else None
    with Watchdog(comm, args.out_dir, args.timeout):
        embedder = start_embedder(stored, comm, args.threads)
        extract(stored, embedder, open_data(args, stored.frontend, comm), request, output, comm)

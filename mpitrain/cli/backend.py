"""`mpitrain backend`"""

import argparse
import logging
from pathlib import Path

from mpitrain.cli.scoring_options import add_allow_commands
from mpitrain.errors import InputError
from mpitrain.scoring.backend import DEFAULT_LDA_DIM, adapt_backend, train_backend, write_backend
from mpitrain.scoring.embeddings import read_embeddings

log = logging.getLogger(__name__)

ADAPT_SHARES = (0.75, 0.25)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("embeddings", type=Path, metavar="EMBEDDINGS", help="an .ark, .scp or .npz of vectors")
    add("utt2spk", type=Path, metavar="UTT2SPK", help="the speaker of each vector")
    add("out_dir", type=Path, metavar="OUT_DIR", help="gets mean.vec, transform.mat and plda, as in Kaldi")
    add("--lda-dim", type=int, metavar="N", help=f"default {DEFAULT_LDA_DIM}; 0 leaves LDA out")
    add("--no-length-norm", action="store_true", help="model the vectors as they are")
    add("--adapt", type=Path, metavar="EMBEDDINGS", help="adapt to these unlabelled vectors of a new domain")
    add(
        "--adapt-shares",
        type=float,
        nargs=2,
        metavar=("WITHIN", "BETWEEN"),
        help="how much of the domain's excess variance each covariance takes (default 0.75 0.25)",
    )
    add_allow_commands(parser)


def run(args: argparse.Namespace) -> None:
    if (args.lda_dim or 0) < 0:
        raise InputError("--lda-dim: it is negative. Give a dimension, or 0 for no LDA.")
    if args.adapt_shares and not (args.adapt and all(0 <= share <= 1 for share in args.adapt_shares)):
        raise InputError("--adapt-shares: they need --adapt, and must be from 0 to 1. Correct the options.")
    embeddings = read_embeddings(args.embeddings, allow_commands=args.allow_commands)
    domain = read_embeddings(args.adapt, allow_commands=args.allow_commands) if args.adapt else None
    if domain:
        domain.require_dim(embeddings.dim, embeddings.place)
    vectors, labels = embeddings.labelled(args.utt2spk)
    backend = train_backend(vectors, labels, str(args.utt2spk), args.lda_dim, not args.no_length_norm)
    if domain:
        backend = adapt_backend(backend, domain.vectors, *(args.adapt_shares or ADAPT_SHARES))
    write_backend(args.out_dir, backend)
    sizes = f"{len(labels):,}", f"{labels.max() + 1:,}", backend.dim, len(backend.plda.psi)
    log.info("Trained on %s vectors of %s speakers, from %d to %d dimensions: %s", *sizes, args.out_dir)

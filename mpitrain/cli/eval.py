"""`mpitrain eval`"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np

from mpitrain.cli import scoring_options as options
from mpitrain.cli.extract import add_model_and_data, open_data
from mpitrain.errors import InputError
from mpitrain.job.activity import activity
from mpitrain.scoring.embeddings import Embeddings
from mpitrain.scoring.evaluation import evaluate
from mpitrain.scoring.speakers import trial_speakers
from mpitrain.scoring.trials import claim_scores, read_trials, write_scores

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument("--trials", type=Path, metavar="FILE", help="default: DATA/trials")
    parser.add_argument("--scores", type=Path, metavar="FILE", help="also write `enrol test score` lines")
    options.add_system_options(parser)
    options.add_metric_options(parser)


def _result_name(args: argparse.Namespace, method: str) -> tuple[str, str]:
    """The test's name and the method's. Many a corpus has a `test` and a `trials`, so those need a folder."""
    data = Path(os.path.abspath(args.data))
    words = list(data.parts[1:][-2:])
    if args.trials and os.path.realpath(args.trials) != os.path.realpath(data / "trials"):
        words += Path(os.path.abspath(args.trials)).parts[1:][-2 if args.trials.name == "trials" else -1 :]
    extras = args.cohort and "asnorm", args.calibration and "calibrated"
    return "-".join(words), "-".join(filter(None, (method, *extras)))


def run(args: argparse.Namespace) -> None:
    from mpitrain.inference.folder import find_model, model_identity, read_model
    from mpitrain.inference.loading import start_embedder
    from mpitrain.inference.shards import cut, embed_on_ranks
    from mpitrain.inference.trial_run import needed_utterances, refuse_failures
    from mpitrain.job.comm import world
    from mpitrain.job.watchdog import Watchdog
    from mpitrain.kaldi.datadir import read_data_dir
    from mpitrain.report.evaluations import Source, keep_evaluation

    comm, needed = world(), []
    with comm.together():
        stored = read_model(args.model, args.allow_code)
        if comm.rank == 0:
            system = options.system_from(args, stored.weights, stored.scoring_method)
            data = read_data_dir(args.data, args.allow_commands, need_speakers=False)
            if (listing := args.trials or args.data / "trials").is_dir():
                raise InputError(f"{listing}: this is a folder. Name one of its lists with --trials.")
            trials = read_trials(listing)
            targets = trials.targets()
            source = Source.of(model_identity(args.model)[0], [args.data, *args.enrol], trials)
            needed = needed_utterances(system, trials, data.ids, args.data).tolist()
            speakers = trial_speakers(trials, args.utt2spk, args.data)
            if args.scores:
                args.scores = claim_scores(
                    args.scores, [trials.path, *data.files, *options.system_files(args)]
                )
    in_run = find_model(args.model) != args.model
    with Watchdog(
        comm, args.model / "eval" if in_run and os.access(args.model, os.W_OK) else None, args.timeout
    ):
        utterances = np.array(comm.share(needed))
        embedder = start_embedder(stored, comm, args.threads)
        corpus = open_data(args, stored.frontend, comm)
        refuse_failures(
            corpus, dict.fromkeys(utterances[corpus.frames[utterances] == 0].tolist(), "no frames")
        )
        embedded = embed_on_ranks(embedder, corpus, cut(corpus, utterances), comm)
        refuse_failures(corpus, embedded.failed)
        with comm.together(), activity.long_job():
            if comm.rank == 0:
                embeddings = Embeddings(str(args.data), [data.ids[i] for i in needed], embedded.vectors)
                scores = system.score(trials, embeddings)
                result = evaluate(scores, targets, options.costs_from(args), speakers)
                result["method"] = system.method.name
                if args.scores:
                    write_scores(args.scores, trials, scores, system.origin)
                if in_run:
                    names = [data.speakers[i] if data.speakers else "unknown" for i in needed]
                    name = _result_name(args, system.method.name)
                    keep_evaluation(
                        args.model / "eval", name, source, result, scores, targets, embeddings, names
                    )
                log.info("%s on %s, scored by %s:", args.model, trials.path, system.method.name)
                options.print_metrics(args, result)

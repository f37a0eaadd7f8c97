"""Vectors from a known two-covariance model, and textbook scores for them."""

import json

import numpy as np
from scipy.stats import multivariate_normal

from mpitrain.cli.main import parse
from mpitrain.kaldi.archive import ArchiveWriter

DIM = 8
_random = np.random.default_rng(0)
MEAN = 2 * _random.standard_normal(DIM)
BETWEEN, WITHIN = (
    scale * (a @ a.T / DIM + 0.2 * np.eye(DIM))
    for scale, a in zip((2, 1), _random.standard_normal((2, DIM, DIM)), strict=True)
)


def draw(speakers, each, seed):
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(speakers), each)
    centres = random.multivariate_normal(MEAN, BETWEEN, speakers)
    noise = random.multivariate_normal(np.zeros(DIM), WITHIN, len(labels))
    return (centres[labels] + noise).astype(np.float32), labels


def gaussian_llr(enrol, test, mean, between, within):
    """ln p(enrol, test | one speaker) − ln p(enrol) − ln p(test), for one or more enrolment rows."""

    def log_density(rows):
        n = len(rows)
        covariance = np.kron(np.ones((n, n)), between) + np.kron(np.eye(n), within)
        return multivariate_normal.logpdf(rows.ravel(), np.tile(mean, n), covariance)

    enrol, test = np.atleast_2d(enrol, test)
    return log_density(np.vstack([enrol, test])) - log_density(enrol) - log_density(test)


def write_vectors(path, ids, vectors):
    with ArchiveWriter(path, path.with_suffix(".scp")) as writer:
        for name, vector in zip(ids, vectors, strict=True):
            writer.write(name, vector)
    return path.with_suffix(".scp")


def command(*words):
    """Run an mpitrain command in this process, so that its errors arrive as exceptions."""
    args = parse([str(word) for word in words])
    args.run(args)


def command_json(capsys, *words):
    capsys.readouterr()
    command(*words, "--json")
    return json.loads(capsys.readouterr().out)


def score(folder, embeddings, trials, *options):
    command("score", embeddings, trials, folder / "scores", *options)
    return np.array([float(line.split()[2]) for line in (folder / "scores").read_text().splitlines()])

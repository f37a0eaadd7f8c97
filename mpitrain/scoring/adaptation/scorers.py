"""Scorers that stay sound when they are fitted to far fewer speakers than the embeddings have dimensions."""

import math

import numpy as np

from mpitrain.job.activity import activity
from mpitrain.scoring.adaptation.durations import PRIOR
from mpitrain.scoring.adaptation.pairing import Cuts, occasions
from mpitrain.scoring.backend import Reduction
from mpitrain.scoring.calibration import train_calibration
from mpitrain.scoring.dplda import Dplda, from_two_covariance
from mpitrain.scoring.pairs import Cosine
from mpitrain.scoring.plda import Scatter, speaker_means

BLOCK_ROWS, ROWS_PER_SPEAKER, MOST_BLOCKS = 256, 8, 12
"""The DPLDA is trained on all pairs within blocks of cuts."""
PENALTY, ITERATIONS = 1e-3, 15


def _numbered_speakers(cuts: Cuts) -> np.ndarray:
    return np.unique(cuts.labels.speaker, return_inverse=True)[1]


def centred_cosine(cuts: Cuts, known_mean: np.ndarray) -> Cosine:
    """Moves the mean towards the speakers' own, less the share that is chance (as James and Stein do)."""
    means, _ = speaker_means(cuts.vectors, _numbered_speakers(cuts))
    shift = means.mean(axis=0) - known_mean
    chance = means.var(axis=0, ddof=1).sum() / len(means)
    return Cosine(known_mean + shift * max(1 - chance / max(shift @ shift, 1e-30), 0))


def shrunk_plda(cuts: Cuts, known_mean: np.ndarray) -> Dplda:
    """Both covariances are shrunk towards the identity, at which the PLDA ranks as the cosine does.

    Maximum likelihood would give no weight to the directions that these few speakers do not span.
    """
    dim = len(known_mean)
    reduce = Reduction(np.asarray(centred_cosine(cuts, known_mean).mean), np.eye(dim), np.zeros(dim), True)
    scatter = Scatter.of(reduce(cuts.vectors), _numbered_speakers(cuts))
    # The cuts of a session are far from independent, so sessions are counted.
    sessions = len(np.unique(cuts.labels.session))
    between = scatter.means.T @ scatter.means
    between = (between + np.trace(between) / len(scatter.means) * np.eye(dim)) / (len(scatter.means) + dim)
    within = 1e-6 * np.eye(dim)
    within += (
        scatter.shrunk_within(dim * len(cuts.vectors) / sessions) if scatter.degrees_of_freedom else between
    )
    arrays = from_two_covariance(np.zeros(dim), between, within)
    return Dplda(reduce, arrays["P"], arrays["Q"], arrays["c"], float(arrays["k"]))


def _blocks(cuts: Cuts) -> np.ndarray:
    """[blocks, rows], with several cuts of each speaker in a block."""
    random, speakers = np.random.default_rng(0), cuts.labels.by_speaker
    each = max(ROWS_PER_SPEAKER, BLOCK_ROWS // len(speakers))
    count = min(-(-len(cuts.vectors) // BLOCK_ROWS), MOST_BLOCKS)
    drawn = (random.permutation(len(speakers))[: BLOCK_ROWS // each] for _ in range(count))
    return np.array([np.concatenate([random.choice(speakers[s], each) for s in block]) for block in drawn])


def trained_dplda(cuts: Cuts, known_mean: np.ndarray) -> Dplda:
    """From the PLDA, scaled to fit, minimise the pair loss + ½ PENALTY |θ − θ_start|² over P, Q, c and k."""
    from scipy.optimize import minimize
    from scipy.special import expit

    plda, rows, dim = shrunk_plda(cuts, known_mean), _blocks(cuts), len(known_mean)
    speaker, occasion = cuts.labels.speaker[rows], occasions(cuts.labels)[rows]
    same = speaker[:, :, None] == speaker[:, None]
    targets, nontargets = same & (occasion[:, :, None] != occasion[:, None]), ~same
    if not targets.any():
        return plda
    projected = plda.project(cuts.vectors[rows.ravel()]).reshape(*rows.shape, dim)
    scores, used = np.stack([plda.block(x, x) for x in projected]), targets | nontargets
    scale = train_calibration(scores[used][::3, None], targets[used][::3], PRIOR, 1e-4)
    start = (scale.weights[0] * scores + scale.offset - math.log((1 - PRIOR) / PRIOR)).astype(np.float32)
    share = (targets / targets.sum() + nontargets * ((1 - PRIOR) / PRIOR / nontargets.sum())).astype(
        np.float32
    )
    sign = np.where(targets, 1, -1).astype(np.float32)
    # At a length of 1, with a 1 appended, the two matrices also hold c and k.
    x = np.concatenate([projected / math.sqrt(dim), np.ones((*rows.shape, 1))], axis=2).astype(np.float32)
    flat = x.reshape(-1, dim + 1)

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        activity.beat()
        p, q = change.reshape(2, dim + 1, dim + 1).astype(np.float32)
        own = (x @ q * x).sum(axis=2)
        margin = sign * (start + x @ p @ x.mT + own[:, :, None] + own[:, None])
        gradient = -share * sign * expit(-margin)
        parts = (gradient @ x).reshape(flat.shape), 2 * gradient.sum(axis=2).reshape(-1, 1) * flat
        value = np.sum(share * np.logaddexp(0, -margin), dtype=np.float64) + PENALTY * change @ change / 2
        return value, np.concatenate([(flat.T @ part).ravel() for part in parts]) + PENALTY * change

    options = {"maxiter": ITERATIONS}
    found = minimize(loss, np.zeros(2 * (dim + 1) ** 2), jac=True, method="L-BFGS-B", options=options).x
    p, q = ((matrix + matrix.T) / 2 for matrix in found.reshape(2, dim + 1, dim + 1))
    a, constant = scale.weights[0], (p + 2 * q)[dim]
    return Dplda(
        plda.reduce,
        a * plda.P + p[:dim, :dim] / dim,
        a * plda.Q + q[:dim, :dim] / dim,
        a * plda.c + constant[:dim] / math.sqrt(dim),
        float(a * plda.k + scale.offset + constant[dim]),
    )

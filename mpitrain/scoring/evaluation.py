"""Every metric of a scored trial list, with confidence intervals from a bootstrap over speakers."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpitrain.job.activity import activity
from mpitrain.scoring.metrics import Cost, Ranking

log = logging.getLogger(__name__)

FEWEST_SPEAKERS = 5
LONG_LIST = 100_000


def evaluate(
    scores: np.ndarray, targets: np.ndarray, costs: Sequence[Cost], speakers: np.ndarray | None = None
) -> dict[str, Any]:
    """The object that `--json` prints. `speakers` [2, trials] numbers the speakers of both sides."""
    classes = [np.flatnonzero(members) for members in (targets, ~targets)]
    classes = [rows[np.argsort(scores[rows])] for rows in classes]
    # The convex hull gives reversed scores an EER of 50%, as if they were those of an untrained model.
    wins = np.searchsorted(scores[classes[1]], scores[classes[0]], "right").mean() / len(classes[1])
    if wins < 0.4:
        log.warning(
            "targets score lower than nontargets in %.0f%% of comparisons. If these scores are distances, "
            "negate them; otherwise check the labels.",
            100 * (1 - wins),
        )
    ranking = Ranking(scores[classes[0]], scores[classes[1]], costs)
    result = _named(ranking.measure(np.ones(len(classes[0])), np.ones(len(classes[1]))).tolist(), costs)
    result |= {"targets": len(classes[0]), "nontargets": len(classes[1]), "intervals": None}
    if speakers is None:
        return result
    count = int(speakers.max()) + 1
    if count < FEWEST_SPEAKERS:
        log.info("No confidence intervals: the trials have only %d speakers.", count)
        return result
    resamples = 1000 if len(scores) <= LONG_LIST else 200
    draws = _bootstrap(ranking, speakers[0, classes[0]], speakers[:, classes[1]], count, resamples)
    bounds = _named(np.quantile(draws, [0.025, 0.975], axis=0).T.tolist(), costs)
    result["intervals"] = bounds | {"level": 0.95, "speakers": count, "resamples": resamples}
    return result


def _bootstrap(
    ranking: Ranking, target_speakers: np.ndarray, nontarget_pairs: np.ndarray, count: int, resamples: int
) -> np.ndarray:
    """Draw speakers with replacement. A trial counts once for each way to form it from the drawn ones."""
    random = np.random.default_rng(0)
    own, first, second = (np.ascontiguousarray(s, np.intp) for s in (target_speakers, *nontarget_pairs))
    draws: list[np.ndarray] = []
    while len(draws) < resamples:
        copies = np.bincount(random.integers(count, size=count), minlength=count).astype(np.float64)
        target_weights, nontarget_weights = copies.take(own), copies.take(first)
        nontarget_weights *= copies.take(second)
        if target_weights.any() and nontarget_weights.any():
            draws.append(ranking.measure(target_weights, nontarget_weights))
        activity.beat()
    return np.array(draws)


def _named(values: list[Any], costs: Sequence[Cost]) -> dict[str, Any]:
    eer, cllr, min_cllr, *rest = values
    least, actual = rest[: len(costs)], rest[len(costs) :]
    return {
        "eer": eer,
        "min_dcf": least[0],
        "act_dcf": actual[0],
        "cllr": cllr,
        "min_cllr": min_cllr,
        "costs": [
            vars(cost) | {"min_dcf": low, "act_dcf": real}
            for cost, low, real in zip(costs, least, actual, strict=True)
        ],
    }


def format_metrics(result: dict[str, Any]) -> str:
    """The table that is printed without `--json`."""
    bounds = result["intervals"]

    def line(label: str, key: str, style: str = ".4f", cost: int | None = None) -> str:
        def pick(values: dict[str, Any]) -> Any:
            return values[key] if cost is None else values["costs"][cost][key]

        interval = "   {:{style}} to {:{style}}".format(*pick(bounds), style=style) if bounds else ""
        return f"{label:<20}{pick(result):>8{style}}{interval}"

    lines = [line("EER", "eer", ".2%")]
    for number, cost in enumerate(result["costs"]):
        for label, key in ("minDCF", "min_dcf"), ("actDCF", "act_dcf"):
            lines.append(line(f"{label} (p={cost['p_target']:g})", key, cost=number))
    lines += [line("Cllr", "cllr"), line("minCllr", "min_cllr")]
    summary = f"{result['targets']:,} target and {result['nontargets']:,} nontarget trials"
    if bounds:
        summary += f"; {bounds['level']:.0%} intervals from resampling {bounds['speakers']:,} speakers"
    return "\n".join([*lines, summary])

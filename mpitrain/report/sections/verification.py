"""The results of `mpitrain eval`: metrics, DET curves and score histograms."""

import shlex

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from mpitrain.report.charts import chart
from mpitrain.report.markup import Html, figure, grid, join, legend, note, swatch, table, tag
from mpitrain.report.runs import Run
from mpitrain.report.style import MUTED
from mpitrain.scoring.results import Evaluation

_TICKS = np.array([0.001, 0.01, 0.1, 0.5, 2, 5, 10, 20, 40, 60, 80, 95]) / 100
_DASHES = [(1, 0), (3, 1.5), (1, 1.2), (4, 1.2, 1, 1.2), (7, 2)]
_NONTARGET = "#8793a1"

Result = tuple[Run, Evaluation]


def det_points(targets: np.ndarray, nontargets: np.ndarray, most: int = 300) -> tuple[np.ndarray, np.ndarray]:
    """(P_fa, P_miss) from sorted scores, at thresholds that are spread evenly along the DET curve's axes."""
    shares = np.geomspace(1e-7, 0.5, most // 2)
    shares = np.r_[shares, 1 - shares]
    thresholds = np.unique(np.concatenate([s[(shares * len(s)).astype(int)] for s in (targets, nontargets)]))
    thresholds = np.r_[thresholds, np.inf]
    false_alarms = 1 - np.searchsorted(nontargets, thresholds) / len(nontargets)
    return np.asarray(false_alarms), np.asarray(np.searchsorted(targets, thresholds) / len(targets))


def _det(data: str, results: list[Result]) -> Html:
    methods = list(dict.fromkeys(result.name for _, result in results))
    dashes = {method: _DASHES[number % len(_DASHES)] for number, method in enumerate(methods)}
    eers = [result.metrics["eer"] for _, result in results]
    low = _TICKS[max(np.searchsorted(_TICKS, min(min(eers) / 20, 0.005), "right") - 1, 0)]
    high = _TICKS[min(np.searchsorted(_TICKS, max(max(eers) * 3, 0.4)), len(_TICKS) - 1)]

    def draw(axes: Axes) -> None:
        limits = ndtri(low), ndtri(high)
        axes.plot(limits, limits, color=MUTED, linewidth=0.5)
        for run, result in results:
            x, y = (ndtri(np.clip(p, 1e-9, 1 - 1e-9)) for p in det_points(result.targets, result.nontargets))
            axes.plot(x, y, color=run.colour, dashes=dashes[result.name])
            axes.plot(*[ndtri(np.clip(result.metrics["eer"], low, high))] * 2, "o", color=run.colour, ms=4)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_ticks(ndtri(_TICKS), [f"{tick * 100:g}" for tick in _TICKS])
        axes.set(xlim=limits, ylim=limits, xlabel="false alarms (%)", ylabel="misses (%)")

    def entry(run: Run, result: Evaluation) -> Html:
        pattern = " ".join(str(2 * length) for length in dashes[result.name])
        line = tag("path", d="M0 4H28", stroke=run.colour, stroke_width="2", stroke_dasharray=pattern)
        return tag("span", tag("svg", line, class_="stroke"), f"{run.name}, {_method(result)}")

    return figure("DET curve", data, chart(draw, 3.6), legend(entry(*result) for result in results))


def _method(result: Evaluation) -> str:
    return result.name.removeprefix(f"{result.data}-")


def _histogram(run: Run, result: Evaluation) -> Html:
    classes = {"nontarget": (result.nontargets, _NONTARGET), "target": (result.targets, run.colour)}
    ends = [end for scores, _ in classes.values() for end in np.quantile(scores, [0.001, 0.999])]
    edges = np.histogram_bin_edges([], 50, (min(ends), max(ends)))

    def draw(axes: Axes) -> None:
        for scores, colour in classes.values():
            shares = 100 * np.histogram(scores, edges)[0] / len(scores)
            axes.stairs(shares, edges, fill=True, color=colour, alpha=0.35)
            axes.stairs(shares, edges, color=colour)
        axes.locator_params("x", nbins=6)
        axes.set(xlabel="score", ylabel="share of the class (%)")

    entries = (swatch(colour, f"{len(scores):,} {name} trials") for name, (scores, colour) in classes.items())
    return figure("Scores", f"{run.name}, {result.name}", chart(draw), legend(entries))


def _row(run: Run, result: Evaluation) -> list[str]:
    metrics, interval = result.metrics, "–"
    if bounds := metrics.get("intervals"):
        interval = "{:.2%} to {:.2%}".format(*bounds["eer"])
    prior = f"{metrics['costs'][0]['p_target']:g}" if metrics.get("costs") else "–"
    costs = (f"{metrics[key]:.3f}" for key in ("min_dcf", "act_dcf", "cllr"))
    return [run.label, result.data, _method(result), f"{metrics['eer']:.2%}", interval, prior, *costs]


def section(runs: list[Run]) -> Html:
    results = [(run, result) for run in runs for result in run.evaluations]
    parts = []
    if results:
        header = ("run", "data", "method", "EER", "95% interval", "target prior", "minDCF", "actDCF", "Cllr")
        parts.append(table(header, (_row(*result) for result in results), numbers_from=3))
    for data in dict.fromkeys(result.data for _, result in results):
        on_data = [(run, result) for run, result in results if result.data == data]
        parts.append(grid([_det(data, on_data), *(_histogram(*result) for result in on_data)]))
    for run in runs:
        if not run.evaluations:
            path = f"./{run.path}" if str(run.path).startswith("-") else str(run.path)
            command = tag("code", f"mpitrain eval {shlex.quote(path)} DATA")
            parts.append(note(command, f" adds {run.name}'s DET curve, score histograms and embedding map."))
    return join(parts)

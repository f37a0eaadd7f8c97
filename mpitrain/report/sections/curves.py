"""The numbers of metrics.jsonl against the step."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from mpitrain.report.charts import chart
from mpitrain.report.markup import Html, figure, grid, join, legend, note
from mpitrain.report.runs import Run, Series

POINTS, SMOOTH_POINTS = 400, 50


class Curve(NamedTuple):
    title: str
    event: str
    key: str
    percent: bool = False
    smooth: bool = False


CURVES = [
    Curve("Dev loss", "check", "loss"),
    Curve("Dev accuracy", "check", "accuracy", percent=True),
    Curve("Dev EER", "check", "eer", percent=True),
    Curve("Learning rate", "step", "lr"),
    Curve("Gradient norm", "step", "grad_norm", smooth=True),
    Curve("Seconds per step", "step", "seconds", smooth=True),
]


def in_bins(series: Series, count: int) -> Series:
    """The means of at most `count` groups of consecutive points."""
    if len(series.steps) <= count:
        return series
    edges = np.linspace(0, len(series.steps), count + 1).astype(int)
    return Series(*(np.add.reduceat(column, edges[:-1]) / np.diff(edges) for column in series))


def plot_series(axes: Axes, series: Series, colour: str, unit: str = "step") -> None:
    """A line, with markers if it has few points."""
    axes.plot(*series, color=colour, marker="o" if len(series.steps) <= 25 else "", markersize=3)
    axes.set_xlabel(unit)


def _training_losses(runs: list[Run]) -> list[Curve]:
    """The total, and each head's `loss_NAME`."""
    keys = {key for run in runs for event, key in run.series if event == "step" and key.startswith("loss_")}
    titles = {key: f"Training {key.removeprefix('loss_').replace('dplda', 'DPLDA')} loss" for key in keys}
    titles["loss"] = "Training loss"
    return [Curve(title, "step", key, smooth=True) for key, title in sorted(titles.items())]


def _figure(curve: Curve, lines: list[tuple[str, Series]]) -> Html:
    # A compilation or a first gradient can be a hundred times the rest, and would flatten the curve.
    highest = max(float(series.values.max()) for _, series in lines)
    usual = max(float(np.quantile(series.values, 0.9, method="lower")) for _, series in lines)
    top = 3 * usual if curve.smooth and 0 < 5 * usual < highest else None

    def draw(axes: Axes) -> None:
        for colour, series in lines:
            if curve.smooth and len(series.steps) > SMOOTH_POINTS:
                axes.plot(*in_bins(series, POINTS), color=colour, alpha=0.25, linewidth=0.7)
            plot_series(axes, in_bins(series, SMOOTH_POINTS if curve.smooth else POINTS), colour)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_ylim(min(0.0, *(series.values.min() for _, series in lines)), top)
        if curve.percent:
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0 if highest > 0.05 else 1))

    return figure(curve.title, f"(peak of {highest:.3g} cut off)" if top else "", chart(draw))


def figures(curves: list[Curve], runs: list[Run]) -> list[Html]:
    """A chart for each curve that some run has, with a line for each such run."""
    found = []
    for curve in curves:
        key = curve.event, curve.key
        lines = [(run.colour, run.series[key]) for run in runs if key in run.series]
        if any(series.values.any() for _, series in lines) or (lines and curve.percent):
            found.append(_figure(curve, lines))
    return found


def section(runs: list[Run]) -> Html:
    if not (charts := figures(_training_losses(runs) + CURVES, runs)):
        return note("No step has been logged yet.")
    parts = [legend(run.label for run in runs), grid(charts)]
    if not any(run.events["check"] for run in runs):
        parts.append(note("There is no dev check to show. Set data.dev for dev loss, accuracy and EER."))
    return join(parts)

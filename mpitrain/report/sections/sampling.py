"""Importance sampling: the three variances, the effective sample size and the age of the scores."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from mpitrain.report.charts import chart
from mpitrain.report.markup import Html, figure, grid, join, legend, note, swatch
from mpitrain.report.runs import Run
from mpitrain.report.sections.curves import POINTS, Curve, figures, in_bins, plot_series
from mpitrain.report.style import INK

CURVES = [
    Curve("Effective sample size", "step", "effective_sample_size", percent=True),
    Curve("Mean age of the scores, in steps", "step", "score_age"),
    Curve("Utterances with a fresh score", "scores", "fresh_share", percent=True),
]
KINDS = ("uniform", "in_use", "ideal")


def late_saving(run: Run) -> float | None:
    """How much less variance than uniform the proposal in use had: the mean over the run's second half."""
    uniform, in_use = (run.series["scores", f"variance_{kind}"] for kind in KINDS[:2])
    late = (uniform.steps > uniform.steps[-1] / 2) & (uniform.values > 0)
    if not late.any() or not np.array_equal(uniform.steps, in_use.steps):
        return None
    return float(1 - np.mean(in_use.values[late] / uniform.values[late]))


def _variances(run: Run) -> Html:
    colours = dict(zip(KINDS, (INK, run.colour, "#b8c0ca"), strict=True))

    def draw(axes: Axes) -> None:
        for kind, colour in colours.items():
            plot_series(axes, in_bins(run.series["scores", f"variance_{kind}"], POINTS), colour)
        axes.set_xlim(left=0)
        # The first variances are tens of times the last.
        if run.series["scores", "variance_ideal"].values.min() > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())

    saving = late_saving(run)
    detail = "" if saving is None else f" (in use: {1 - saving:.0%} of uniform in the second half)"
    names = legend(swatch(colour, kind.replace("_", " ")) for kind, colour in colours.items())
    return figure("Variance of the gradient", run.name + detail, chart(draw), names)


def section(runs: list[Run]) -> Html | None:
    if not (runs := [run for run in runs if ("step", "effective_sample_size") in run.series]):
        return None
    measured = [run for run in runs if all(("scores", f"variance_{kind}") in run.series for kind in KINDS)]
    return join([
        note("Each variance is that of one weighted draw, from new scores and the rates then in use."),
        legend(run.label for run in runs),
        grid([*map(_variances, measured), *figures(CURVES, runs)]),
    ])  # fmt: skip

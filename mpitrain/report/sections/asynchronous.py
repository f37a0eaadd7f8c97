"""Runs of a parameter server, beside any others: the dev loss by updates, by time and by bytes."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from mpitrain.device.memory import format_size
from mpitrain.report.charts import chart
from mpitrain.report.markup import Html, figure, grid, join, legend, note, table
from mpitrain.report.runs import Run, Series
from mpitrain.report.sections.curves import SMOOTH_POINTS, Curve, figures, in_bins, plot_series

_HEADER = ("run", "rule", "time", "workers", "updates", "seconds", "mean staleness", "moved", "saved")


def _is_simulated(run: Run) -> bool:
    return ("step", "simulated_seconds") in run.series


def _elapsed(run: Run) -> Series | None:
    seconds = run.series.get(("step", "simulated_seconds" if _is_simulated(run) else "seconds"))
    return seconds and Series(seconds.steps, np.cumsum(seconds.values))


AXES: dict[str, Callable[[Run], Series | None]] = {
    "updates": lambda run: run.series.get(("step", "step")),
    "real seconds": lambda run: None if _is_simulated(run) else _elapsed(run),
    "simulated seconds": lambda run: _elapsed(run) if _is_simulated(run) else None,
    "bytes moved": lambda run: run.series.get(("step", "bytes_moved")),
}
"""How far a run had come by each step. Real and simulated time never share a chart."""


def loss_by(run: Run, axis: str, event: str) -> Series | None:
    """The loss of the dev checks or of the steps, with its steps turned into the axis's unit."""
    reached, loss = AXES[axis](run), run.series.get((event, "loss"))
    if reached is None or loss is None:
        return None
    if event == "step":
        loss = in_bins(loss, SMOOTH_POINTS)
    return Series(np.interp(loss.steps, *reached, left=0), loss.values)


def _overlay(runs: list[Run], axis: str, event: str) -> Html | None:
    lines = [(run.colour, series) for run in runs if (series := loss_by(run, axis, event))]

    def draw(axes: Axes) -> None:
        for colour, series in lines:
            plot_series(axes, series, colour, axis)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if axis in ("updates", "bytes moved"):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        # A run that diverges must not flatten the others.
        usual = float(np.median(np.concatenate([series.values for _, series in lines])))
        axes.set_ylim(0, min(axes.get_ylim()[1], 4 * usual) or None)

    title = f"{'Dev' if event == 'check' else 'Training'} loss by {axis}"
    return figure(title, "", chart(draw)) if lines else None


def _row(run: Run) -> list[str]:
    elapsed, staleness = _elapsed(run), run.series.get(("step", "staleness"))
    return [
        run.label,
        run.config.parallel.strategy if run.config else "–",
        "simulated" if _is_simulated(run) else "real",
        *(f"{run.last('step', key) or 0:,.0f}" for key in ("workers", "step")),
        f"{elapsed.values[-1]:,.1f}" if elapsed else "–",
        f"{staleness.values.mean():.1f}" if staleness else "–",
        *(format_size(run.last("step", key) or 0) for key in ("bytes_moved", "bytes_saved")),
    ]


def section(runs: list[Run]) -> Html | None:
    served = [run for run in runs if ("step", "bytes_moved") in run.series]
    if not served:
        return None
    event = "check" if any(("check", "loss") in run.series for run in served) else "step"
    charts = [overlay for axis in AXES if (overlay := _overlay(runs, axis, event))]
    charts += figures([Curve("Staleness", "step", "staleness", smooth=True)], served)
    remark = note("Time is that of the steps, without checks and checkpoints. Only a server counts bytes.")
    summary = table(_HEADER, map(_row, served), numbers_from=3)
    return join([summary, remark, legend(run.label for run in runs), grid(charts)])

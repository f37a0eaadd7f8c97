"""A row for each run."""

import numpy as np

from mpitrain.report.markup import Html, join, table, tag
from mpitrain.report.runs import Run
from mpitrain.text import plural

_HEADER = "run", "network", "state", "steps", "ranks", "step (s)", "dev loss", "dev accuracy", "dev EER"


def _shown(value: float | None, style: str) -> str:
    return "–" if value is None else format(value, style)


def _row(run: Run) -> list[str]:
    state = ["done" if (run.path / "done").exists() else "unfinished"]
    state += [
        plural(run.events[event], event) for event in ("skip", "rollback", "restore") if run.events[event]
    ]
    seconds = run.series.get(("step", "seconds"))
    return [
        run.label,
        run.config.model.name if run.config else "–",
        ", ".join(state),
        _shown(run.last("step", "step") or 0, ",.0f"),
        _shown(len(run.timing.ranks) if run.timing else None, "d"),
        _shown(float(np.median(seconds.values)) if seconds else None, ".3f"),
        _shown(run.last("check", "loss"), ".4f"),
        _shown(run.last("check", "accuracy"), ".1%"),
        _shown(run.last("check", "eer"), ".2%"),
    ]


def section(runs: list[Run]) -> Html:
    notes = (tag("p", text, class_="warning") for run in runs for text in run.notes)
    return join([table(_HEADER, map(_row, runs), numbers_from=3), *notes])

"""A row for each run, with its test results and the settings that set it apart."""

import numpy as np

from mpitrain.report.markup import Html, join, note, table, tag
from mpitrain.report.runs import Run
from mpitrain.report.sections.settings import config_values
from mpitrain.report.sections.verification import method_of
from mpitrain.text import plural

_HEADER = "run", "network", "state", "steps", "ranks", "step (s)", "dev loss", "dev accuracy", "dev EER"
_MOST_KEYS = 12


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


def _test_eer(run: Run, data: str) -> Html:
    results = (result for result in run.evaluations if result.data == data)
    lines = [tag("div", tag("small", method_of(own)), f" {own.metrics['eer']:.2%}") for own in results]
    return join(lines or "–")


def _differences(runs: list[Run]) -> list[Html]:
    configs = [(run, config_values(run.config)) for run in runs if run.config]
    first = configs[0][1] if configs else {}
    keys = [key for key in first if key != "run_dir" and any(own[key] != first[key] for _, own in configs)]
    if not keys:
        return [note("The runs have the same config.")] if len(configs) > 1 else []
    rows = ([key, *(own[key] for _, own in configs)] for key in keys[:_MOST_KEYS])
    more = [note(f"Config, below, has {len(keys) - _MOST_KEYS} more.")] if len(keys) > _MOST_KEYS else []
    return [table(["the runs differ in", *(run.label for run, _ in configs)], rows), *more]


def section(runs: list[Run]) -> Html:
    notes = (tag("p", text, class_="warning") for run in runs for text in run.notes)
    tests = dict.fromkeys(result.data for run in runs for result in run.evaluations)
    header = [*_HEADER, *(join(["test EER", tag("div", tag("small", data))]) for data in tests)]
    rows = ([*_row(run), *(_test_eer(run, data) for data in tests)] for run in runs)
    return join([table(header, rows, numbers_from=3), *_differences(runs), *notes])

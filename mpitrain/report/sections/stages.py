"""Time by stage and rank."""

from mpitrain.report.markup import Html, join, legend, note, swatch, tag
from mpitrain.report.runs import Run
from mpitrain.timing.record import Rank, Timing
from mpitrain.timing.tables import RANKS_LISTED, as_text, verdict

WAITING = "repeating-linear-gradient(135deg,#c5ccd5 0 2px,#f1f3f6 2px 5px)"
COLOURS = {
    "batch": "#c2417f",
    "sync": "#b5a642",
    "embed": "#3f8fc4",
    "gather": "#e6b34d",
    "loss": "#2a9d74",
    "scatter": "#f0cd85",
    "backward": "#1f5a8a",
    "reduce": "#e08a1e",
    "update": "#186a4c",
    "broadcast": "#c4560f",
    "check": "#8a6bbf",
    "checkpoint": "#5b3f8f",
    "waiting": WAITING,
}
OTHER = "#7c8794"


def pieces(rank: Rank) -> list[tuple[str, str, float]]:
    """(kind, stage, seconds per step) in the order of the step. They add up to the rank's whole time."""
    inside = {name: mean for name, mean in rank.means.items() if mean.parent == "step"}
    outside = {name: mean for name, mean in rank.means.items() if mean.parent is None and name != "step"}
    found = []
    for name, mean in (inside | outside).items():
        found += [("waiting", name, mean.waiting), (name, name, mean.work)]
    found.append(("other", "the rest of the step", rank.mean("step").wall - rank.mean(*inside).wall))
    return [piece for piece in found if piece[2] > 1e-9]


def _bars(timing: Timing, longest: float) -> Html:
    by_work = sorted(range(1, len(timing.ranks)), key=lambda number: -timing.ranks[number].own_work)
    cells = []
    for number in [0, *sorted(by_work[: RANKS_LISTED - 1])]:
        rank, spans = timing.ranks[number], []
        for kind, stage, seconds in pieces(rank):
            share, waits = seconds / longest, kind == "waiting"
            label = f"{stage} {seconds * 1000:.0f}" if share > 0.1 and not waits else ""
            title = f"{'waiting in ' if waits else ''}{stage}: {seconds * 1000:.1f} ms"
            style = f"width:{share:.3%};background:{COLOURS.get(kind, OTHER)}"
            spans.append(tag("span", label, title=title, style=style))
        where = rank.host if len(timing.roles) == 1 else f"{rank.role} on {rank.host}"
        cells += [
            tag("span", f"rank {number} ", tag("small", where)),
            tag("div", *spans, class_="bar"),
            tag("span", f"{rank.whole.wall * 1000:,.0f} ms", class_="number"),
        ]
    return tag("div", *cells, class_="bars")


def section(runs: list[Run]) -> Html:
    timed = [(run, run.timing) for run in runs if run.timing]
    if not timed:
        return note("No timing.json has been written yet.")
    ranks = [rank for _, timing in timed for rank in timing.ranks]
    longest = max(rank.whole.wall for rank in ranks) or 1.0
    kinds = {kind for rank in ranks for kind, _, _ in pieces(rank)}
    ordered = [kind for kind in COLOURS if kind in kinds] + sorted(kinds - COLOURS.keys())
    parts = [
        note("Mean milliseconds per step, with dev checks and checkpoints spread over the steps."),
        legend(swatch(COLOURS.get(kind, OTHER), kind) for kind in ordered),
    ]
    for run, timing in timed:
        parts += [tag("h3", run.label), _bars(timing, longest)]
        if len(timing.ranks) > RANKS_LISTED:
            parts.append(note(f"Rank 0 and the slowest of {len(timing.ranks)} ranks."))
        parts += [tag("p", line) for line in verdict(timing)]
        parts.append(tag("details", tag("summary", "All timers"), tag("pre", as_text(timing))))
    return join(parts)

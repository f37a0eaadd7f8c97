"""matplotlib charts as inline SVG.

Legends and captions are HTML, so that no name from the data passes through matplotlib's fonts or mathtext.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpitrain.report.markup import Html
from mpitrain.report.style import MUTED, RULE

_SETTINGS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mpitrain",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0ca",
    "axes.labelcolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.6,
}


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """A new figure. The user's own matplotlibrc has no say."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


def chart(draw: Callable[[Axes], None], height: float = 2.5) -> Html:
    """Call `draw` on new axes."""
    svg = io.StringIO()
    with drawing(4.0, height) as figure:
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = svg.getvalue()
    # Within a page, the style sheet and the groups' ids would reach the other charts.
    text = re.sub(
        r'<style.*?</style>| xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", text[text.index("<svg") :]
    )
    text = re.sub(r"font-family: [^;\"]*", "font-family: inherit", text)
    return Html(re.sub(r"\s*\n\s*", " ", text).replace("<svg", '<svg role="img" stroke-linejoin="round"', 1))

"""Pieces of HTML. A plain string is always text; only `Html` is taken as markup."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup that is safe as it is."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(name: str, /, *children: str, **attributes: str) -> Html:
    """`class_` stands for `class`, and `stroke_width` for `stroke-width`."""
    pairs = (f' {key.strip("_").replace("_", "-")}="{escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{''.join(pairs)}>{join(children)}</{name}>")


def note(*parts: str) -> Html:
    return tag("p", *parts, class_="note")


def swatch(background: str, label: str) -> Html:
    return tag("span", tag("span", class_="swatch", style=f"background:{background}"), tag("bdi", label))


def legend(entries: Iterable[Html]) -> Html:
    return tag("div", *entries, class_="legend")


def figure(caption: str, detail: str, *content: Html) -> Html:
    return tag("figure", tag("figcaption", caption, " ", tag("small", detail)), *content)


def grid(figures: Iterable[Html]) -> Html:
    return tag("div", *figures, class_="grid")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> Html:
    """Columns from `numbers_from` on are flush right."""

    def line(kind: str, cells: Sequence[str]) -> Html:
        first = len(cells) if numbers_from is None else numbers_from
        words = (tag(kind, cell) for cell in cells[:first])
        return tag("tr", *words, *(tag(kind, cell, class_="number") for cell in cells[first:]))

    return tag("div", tag("table", line("th", header), *(line("td", row) for row in rows)), class_="scroll")

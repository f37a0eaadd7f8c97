"""The look of the report."""

import colorsys

INK, MUTED, RULE = "#1f2933", "#5f6b7a", "#e3e7ec"

# The first five are Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#9aa417")


def colour(number: int) -> str:
    if number < len(_COLOURS):
        return _COLOURS[number]
    parts = colorsys.hls_to_rgb(number * 0.381966 % 1, (0.3, 0.45, 0.62)[number % 3], 0.6)
    return "#" + "".join(f"{round(part * 255):02x}" for part in parts)


CSS = (
    f":root {{ --ink: {INK}; --muted: {MUTED}; --rule: {RULE}; color-scheme: light; }}"
    """
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1240px; padding: 28px 24px 60px; color: var(--ink); background: #fff;
  font: 14px/1.5 system-ui, -apple-system, "Segoe UI", sans-serif; overflow-wrap: anywhere;
  print-color-adjust: exact; }
h1 { font-size: 24px; margin: 0; }
h2 { font-size: 18px; margin: 36px 0 12px; padding-top: 14px; border-top: 1px solid var(--rule); }
h3, figcaption { font-size: 14px; font-weight: 600; margin: 0 0 4px; }
h3 { margin-top: 22px; }
nav { margin-top: 6px; display: flex; flex-wrap: wrap; gap: 2px 18px; }
a { color: #0064a0; text-decoration: none; }
p { margin: 8px 0; }
.note, small { color: var(--muted); font-weight: 400; }
.warning { background: #fff4e0; padding: 6px 10px; border-radius: 4px; white-space: pre-line; }
code, pre { font: 12.5px/1.45 ui-monospace, Menlo, Consolas, monospace; background: #f4f6f8;
  border-radius: 4px; }
code { padding: 2px 5px; }
pre { padding: 12px; overflow-x: auto; }
summary { cursor: pointer; color: var(--muted); margin: 8px 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 22px 5px 6px; border-bottom: 1px solid var(--rule); text-align: left;
  overflow-wrap: normal; }
th { color: var(--muted); font-weight: 600; white-space: nowrap; }
.number { text-align: right; white-space: nowrap; }
mark { background: #ffe9a8; color: inherit; padding: 1px 4px; margin: 0 -4px; border-radius: 3px; }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr));
  gap: 20px 28px; margin: 14px 0; }
figure { margin: 0; break-inside: avoid; }
figure > svg { width: 100%; height: auto; display: block; }
.map { border: 1px solid var(--rule); border-radius: 4px; }
.legend { display: flex; flex-wrap: wrap; gap: 1px 14px; margin: 6px 0; font-size: 12.5px; }
.swatch { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 6px; }
.stroke { width: 28px; height: 8px; margin-right: 6px; }
.bars { display: grid; grid-template-columns: fit-content(30%) 1fr max-content; gap: 4px 12px;
  align-items: center; font-size: 12.5px; }
.bar { display: flex; height: 22px; }
.bar span { color: #fff; font-size: 11px; line-height: 22px; text-align: center; overflow: hidden;
  white-space: nowrap; }
"""
)

"""Draws rows of the results as an SVG: for each, ReplayMesh's bar above its peer's."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from benchmarks.report import Result, figure, number

WIDTH = 900
BARS_LEFT = 275
LONGEST_BAR = 380
BAR_HEIGHT = 17
ROW_HEIGHT = 50
TOP = 50
OURS_COLOUR = "#0b6bcb"
PEER_COLOUR = "#a3abb5"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _row(entry: Result, top: int) -> list[str]:
    peer = entry["against"]
    bars = [("ReplayMesh", entry["ours"], OURS_COLOUR), (peer["name"], peer, PEER_COLOUR)]
    scale = LONGEST_BAR / max(side["median"] for _, side, _ in bars)
    middle = top + BAR_HEIGHT + 5
    shapes = [
        _text(BARS_LEFT - 12, middle, entry["name"], 'text-anchor="end"'),
        _text(
            WIDTH - 16,
            middle,
            f"{number(entry['ratio'])}x",
            f'text-anchor="end" font-size="17" font-weight="bold" fill="{OURS_COLOUR}"',
        ),
    ]
    for index, (name, side, colour) in enumerate(bars):
        y, length = top + index * (BAR_HEIGHT + 2), side["median"] * scale
        shapes += [
            f'<rect x="{BARS_LEFT}" y="{y}" width="{length:.1f}" height="{BAR_HEIGHT}"'
            f' fill="{colour}"/>',
            _text(BARS_LEFT + length + 6, y + 13, f"{name} {figure(side['median'], 'rate')}"),
        ]
    return shapes


def draw(entries: Sequence[Result]) -> str:
    height = TOP + ROW_HEIGHT * len(entries)
    title = "Items or turns a second, in one run. Each pair of bars has its own scale."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#ffffff"/>',  # For dark pages.
        _text(16, 28, title, 'font-size="15"'),
        *(shape for i, entry in enumerate(entries) for shape in _row(entry, TOP + i * ROW_HEIGHT)),
        "</svg>\n",
    ]
    return "\n".join(lines)

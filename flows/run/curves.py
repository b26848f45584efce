"""Small learning curves as SVG. Importing matplotlib would add half a second to every run."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import TypeAlias

Curve: TypeAlias = Sequence[tuple[int, float]]  # step, value

COLUMNS, WIDTH, HEIGHT = 2, 300, 170
LEFT, RIGHT, TOP, BOTTOM = 58, 285, 30, 142
MAX_POINTS = 150
COLOURS = ("#4c78a8", "#f58518", "#54a24b", "#e45756", "#b279a2", "#72b7b2", "#9d755d")


def draw_curves(panels: Mapping[str, Sequence[Curve]]) -> str:
    width = WIDTH * min(len(panels), COLUMNS)
    height = HEIGHT * math.ceil(len(panels) / COLUMNS)
    drawn = (
        f'<g transform="translate({WIDTH * (i % COLUMNS)} {HEIGHT * (i // COLUMNS)})">'
        f"{_panel(title, curves)}</g>"
        for i, (title, curves) in enumerate(panels.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#333">'
        f'<rect width="100%" height="100%" rx="6" fill="white"/>{"".join(drawn)}</svg>'
    )


def _panel(title: str, curves: Sequence[Curve]) -> str:
    curves = [[point for point in curve if math.isfinite(point[1])] for curve in curves]
    values = [value for curve in curves for _, value in curve] or [0.0]
    low, high = min(values), max(values)
    last = max((step for curve in curves for step, _ in curve), default=0)

    def place(step: int, value: float) -> str:
        height = (value - low) / (high - low) if high > low else 0.5
        x = LEFT + (RIGHT - LEFT) * step / max(last, 1)
        return f"{x:.1f},{BOTTOM - (BOTTOM - TOP) * height:.1f}"

    def text(x: float, y: float, words: str, anchor: str = "end") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<g font-weight="bold">{text(LEFT, TOP - 12, title[:40], "start")}</g>',
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#aaa"/>',
        text(LEFT - 5, TOP + 4, _tick(high)),
        text(LEFT - 5, BOTTOM, _tick(low)),
        text(LEFT, BOTTOM + 15, "0", "start"),
        text(RIGHT, BOTTOM + 15, f"step {last:,}"),
    ]
    for i, curve in enumerate(curves):
        thinned = [*curve[:: len(curve) // MAX_POINTS + 1], *curve[-1:]]
        parts.append(
            f'<polyline points="{" ".join(place(*point) for point in thinned)}" fill="none" '
            f'stroke="{COLOURS[i % len(COLOURS)]}" stroke-width="1.5"/>'
        )
    return "".join(parts)


def _tick(value: float) -> str:
    """Short enough for the margin."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"

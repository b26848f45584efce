"""The report's pictures, each as a `data:` URI. Names in them are drawn as they were typed."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

Curve = tuple[Sequence[float], Sequence[float]]
BLUE, GREY = "#2563a8", "#8a929c"
COLOURS = [BLUE, "#d9730d", "#1d8a63", "#b8467f", "#6f56b3", "#8a6d1f", "#2a9bb5", "#c23b32"]
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff2",
    "legend.frameon": False,
}
LONGEST_FILM_SECONDS = 12


class Chart:
    axes: Axes
    uri: str


@contextmanager
def _chart(x: str, y: str, size: tuple[float, float] = (3.6, 2.5)) -> Iterator[Chart]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure, chart, svg = Figure(size, layout="constrained"), Chart(), io.BytesIO()
        chart.axes = figure.add_subplot(xlabel=x, ylabel=y)
        yield chart
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    chart.uri = _data_uri("image/svg+xml", svg.getvalue())


def scores(entries: Sequence[Mapping[str, Any]]) -> str:
    """Each mean with its interval, and a mark for each seed."""
    with _chart("mean return", "", (9.5, 0.7 + 0.3 * len(entries))) as chart:
        axes = chart.axes
        for row, entry in enumerate(entries):
            seeds = [model["mean_return"] for model in entry["models"]]
            axes.plot(entry["interval"] or [], [row] * len(entry["interval"] or []), color=BLUE)
            axes.plot(seeds, [row] * len(seeds), "|", color=GREY, markersize=11)
            axes.plot(entry["mean_return"], row, "o", color=BLUE)
        axes.set_yticks(range(len(entries)), [_short(entry["name"], 70) for entry in entries])
        axes.set_ylim(len(entries) - 0.5, -0.5)
    return chart.uri


def curves(lines: Mapping[str, Sequence[Curve]], x: str, y: str) -> str:
    """A colour for each name, and a line for each of its seeds."""
    with _chart(x, y) as chart:
        handles = []
        for (_, seeds), colour in zip(lines.items(), COLOURS, strict=False):
            for steps, values in seeds:
                marker = "." if len(steps) < 15 else None
                line = chart.axes.plot(
                    steps, values, color=colour, lw=1.2, alpha=0.8, marker=marker
                )
            handles.append(line[0])  # type: ignore[possibly-undefined]
        chart.axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        chart.axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if any(lines):
            names = [_short(name, 60) for name in lines]
            place = {"loc": "upper left", "bbox_to_anchor": (0, -0.24), "fontsize": 8}
            chart.axes.legend(handles, names, **place).set_in_layout(True)
            chart.axes.figure.set_figheight(2.7 + 0.18 * len(names))  # type: ignore[attr-defined]
    return chart.uri


def spread(returns: np.ndarray) -> str:
    with _chart("return", "episodes") as chart:
        # Returns that differ only by rounding cannot be cut into bins.
        pad = max(0.5, 1e-6 * abs(returns).max()) * (np.ptp(returns) <= 1e-9 * abs(returns).max())
        chart.axes.hist(returns, 30, range=(returns.min() - pad, returns.max() + pad), color=BLUE)
        chart.axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart.uri


def obedience(asked: Sequence[float], achieved: np.ndarray, seen: tuple[float, float]) -> str:
    """`achieved` is [targets, episodes], and `seen` the range of the demos' returns."""
    with _chart("return asked for", "return achieved") as chart:
        axes = chart.axes
        axes.axvspan(*seen, color="#eef3f9", label="in the demos", zorder=0)
        axes.plot(asked, asked, "--", color=GREY, lw=1, label="as asked")
        axes.plot(np.repeat(asked, achieved.shape[1]), achieved.ravel(), ".", c=BLUE, alpha=0.25)
        axes.plot(asked, achieved.mean(1), "o-", color=BLUE, label="mean")
        axes.legend(fontsize=8)
    return chart.uri


def animation(frames: Sequence[Image.Image], seconds_per_frame: float) -> str:
    """In real time, unless that would take long."""
    seconds = max(0.02, min(seconds_per_frame, LONGEST_FILM_SECONDS / len(frames)))
    durations = [round(1000 * seconds)] * (len(frames) - 1) + [1000]  # rest on the ending
    webp = io.BytesIO()
    frames[0].save(
        webp, "WEBP", save_all=True, append_images=frames[1:], duration=durations, loop=0, method=0
    )
    return _data_uri("image/webp", webp.getvalue())


def _short(name: str, most: int) -> str:
    name = "".join(c if c.isprintable() else " " for c in name)  # XML forbids control characters
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def _data_uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"

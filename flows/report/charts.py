"""The report's images, each as a `data:` URI. Names in them are drawn as they were typed."""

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

from ..compare.comparison_tables import Mean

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
    axes: Axes  # the first of `panels`
    panels: list[Axes]
    uri: str


@contextmanager
def _chart(
    x: str, y: str, size: tuple[float, float] = (3.6, 2.5), panels: int = 1
) -> Iterator[Chart]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure, chart, svg = Figure(size, layout="constrained"), Chart(), io.BytesIO()
        chart.panels = list(figure.subplots(panels, sharex=True, squeeze=False)[:, 0])
        chart.axes = chart.panels[0]
        chart.axes.set_ylabel(_short(y, 40))
        chart.panels[-1].set_xlabel(_short(x, 50))
        yield chart
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    chart.uri = _data_uri("image/svg+xml", svg.getvalue())


def means(entries: Sequence[Mean], measure: str, narrow: bool) -> str:
    """Each mean with its interval, and a mark for each seed. If `narrow`, names go above them."""
    size = (3.6, 0.7 + 0.45 * len(entries)) if narrow else (9.5, 0.7 + 0.3 * len(entries))
    with _chart(measure, "", size) as chart:
        axes, names = chart.axes, [_short(name, 44 if narrow else 70) for name, *_ in entries]
        for row, (_, mean, interval, seeds) in enumerate(entries):
            axes.plot(interval, [row] * len(interval), color=BLUE)
            axes.plot(seeds, [row] * len(seeds), "|", color=GREY, markersize=11)
            axes.plot(mean, row, "o", color=BLUE)
            if narrow:
                axes.text(0.015, row - 0.26, names[row], transform=axes.get_yaxis_transform())
        axes.set_yticks(range(len(entries)), [""] * len(names) if narrow else names)
        axes.set_ylim(len(entries) - 0.5, -0.7 if narrow else -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(5 if narrow else 10))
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


def histogram(returns: np.ndarray) -> str:
    with _chart("return", "episodes") as chart:
        # Returns that differ only by rounding cannot be cut into bins.
        size = abs(returns).max()
        pad = max(0.5, 1e-6 * size) if np.ptp(returns) <= 1e-9 * size else 0
        chart.axes.hist(returns, 30, range=(returns.min() - pad, returns.max() + pad), color=BLUE)
        chart.axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart.uri


def target_vs_achieved(
    targets: Sequence[float], achieved: np.ndarray, logged: tuple[float, float]
) -> str:
    """`achieved` is [targets, episodes], and `logged` the range of the datasets' returns."""
    with _chart("target return", "return achieved") as chart:
        axes = chart.axes
        axes.axvspan(*logged, color="#eef3f9", label="in the data", zorder=0)
        axes.plot(targets, targets, "--", color=GREY, lw=1, label="on target")
        axes.plot(np.repeat(targets, achieved.shape[1]), achieved.ravel(), ".", c=BLUE, alpha=0.25)
        axes.plot(targets, achieved.mean(1), "o-", color=BLUE, label="mean")
        axes.legend(fontsize=8)
    return chart.uri


def tracks(names: Sequence[str], demonstrated: np.ndarray, predicted: np.ndarray) -> str:
    """A panel for each part of a continuous action. Both arrays are [steps, parts]."""
    with _chart("step", "", (3.6, 0.9 + 1.1 * len(names)), len(names)) as chart:
        marker = "." if len(predicted) < 15 else None
        for part, (axes, name) in enumerate(zip(chart.panels, names, strict=True)):
            axes.plot(demonstrated[:, part], c=GREY, lw=2, marker=marker, label="demonstrated")
            axes.plot(predicted[:, part], c=BLUE, lw=1, marker=marker, label="predicted")
            axes.set_ylabel(_short(name, 18))
        chart.axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        chart.axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=8)
    return chart.uri


def confusion(options: Sequence[str], counts: np.ndarray) -> str:
    """`counts` is [demonstrated, predicted]. A row's shades are its shares."""
    with _chart("predicted", "demonstrated", (3.6, 3.0)) as chart:
        axes, shares = chart.axes, counts / np.maximum(counts.sum(1, keepdims=True), 1)
        edges = np.arange(len(options) + 1) - 0.5
        axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count or ""), ha="center", va="center", c=colour, size=8)
        labels = [_short(option, 14) for option in options]
        axes.set_xticks(range(len(labels)), labels, rotation=90 if len("".join(labels)) > 30 else 0)
        axes.set_yticks(range(len(labels)), labels)
        axes.invert_yaxis()
        axes.grid(False)
    return chart.uri


def graph(edges: Mapping[tuple[str, str], str], order: Sequence[str]) -> str:
    """Nodes go down the diagonal, so that no edge crosses one. `edges` holds their labels."""
    with _chart("", "", (1.0 + 0.8 * len(order), 0.3 + 0.4 * len(order))) as chart:
        axes, box = chart.axes, {"boxstyle": "round", "fc": "#eef3f9", "ec": BLUE}
        for i, name in enumerate(order):
            axes.text(i - 0.1, i, _short(name, 40), va="center", bbox=box)
        for (source, target), label in edges.items():
            i, j = order.index(source), order.index(target)
            axes.plot([i, i, j - 0.2], [i, j, j], ">-", color=GREY, lw=1, ms=4, markevery=[2])
            axes.text(i + 0.05, j - 0.08, label, size=8)
        axes.set(xlim=(-0.3, len(order)), ylim=(len(order) - 0.5, -0.5))
        axes.axis("off")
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

"""Images for the report and a run's page, as `data:` URIs. Names are drawn as they were typed."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

P = ParamSpec("P")
Curve = Sequence[tuple[int, float]]  # step, value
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


def _as_svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    """Draws in our style, whatever the user's own is, and gives the figure's URI."""

    def drawn(*arguments: P.args, **keywords: P.kwargs) -> str:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            figure, svg = draw(*arguments, **keywords), io.BytesIO()
            figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
        return _data_uri("image/svg+xml", svg.getvalue())

    return drawn


def _figure(x: str, y: str, size: tuple[float, float] = (3.6, 2.5)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(xlabel=_short(x, 50), ylabel=_short(y, 40))


@_as_svg
def means(entries: Sequence[Mapping[str, Any]], narrow: bool) -> Figure:
    """A comparison's entries, with a mark for each seed. If `narrow`, names go above them."""
    size = (3.6, 0.7 + 0.45 * len(entries)) if narrow else (9.5, 0.7 + 0.3 * len(entries))
    measure = entries[0].get("score_name")
    figure, axes = _figure(f"mean {measure}" if measure else "estimated return", "", size)
    names = [_short(entry["name"], 44 if narrow else 70) for entry in entries]
    for row, entry in enumerate(entries):
        if measure:
            mean, interval = entry["mean_score"], entry["score_interval"] or []
        else:  # matplotlib leaves out the ends that are None
            mean, interval = entry["value"], [entry["low"], entry["high"]]
        seeds = [model["mean_score"] for model in entry.get("models", ())]
        axes.plot(interval, [row] * len(interval), color=BLUE)
        axes.plot(seeds, [row] * len(seeds), "|", color=GREY, markersize=11)
        axes.plot(mean, row, "o", color=BLUE)
        if narrow:
            axes.text(0.015, row - 0.26, names[row], transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(entries)), [""] * len(names) if narrow else names)
    axes.set_ylim(len(entries) - 0.5, -0.7 if narrow else -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5 if narrow else 10))
    return figure


@_as_svg
def curves(lines: Mapping[str, Sequence[Curve]], x: str, y: str) -> Figure:
    """A colour for each name while there are colours, and a line for each of its seeds."""
    figure, axes = _figure(x, y)
    names, handles = [], []
    for (name, seeds), colour in zip(lines.items(), COLOURS, strict=False):
        for curve in seeds:
            marker = "." if len(curve) < 15 else None
            axes.plot(*np.array(curve).T, color=colour, lw=1.2, alpha=0.8, marker=marker)
        names.append(_short(name, 60))
        handles.append(axes.lines[-1])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if any(names):
        figure.legend(handles, names, loc="outside lower left", fontsize=8)
        figure.set_figheight(2.7 + 0.18 * len(names))
    return figure


@_as_svg
def histogram(returns: np.ndarray) -> Figure:
    figure, axes = _figure("return", "episodes")
    # Returns that differ only by rounding cannot be cut into bins.
    size = abs(returns).max()
    pad = max(0.5, 1e-6 * size) if np.ptp(returns) <= 1e-9 * size else 0
    axes.hist(returns, 30, range=(returns.min() - pad, returns.max() + pad), color=BLUE)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


@_as_svg
def target_vs_achieved(targets: list[float], achieved: np.ndarray, logged: list[float]) -> Figure:
    """`achieved` is [targets, episodes], and `logged` the datasets' returns."""
    figure, axes = _figure("target return", "return achieved")
    axes.axvspan(min(logged), max(logged), color="#eef3f9", label="in the data", zorder=0)
    axes.plot(targets, targets, "--", color=GREY, lw=1, label="on target")
    axes.plot(targets, achieved, ".", color=BLUE, alpha=0.25)
    axes.plot(targets, achieved.mean(1), "o-", color=BLUE, label="mean")
    axes.legend(fontsize=8)
    return figure


@_as_svg
def tracks(names: Sequence[str], demonstrated: Sequence[Any], predicted: Sequence[Any]) -> Figure:
    """A panel for each element of a continuous action, from its values at each step."""
    figure = Figure((3.6, 0.9 + 1.1 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for axes, name, theirs, ours in zip(panels, names, demonstrated, predicted, strict=True):
        marker = "." if len(ours) < 15 else None
        axes.plot(theirs, color=GREY, lw=2, marker=marker, label="demonstrated")
        axes.plot(ours, color=BLUE, lw=1, marker=marker, label="predicted")
        axes.set_ylabel(_short(name, 18))
    panels[-1].set_xlabel("step")
    panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    panels[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=8)
    return figure


@_as_svg
def confusion(options: Sequence[str], counts: np.ndarray) -> Figure:
    """`counts` is [demonstrated, predicted]. A row's shades are its shares."""
    figure, axes = _figure("predicted", "demonstrated", (3.6, 3.0))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(count or ""), ha="center", va="center", c=colour, size=8)
    labels = [_short(option, 14) for option in options]
    axes.set_xticks(range(len(labels)), labels, rotation=90 if len("".join(labels)) > 30 else 0)
    axes.set_yticks(range(len(labels)), labels)
    axes.grid(False)
    return figure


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

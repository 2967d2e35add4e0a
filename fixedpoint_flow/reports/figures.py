"""Drawing a `Plot`."""

import collections
import io
import itertools
import textwrap
from collections.abc import Sequence

import matplotlib
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fixedpoint_flow.reports.findings import Plot, Result, label
from fixedpoint_flow.scores.controls import DATA

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C564B")
_DASHES = ("-", "--", ":", "-.")
_FEW_POINTS, _PANELS_ACROSS, _LEGEND_WIDTH = 12, 3, 36


def _name(row: Result, keys: Sequence[str]) -> str:
    parts = ((key, row[key]) for key in keys if row.get(key) is not None)
    return ", ".join(v if isinstance(v, str) else f"{label(k)} {v:g}" for k, v in parts)


def _plain_ticks(axis: Axis, values: list[float]) -> None:
    """Labels a log axis with plain numbers, between the powers of ten too if it spans few."""
    if max(values) < 100 * min(values):
        steps = (1, 2, 5) if max(values) > 12 * min(values) else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
        whole = len(set(values)) <= 8 and all(isinstance(value, int) for value in values)
        axis.set_major_locator(
            ticker.FixedLocator(sorted(set(values))) if whole else ticker.LogLocator(subs=steps)
        )
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _draw(axes: Axes, plot: Plot, rows: list[Result], names: list[str]) -> None:
    lines = collections.defaultdict(list)
    for row in rows:
        lines[_name(row, plot.series), row.get(plot.apart)].append(row)
    for (name, _), line in lines.items():
        i = names.index(name)
        xs, ys = ([row[key] for row in line] for key in (plot.x, plot.y))
        colour, dash = _COLOURS[i % len(_COLOURS)], _DASHES[i // len(_COLOURS) % len(_DASHES)]
        marker, text = "o" if len(line) <= _FEW_POINTS else "", textwrap.fill(name, _LEGEND_WIDTH)
        axes.plot(xs, ys, color=colour, linestyle=dash, marker=marker, markersize=4, label=text)
        if all(intervals := [row.get(f"{plot.y}_interval") for row in line]):
            axes.vlines(xs, *zip(*intervals, strict=True), color=colour, alpha=0.5)
        for row in (row for row in line if row.get(plot.tag) and len(line) <= _FEW_POINTS):
            place = row[plot.x], row[plot.y]
            axes.annotate(
                f"{row[plot.tag]:.3g}", place, (4, 3), "data", "offset points", color=colour
            )
    marks = [row for row in plot.marks if row.get(plot.y) is not None]
    for number, row in enumerate(marks):
        if row.get(plot.x) is None:
            axes.axhline(row[plot.y], color="gray", linewidth=0.8, linestyle="--")
            place, system = (0.01 + number / len(marks), row[plot.y]), ("axes fraction", "data")
        else:
            place, system = (row[plot.x], row[plot.y]), ("data", "data")
            axes.plot(*place, "*", color="gray")
            if plot.x == "entropy" and row["model"] == DATA:
                axes.axvline(row[plot.x], color="gray", linewidth=0.8, linestyle="--")
        axes.annotate(row["model"], place, (2, 3), system, "offset points", color="dimgray")
    for letter, key, axis in (("x", plot.x, axes.xaxis), ("y", plot.y, axes.yaxis)):
        values = [row[key] for row in [*rows, *marks] if row.get(key) is not None]
        axes.set(**{f"{letter}label": label(key)})
        if letter in plot.log and min(values) > 0:
            axes.set(**{f"{letter}scale": "log"})
            _plain_ticks(axis, values)
        else:
            whole = all(isinstance(value, int) for value in values)
            axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole))
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def render(plot: Plot) -> dict[str, bytes]:
    """Draws a plot. A plot of gPPL gets the entropy beside it, unless that is its x.

    Args:
      plot: what to draw.

    Returns:
      The bytes of the files, under "png" and "pdf"; empty if no row has both x and y.
    """
    rows = [row for row in plot.rows if None not in (row.get(plot.x), row.get(plot.y))]
    if not rows:
        return {}
    names = list(dict.fromkeys(_name(row, plot.series) for row in rows))
    panels = list(dict.fromkeys(_name(row, [plot.panel]) for row in rows))
    views = [plot]
    if plot.y == "gppl" and plot.x != "entropy":
        views.append(plot._replace(y="entropy", log=plot.log.strip("y"), marks=plot.marks[:1]))
    cells = list(itertools.product(views, panels))
    across = min(len(panels) if panels[1:] else len(views), _PANELS_ACROSS)
    down = -(-len(cells) // across)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42}):
        figure = Figure((2.2 + 3.6 * across, 0.4 + 3.1 * down), layout="constrained")
        legend: dict[str, Artist] = {}
        for i, (view, panel) in enumerate(cells):
            axes = figure.add_subplot(down, across, i + 1, title=panel)
            _draw(axes, view, [row for row in rows if _name(row, [plot.panel]) == panel], names)
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
        figure.suptitle(plot.title, x=0.01, ha="left", fontweight="bold")
        if legend:
            figure.legend(legend.values(), list(legend), loc="outside right center", frameon=False)
        files = {"png": io.BytesIO(), "pdf": io.BytesIO()}
        for kind, file in files.items():
            figure.savefig(file, format=kind, dpi=120)
    return {kind: file.getvalue() for kind, file in files.items()}

"""A benchmark's plots. Each drafter has one colour, and whatever else varies gets panels."""

import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from specjax.jobs.bench.labels import short_shapes, shortened
from specjax.utils.text import escape_controls

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]
Colours = dict[str, Any]  # by the drafter's label
Draw = Callable[["Axes", list[Row], Colours], None]

# For each axis that speed-up is plotted against: its file, and its name under the plot.
_AXES = {
    "nodes": ("speedup-by-tree-size.png", "Drafted nodes"),
    "temperature": ("speedup-by-temperature.png", "Temperature"),
    "batch_size": ("speedup-by-batch-size.png", "Batch size"),
}
FILES = ("speedup.png", "acceptance.png", *(file for file, _ in _AXES.values()))
# What may tell panels apart, with its form in their titles.
_PANEL_TITLES = {
    "acceptance": "{}",
    "family": "{}",
    "shape": "{}",
    "temperature": "temperature {:g}",
    "batch_size": "batch {}",
}
# A plot of more than these would be unreadable. The JSON and the CSV have them all.
_MOST_PANELS = 24
_MOST_DRAFTERS = 20
_MOST_CATEGORIES = 20
_COLUMNS = 4
_STATIC = "static trees"
_SPEEDUP = "Speed-up, with its 95% interval"


def save_plots(rows: list[Row], folder: Path) -> None:
    import matplotlib  # slow to import

    rows = [row for row in rows if row["drafter"] != "none"] or rows
    labels = _values(rows, "label")[:_MOST_DRAFTERS]
    palette = matplotlib.color_sequences["tab20" if len(labels) > 10 else "tab10"]
    colours = dict(zip(labels, palette, strict=False))
    trees = short_shapes(row["shape"] for row in rows)
    rows = [
        row | {"family": _family(row["shape"]), "shape": trees.get(row["shape"], row["shape"])}
        for row in rows
        if row["label"] in colours
    ]
    totals = [row for row in rows if row["category"] == "all"]
    cell = ("acceptance", "shape", "temperature", "batch_size")

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font may lack a label's characters
        categories = _values(rows, "category")[:_MOST_CATEGORIES]
        bars = partial(_by_category, categories)
        _save(folder / "speedup.png", rows, cell, bars, colours, _SPEEDUP)
        share = "Share of rounds that accept a draft this deep"
        _save(folder / "acceptance.png", totals, cell, _by_depth, colours, share)
        for axis, (file, _) in _AXES.items():
            sized = [row for row in totals if row[axis] is not None]
            if len(_values(sized, "shape" if axis == "nodes" else axis)) < 2:
                continue
            panels = [name for name in cell if name != axis]
            shown = totals
            if axis == "nodes":
                panels[panels.index("shape")] = "family"
                shown = _with_policy_in_each_family(totals)
            _save(folder / file, shown, panels, partial(_against, axis), colours, _SPEEDUP)


def _values(rows: Iterable[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def _family(shape: str) -> str:
    """Shapes of one family differ only in their size, so that a line may join them."""
    kind, _, bounds = shape.partition(":")
    if kind == "dynamic":
        _, colon, others = bounds.partition(":")
        return f"dynamic:N{colon}{others}" if others else "dynamic trees"
    return "chains" if kind == "chain" else _STATIC


def _with_policy_in_each_family(rows: list[Row]) -> list[Row]:
    sized = [row for row in rows if row["nodes"] is not None]
    unsized = [row for row in rows if row["nodes"] is None]
    families = _values(sized, "family")
    return sized + [row | {"family": family} for row in unsized for family in families]


def _text(value: str) -> str:
    return " ".join(escape_controls(value).split())


def _save(
    path: Path, rows: list[Row], names: Sequence[str], draw: Draw, colours: Colours, y_label: str
) -> None:
    """Draws a panel for each combination of those `names` that vary."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    varying = [name for name in names if len(_values(rows, name)) > 1]
    panels: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        panels.setdefault(tuple(row[name] for name in varying), []).append(row)
    count = min(len(panels), _MOST_PANELS)
    columns = _columns(count, len(_values(rows, varying[-1])) if varying else 1)
    lines = math.ceil(count / columns)
    size = (max(3.6 * columns, 7), max(2.8 * lines + 0.8, 4.4))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
    for axes, (key, own_rows) in zip(grid[:count], panels.items(), strict=False):
        draw(axes, own_rows, colours)
        parts = (
            _PANEL_TITLES[name].format(value) for name, value in zip(varying, key, strict=True)
        )
        axes.set_title(textwrap.fill(", ".join(map(_text, parts)), 40, max_lines=3), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[count:]:
        axes.set_visible(False)
    figure.supylabel(y_label, fontsize=10)
    handles = [Patch(color=colour) for colour in colours.values()]
    labels = list(map(escape_controls, colours))
    across = max(int(size[0] * 10 / (max(map(len, labels)) + 6)), 1)
    figure.legend(handles, labels, loc="outside upper center", ncols=across, frameon=False)
    figure.savefig(path, dpi=130)


def _columns(panels: int, last_axis: int) -> int:
    """Where it fits, a line of panels spans the last axis that varies."""
    if panels >= _COLUMNS and 1 < last_axis <= _COLUMNS:
        return last_axis
    return min(panels, _COLUMNS)


def _points(rows: list[Row], name: str) -> dict[Any, np.ndarray]:
    """The speed-up and its interval, for each value of `name`. Seeds are averaged."""
    found: dict[Any, list[list[float]]] = {}
    for row in rows:
        fields = "speedup", "speedup_ci_low", "speedup_ci_high"
        found.setdefault(row[name], []).append([row[each] or row["speedup"] for each in fields])
    return {value: np.mean(points, axis=0) for value, points in found.items()}


def _of_drafter(rows: list[Row], label: str) -> list[Row]:
    return [row for row in rows if row["label"] == label]


def _mark_plain(axes: "Axes") -> None:
    axes.axhline(1, color="grey", linewidth=0.8, linestyle="--")


def _against(axis: str, axes: "Axes", rows: list[Row], colours: Colours) -> None:
    """The policy's choice has no size, so it is a dotted line across the sizes."""
    for label, colour in colours.items():
        points = _points(_of_drafter(rows, label), axis)
        if (unsized := points.pop(None, None)) is not None:
            axes.axhline(unsized[0], color=colour, linestyle=":")
        if axis == "nodes" and rows[0]["family"] == _STATIC:
            _mark_trees(axes, _of_drafter(rows, label), colour)
        elif points:
            places = sorted(points)
            middle, low, high = np.transpose([points[place] for place in places])
            axes.plot(places, middle, color=colour, marker="o", markersize=4)
            axes.vlines(places, low, high, color=colour, alpha=0.5)
    ticks = _values(rows, axis)
    has_policy = None in ticks
    ticks = [tick for tick in ticks if tick is not None]
    if axis != "temperature" and max(ticks) >= 16 * max(min(ticks), 1) and min(ticks) > 0:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlabel(_AXES[axis][1] + (" (dotted: the engine's choice)" if has_policy else ""))
    _mark_plain(axes)


def _mark_trees(axes: "Axes", rows: list[Row], colour: Any) -> None:
    """Static trees may have one size and differ widely, so each is a point with its name."""
    sizes = {row["shape"]: row["nodes"] for row in rows}
    for shape, (middle, low, high) in _points(rows, "shape").items():
        if (size := sizes[shape]) is not None:
            axes.plot(size, middle, color=colour, marker="o", markersize=4)
            axes.vlines(size, low, high, color=colour, alpha=0.5)
            axes.annotate(shape, (size, middle), (4, 2), textcoords="offset points", fontsize=7)


def _by_category(categories: list[str], axes: "Axes", rows: list[Row], colours: Colours) -> None:
    width = 0.8 / len(colours)
    for index, (label, colour) in enumerate(colours.items()):
        if points := _points(_of_drafter(rows, label), "category"):
            places = np.arange(len(categories)) + (index + 0.5) * width - 0.4
            middle, low, high = np.transpose([points[name] for name in categories])
            axes.bar(places, middle, width, color=colour)
            axes.vlines(places, low, high, color="black", linewidth=0.8)
    names = [shortened(_text(name)) for name in categories]
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", fontsize=8)
    _mark_plain(axes)


def _by_depth(axes: "Axes", rows: list[Row], colours: Colours) -> None:
    for label, colour in colours.items():
        by_seed = [[1, *row["acceptance_by_depth"]] for row in _of_drafter(rows, label)]
        shares = [np.mean(each) for each in itertools.zip_longest(*by_seed, fillvalue=0)]
        axes.plot(shares, color=colour, marker="o", markersize=4)
    axes.set(xlabel="Depth", ylim=(0, 1.03))
    axes.locator_params(axis="x", integer=True)

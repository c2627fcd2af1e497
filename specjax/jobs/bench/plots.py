"""A benchmark's plots."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from specjax.utils.text import escape_controls

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A plot of more than these would be unreadable. The JSON and the CSV have them all.
_MOST_CELLS = 20
_MOST_CATEGORIES = 20

Cells = dict[str, dict[str, dict[str, Any]]]  # the rows of figures, by cell name and category


def save_plots(rows: list[dict[str, Any]], labels: Sequence[str], folder: Path) -> None:
    """Writes speedup.png and acceptance.png. `labels` are the keys that tell cells apart."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    if drafted := [row for row in rows if row["drafter"] != "none"]:
        rows = drafted
    varying = [name for name in labels[1:] if len({row[name] for row in rows}) > 1]
    cells: Cells = {}
    for row in rows:
        name = ", ".join([row["drafter"], *(f"{label} {row[label]}" for label in varying)])
        if name in cells or len(cells) < _MOST_CELLS:
            cells.setdefault(name, {})[row["category"]] = row

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font may lack a label's characters
        for file, draw in (("speedup.png", _speedups), ("acceptance.png", _acceptance)):
            figure = Figure(figsize=(9, 4 + len(cells) / 5), layout="constrained")
            axes = figure.subplots()
            palette = "tab20" if len(cells) > 10 else "tab10"
            axes.set_prop_cycle(color=matplotlib.color_sequences[palette])
            handles = draw(axes, cells)
            names = [escape_controls(name)[-110:] for name in cells]
            figure.legend(handles, names, loc="outside upper left", frameon=False)
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(folder / file, dpi=110)


def _speedups(axes: "Axes", cells: Cells) -> list[Any]:
    """Draws a group of bars for each category. Returns a legend handle for each cell."""
    first_cell = next(iter(cells.values()))
    categories = list(first_cell)[:_MOST_CATEGORIES]
    width = 0.8 / len(cells)
    handles = []
    for index, cell in enumerate(cells.values()):
        places = np.arange(len(categories)) + (index + 0.5) * width - 0.4
        speedups = [cell[name]["speedup"] for name in categories]
        low = [cell[name]["speedup_low"] for name in categories]
        high = [cell[name]["speedup_high"] for name in categories]
        handles.append(axes.bar(places, speedups, width))
        axes.vlines(places, low, high, color="black", linewidth=1)
    axes.axhline(1, color="grey", linewidth=1, linestyle="--")
    names = [textwrap.shorten(escape_controls(name[:30]), 30) for name in categories]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_ylabel("Speed-up (lines: quartiles)")
    return handles


def _acceptance(axes: "Axes", cells: Cells) -> list[Any]:
    """Draws a line for each cell. Returns the lines, as legend handles."""
    shares = [[1, *cell["all"]["acceptance_by_depth"]] for cell in cells.values()]
    axes.set(xlabel="Depth", ylabel="Share of rounds that accept a draft this deep", ylim=(0, 1.02))
    axes.locator_params(axis="x", integer=True)
    return [axes.plot(each, marker="o")[0] for each in shares]

"""A benchmark's plots."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.utils.text import defuse

# More would be unreadable; the JSON and the CSV have them all.
_MOST_CELLS, _MOST_CATEGORIES = 20, 20

Cells = dict[str, dict[str, dict[str, Any]]]  # rows, by the cell's name and the category


def save_plots(rows: list[dict[str, Any]], labels: Sequence[str], folder: Path) -> None:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["drafter"] != "none"] or rows
    varying = [name for name in labels[1:] if len({row[name] for row in rows}) > 1]
    cells: Cells = {}
    for row in rows:
        name = ", ".join([row["drafter"], *(f"{label} {row[label]}" for label in varying)])
        if name in cells or len(cells) < _MOST_CELLS:
            cells.setdefault(name, {})[row["category"]] = row

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for file, draw in (("speedup.png", _speedups), ("acceptance.png", _acceptance)):
            figure = Figure(figsize=(9, 4 + len(cells) / 5), layout="constrained")
            axes = figure.subplots()
            axes.set_prop_cycle(
                color=matplotlib.color_sequences["tab20" if len(cells) > 10 else "tab10"]
            )
            marks = draw(axes, cells)
            figure.legend(
                marks, [defuse(n)[-110:] for n in cells], loc="outside upper left", frameon=False
            )
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(folder / file, dpi=110)


def _speedups(axes: Any, cells: Cells) -> list[Any]:
    categories = list(next(iter(cells.values())))[:_MOST_CATEGORIES]
    width, marks = 0.8 / len(cells), []
    for index, cell in enumerate(cells.values()):
        places = np.arange(len(categories)) + (index + 0.5) * width - 0.4
        middle, low, high = (
            [cell[name][f"speedup{end}"] for name in categories] for end in ("", "_low", "_high")
        )
        marks.append(axes.bar(places, middle, width))
        axes.vlines(places, low, high, color="black", linewidth=1)
    axes.axhline(1, color="grey", linewidth=1, linestyle="--")
    names = [textwrap.shorten(defuse(name[:30]), 30) for name in categories]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_ylabel("Speed-up (lines: quartiles)")
    return marks


def _acceptance(axes: Any, cells: Cells) -> list[Any]:
    shares = [[1, *cell["all"]["acceptance_by_depth"]] for cell in cells.values()]
    axes.set(xlabel="Depth", ylabel="Share of rounds that accept a draft this deep", ylim=(0, 1.02))
    axes.locator_params(axis="x", integer=True)
    return [axes.plot(each, marker="o")[0] for each in shares]

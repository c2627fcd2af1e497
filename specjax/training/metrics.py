"""A run's metrics: a JSON Lines file with a row for each step, and the plot of its loss."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from specjax.utils.files import replacing

_CURVE_POINTS = 100  # of the smoothed curve


class Metrics:
    """Rows are written just before each checkpoint, so that the file has no gaps after a resume."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Keeps the rows up to `first_step`, since the later steps will be taken again."""
        self._path = folder / "metrics.jsonl"
        self._plot = folder / "loss.png"
        self._unwritten: list[dict[str, Any]] = []
        self._rewrite([row for row in self._read() if row["step"] <= first_step])

    def add(self, **row: Any) -> None:
        self._unwritten.append(row)

    def flush(self) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(map(_line, self._unwritten))
        self._unwritten = []

    def plot(self) -> None:
        from matplotlib.figure import Figure  # slow to import

        rows = self._read()
        if not rows:
            return
        points = np.array([(row["step"], row["loss"]) for row in rows])
        stretches = np.array_split(points, min(_CURVE_POINTS, len(points)))
        smoothed = np.array([stretch.mean(axis=0) for stretch in stretches])
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(*points.T, color="C0", alpha=0.25, linewidth=0.6)
        axes.plot(*smoothed.T, color="C0")
        axes.set(xlabel="Step", ylabel="Training loss")
        if evaluated := [row for row in rows if "acceptance_by_depth" in row]:
            right = axes.twinx()
            steps = [row["step"] for row in evaluated]
            shares = [row["acceptance_by_depth"][0] for row in evaluated]
            right.plot(steps, shares, color="C1", marker="o")
            right.set_ylim(0, 1)
            right.set_ylabel("Held-out acceptance of the first draft", color="C1")
        with replacing(self._plot) as temporary:
            figure.savefig(temporary, format="png", dpi=110)

    def _read(self) -> list[dict[str, Any]]:
        rows = []
        lines = self._path.read_text("utf-8").splitlines() if self._path.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError):  # a killed run may leave half a line
                rows.append(json.loads(line))
        return rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        with replacing(self._path) as temporary:
            temporary.write_text("".join(map(_line, rows)), "utf-8")


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"

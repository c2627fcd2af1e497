"""A benchmark's results, and the files that hold them."""

import csv
import json
import os
import platform as host
import tempfile
import warnings
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from specjax.jobs.bench import plots, tables
from specjax.ops.api import Platform
from specjax.utils.errors import OptionError
from specjax.utils.files import make_folder
from specjax.utils.text import escape_controls
from specjax.utils.version import __version__

FORMAT_VERSION = 2  # it has every field of version 1
_FILES = ("bench.json", "bench.csv", "prompts.csv", "table.md", "table.tex", *plots.FILES)


@dataclass(frozen=True)
class BenchReport:
    """A benchmark's results. docs/bench.md describes the rows."""

    setup: dict[str, Any]  # the model, the options, the versions and the hardware
    rows: list[dict[str, Any]]  # for each cell and category
    prompt_rows: list[dict[str, Any]] = field(default_factory=list)  # for each cell and prompt
    skipped: list[dict[str, Any]] = field(default_factory=list)  # cells, each with its reason

    def __str__(self) -> str:
        return tables.as_text(tables.make_table(self.setup, self.rows, self.skipped))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the figures, tables and plots. Refuses a folder that holds earlier ones."""
        path = make_folder("output", folder)
        refuse_results(path)
        version = {"format_version": FORMAT_VERSION}
        whole = version | {"setup": self.setup, "rows": self.rows, "skipped": self.skipped}
        (path / "bench.json").write_text(json.dumps(whole, indent=1, default=str) + "\n")
        _write_csv(path / "bench.csv", self.rows, self.setup | version)
        _write_csv(path / "prompts.csv", self.prompt_rows, version)
        table = tables.make_table(self.setup, self.rows, self.skipped, brief=True)
        (path / "table.md").write_text(tables.as_markdown(table), "utf-8")
        (path / "table.tex").write_text(tables.as_latex(table), "utf-8")
        plots.save_plots(self.rows, path)


def _results_in(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES if (folder / name).exists()]


def refuse_results(folder: Path) -> None:
    if taken := _results_in(folder):
        raise OptionError(
            f"{folder} already holds {taken[0].name}. Choose another folder, or empty it."
        )


def remove_results(folder: Path) -> None:
    for path in _results_in(folder):
        path.unlink()


def free_folder(folder: Path) -> Path:
    """The output folder, or a new one inside it if results have been saved there meanwhile."""
    if not _results_in(folder):
        return folder
    path = Path(tempfile.mkdtemp(prefix="run-", dir=folder))
    warnings.warn(f"The output folder holds other results, so these go to {path}.", stacklevel=4)
    return path


def describe_system(platform: Platform) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "kernels": platform.description,
        "device": platform.device.device_kind,
        "processor": names[0] if names else host.processor() or host.machine(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": host.platform(),
        "python": host.python_version(),
        "specjax": __version__,
        **{name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "transformers")},
    }


def _write_csv(path: Path, rows: list[dict[str, Any]], shared: dict[str, Any]) -> None:
    # The byte-order mark tells spreadsheets that it is UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow([*(rows[0] if rows else ()), *shared])
        writer.writerows(map(_csv_cell, [*row.values(), *shared.values()]) for row in rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + escape_controls(value)  # or a spreadsheet would run the text as a formula
    return escape_controls(value)

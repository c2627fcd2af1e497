"""A benchmark's figures, as a table and as files."""

import csv
import json
import os
import platform as host
import tempfile
import warnings
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from specjax.jobs.bench.plots import save_plots
from specjax.ops.api import Platform
from specjax.utils.errors import OptionError
from specjax.utils.files import make_folder
from specjax.utils.text import escape_controls
from specjax.utils.version import __version__

FORMAT_VERSION = 1
_FILES = ("bench.json", "bench.csv", "speedup.png", "acceptance.png")
_CELL_LABELS = ("drafter", "shape", "acceptance", "temperature", "seed", "batch_size")
_LABELS = (*_CELL_LABELS, "category")


@dataclass(frozen=True)
class BenchReport:
    """A benchmark's results.

    `setup` has the model, the options, the versions and the hardware. `rows` has the figures of
    each cell and category.
    """

    setup: dict[str, Any]
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        """Leaves out plain decoding's categories, and labels that are the same in every row."""
        rows = [row for row in self.rows if row["drafter"] != "none" or row["category"] == "all"]
        drafted = [row for row in rows if row["drafter"] != "none"]
        if not drafted:
            drafted = rows
        varying = [
            name for name in _LABELS if name == "drafter" or len({row[name] for row in drafted}) > 1
        ]
        records = [{name: _one_line(row[name]) for name in varying} | _figures(row) for row in rows]

        fixed = [f"{name} {drafted[0][name]}" for name in _CELL_LABELS if name not in varying]
        bandwidth = f"{self.setup['bandwidth_bytes_per_second'] / 1e9:.1f} GB/s"
        title = ", ".join([self.setup["model"], self.setup["kernels"], bandwidth, *fixed])
        return "\n".join([_one_line(title), *_table(records)])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes bench.json, bench.csv, speedup.png and acceptance.png."""
        path = prepare_folder(folder)
        whole = {"format_version": FORMAT_VERSION, "setup": self.setup, "rows": self.rows}
        (path / "bench.json").write_text(json.dumps(whole, indent=1, default=str) + "\n")
        shared = self.setup | {"format_version": FORMAT_VERSION}
        # The byte-order mark tells spreadsheets that it is UTF-8.
        with (path / "bench.csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow([*self.rows[0], *shared])
            writer.writerows(map(_csv_cell, [*row.values(), *shared.values()]) for row in self.rows)
        save_plots(self.rows, _CELL_LABELS, path)


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    """Creates the output folder, and refuses one that holds earlier results."""
    path = make_folder("output", folder)
    if taken := [name for name in _FILES if (path / name).exists()]:
        raise OptionError(f"{path} already holds {taken[0]}. Choose another folder, or empty it.")
    return path


def free_folder(folder: str | os.PathLike[str]) -> Path:
    """The output folder, or a new one inside it if another run has written there meanwhile."""
    path = make_folder("output", folder)
    if any((path / name).exists() for name in _FILES):
        path = Path(tempfile.mkdtemp(prefix="run-", dir=path))
        warnings.warn(
            f"The output folder holds other results, so these go to {path}.", stacklevel=3
        )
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


def _one_line(value: Any) -> str:
    return " ".join(escape_controls(str(value)).split())


def _table(records: list[dict[str, str]]) -> list[str]:
    """The lines of a table whose columns are the records' keys."""
    header = {name: name for name in records[0]}
    lines = [header, *records]
    widths = {name: max(len(line[name]) for line in lines) for name in header}
    return ["  ".join(line[name].ljust(widths[name]) for name in header).rstrip() for line in lines]


def _figures(row: dict[str, Any]) -> dict[str, str]:
    drafting = row["draft_seconds"]
    shares = [f"{100 * share:.0f}" for share in row["acceptance_by_depth"]]
    if len(shares) > 4:
        shares = [*shares[:4], "..."]
    return {
        "tokens/s": f"{row['tokens_per_second']:.1f}",
        "speed-up": "{speedup:.2f} ({speedup_low:.2f}-{speedup_high:.2f})".format(**row),
        "per round": f"{row['tokens_per_round']:.2f}",
        "drafts": f"{row['drafts_per_round']:.1f}",
        "by depth, %": " ".join(shares) if shares else "-",
        "drafting": "-" if drafting is None else f"{drafting / row['decode_seconds']:.0%}",
        "bandwidth": f"{row['bandwidth_share']:.0%}",
        "same": f"{row['same_as_plain']}/{row['prompts']}",
        "compile, s": f"{row['compile_seconds']:.1f}" if row["category"] == "all" else "",
    }


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + escape_controls(value)  # or a spreadsheet would run the text as a formula
    return escape_controls(value)

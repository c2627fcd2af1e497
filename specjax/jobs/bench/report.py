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
from specjax.utils.text import defuse
from specjax.utils.version import __version__

FORMAT_VERSION = 1
_FILES = ("bench.json", "bench.csv", "speedup.png", "acceptance.png")
_LABELS = ("drafter", "shape", "acceptance", "temperature", "seed", "batch_size", "category")


@dataclass(frozen=True)
class Report:
    """`setup` has the model, options, versions and hardware; `rows` one per cell and category."""

    setup: dict[str, Any]
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        """Leaves out plain decoding's categories, and labels that are the same in every row."""
        rows = [row for row in self.rows if row["drafter"] != "none" or row["category"] == "all"]
        drafting = [row for row in rows if row["drafter"] != "none"] or rows
        varying = [n for n in _LABELS if n == "drafter" or len({row[n] for row in drafting}) > 1]
        cells = [{n: _one_line(row[n]) for n in varying} | _figures(row) for row in rows]
        lines = [{name: name for name in cells[0]}, *cells]
        widths = {name: max(len(line[name]) for line in lines) for name in cells[0]}
        table = ("  ".join(line[n].ljust(widths[n]) for n in widths).rstrip() for line in lines)
        fixed = [f"{n} {drafting[0][n]}" for n in _LABELS[:-1] if n not in varying]
        setup = self.setup
        speed = f"{setup['bandwidth_bytes_per_second'] / 1e9:.1f} GB/s"
        title = ", ".join([setup["model"], setup["kernels"], speed, *fixed])
        return "\n".join([_one_line(title), *table])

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
        save_plots(self.rows, _LABELS[:-1], path)


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    """Earlier results are never overwritten."""
    path = make_folder("output", folder)
    if taken := [name for name in _FILES if (path / name).exists()]:
        raise OptionError(f"{path} already holds {taken[0]}. Choose another folder, or empty it.")
    return path


def free_folder(folder: str | os.PathLike[str]) -> Path:
    """Another run may have taken the folder in the meantime."""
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
    return " ".join(defuse(str(value)).split())


def _figures(row: dict[str, Any]) -> dict[str, str]:
    drafting, depths = row["draft_seconds"], row["acceptance_by_depth"]
    more = " ..." * (len(depths) > 4)
    return {
        "tokens/s": f"{row['tokens_per_second']:.1f}",
        "speed-up": "{speedup:.2f} ({speedup_low:.2f}-{speedup_high:.2f})".format(**row),
        "per round": f"{row['tokens_per_round']:.2f}",
        "drafts": f"{row['drafts_per_round']:.1f}",
        "by depth, %": " ".join(f"{100 * share:.0f}" for share in depths[:4]) + more or "-",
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
    # A spreadsheet would run text that starts like a formula.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + defuse(value)

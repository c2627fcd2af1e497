"""Dates for jobs to store, so that a template which prints the date renders the same later."""

from datetime import datetime
from pathlib import Path


def now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def written_at(path: Path) -> str:
    """When the file was last written. It serves as the date of a version 1 file, which has none."""
    return datetime.fromtimestamp(path.stat().st_mtime).isoformat(timespec="seconds")

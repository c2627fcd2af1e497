"""The dates that jobs store, so that a template which prints one gives the same prompt later."""

from datetime import datetime
from pathlib import Path


def now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def written_at(path: Path) -> str:
    """Stands in for the date of a stored file of version 1, which has none."""
    return datetime.fromtimestamp(path.stat().st_mtime).isoformat(timespec="seconds")

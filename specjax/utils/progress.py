"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(title: str, total: float | None, **options: Any) -> tqdm:
    """A bar that is redrawn often on a terminal, and writes a line twice a minute to a log file."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    interval = 0.2 if on_terminal else 30
    return tqdm(
        desc=title, total=total, mininterval=interval, maxinterval=interval, miniters=0, **options
    )

"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(title: str, total: float | None, **options: Any) -> tqdm:
    """A log file gets a line now and then, where a terminal is redrawn."""
    pause = 0.2 if sys.stderr and sys.stderr.isatty() else 30
    return tqdm(
        desc=title, total=total, mininterval=pause, maxinterval=pause, miniters=0, **options
    )

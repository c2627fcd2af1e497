"""Writing to a terminal."""

import logging
import sys
import warnings

from tqdm import tqdm

from specjax.utils.text import escape_controls


def highlight(text: str) -> str:
    return f"\x1b[32m{text}\x1b[0m"


def report(message: str) -> None:
    """Prints to standard error, without breaking up a progress bar."""
    tqdm.write(escape_controls(message), file=sys.stderr)


class _ProgressHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        form = "{} ..." if record.levelno < logging.WARNING else "specjax: warning: {}"
        report(form.format(self.format(record)))


def show_progress() -> None:
    """Sends specjax's log, and all warnings, to standard error as single lines."""
    logger = logging.getLogger("specjax")
    logger.handlers = [_ProgressHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: report(f"specjax: warning: {message}")

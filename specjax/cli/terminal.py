"""Writing to a terminal."""

import logging
import re
import sys
import warnings

# Every control character but tab and line feed; a carriage return only where it ends no line.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def defuse(text: str) -> str:
    """Spells out the characters that a terminal would obey instead of showing."""
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)


def report(message: str) -> None:
    print(defuse(message), file=sys.stderr, flush=True)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(f"{record.getMessage()} ...")


def show_progress() -> None:
    logger = logging.getLogger("specjax")
    logger.handlers, logger.propagate = [_Progress()], False
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: report(f"specjax: warning: {message}")

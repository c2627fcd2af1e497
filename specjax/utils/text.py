"""Decodes the text that users give, and makes text safe to print."""

import io
import json
import re
from typing import Any, BinaryIO, TextIO

from specjax.utils.errors import PromptError

MAX_INPUT_BYTES = 64 << 20
# Matches every control character but tab and line feed, and a carriage return that ends no line.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")


def as_text(file: Any, errors: str = "strict", newline: str | None = None) -> TextIO:
    """Decodes a binary file, which may be in UTF-8, UTF-16 or UTF-32."""
    buffered = io.BufferedReader(file)
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), errors, newline)


def read_text(file: BinaryIO, name: str) -> str:
    """Reads a whole file of at most `MAX_INPUT_BYTES`. `name` is for error messages."""
    data = file.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise PromptError(f"{name} is larger than the {MAX_INPUT_BYTES >> 20} MB limit.")
    try:
        return as_text(io.BytesIO(data), newline="").read()
    except UnicodeDecodeError as error:
        raise PromptError(f"{name} is not text at byte {error.start}. Save it as UTF-8.") from error


def escape_controls(text: str) -> str:
    """Escapes control characters, which a terminal would obey instead of showing."""
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)

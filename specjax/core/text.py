"""Users' text, on its way in and out."""

import codecs
import re
from typing import BinaryIO

from specjax.core.errors import PromptError

MAX_INPUT_BYTES = 64 << 20
# Every control character but tab and line feed; a carriage return only where it ends no line.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")


def read_text(file: BinaryIO, name: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark."""
    data = file.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise PromptError(f"{name} is larger than the {MAX_INPUT_BYTES >> 20} MB limit.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PromptError(f"{name} is not text at byte {error.start}. Save it as UTF-8.") from error


def defuse(text: str) -> str:
    """Spells out the characters that a terminal would obey instead of showing."""
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)

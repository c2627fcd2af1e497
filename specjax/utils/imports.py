"""Imports transformers, which is slow to import, only when it is first needed."""

import logging
import sys
from typing import Any

_hides_torch = False


def hide_torch_from_transformers() -> None:
    """Saves the seconds that transformers would spend importing PyTorch for a tokenizer.

    transformers then believes for good that PyTorch is absent, so only the command, which owns its
    process, calls this. Other code, such as a user's drafter, can still import PyTorch.
    """
    global _hides_torch
    _hides_torch = True


def _is_relevant(record: logging.LogRecord) -> bool:
    """Filters out transformers' warnings about its models, which specjax does not use."""
    message = record.getMessage()
    return "PyTorch was not found" not in message and "a model of type ``" not in message


def import_transformers() -> Any:
    for name in ("transformers", "transformers.configuration_utils"):
        logging.getLogger(name).addFilter(_is_relevant)
    hide = _hides_torch and "torch" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers
    finally:
        if hide:
            del sys.modules["torch"]
    return transformers

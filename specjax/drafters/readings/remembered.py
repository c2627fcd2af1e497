"""Caches measurements on disk, so that only an engine's first start makes them."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

from specjax.utils.errors import SpecjaxError, summary
from specjax.utils.files import cache_folder, write_json

logger = logging.getLogger("specjax")


def _path(key: str) -> Path:
    return cache_folder("readings") / f"{key}.json"


def recall(key: str) -> Any:
    """Returns the cached entry, or None if it is missing or unreadable."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return json.loads(_path(key).read_bytes())
    return None


def remember(key: str, entry: Any) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, entry)
    except (OSError, SpecjaxError) as error:
        logger.warning(
            "The measurement cannot be saved in %s (%s), so each start repeats it. Set "
            "XDG_CACHE_HOME to a writable folder.",
            path.parent,
            summary(error.__cause__ or error),
        )

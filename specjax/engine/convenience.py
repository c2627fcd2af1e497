"""`generate`: an engine for those who do not want to hold one."""

import gc
import os
import threading
from typing import Any

from specjax.core.errors import check_names
from specjax.core.forks import refuse_forked_child
from specjax.drafters.protocol import Drafter
from specjax.drafters.registry import MAX_MEMBERS
from specjax.engine.engine import ENGINE_OPTIONS, Engine, take_engine_options
from specjax.engine.options import OPTION_NAMES, check_options

_lock = threading.Lock()
_last: tuple[Any, Engine] | None = None


def generate(model: str | os.PathLike[str], prompts: Any, **options: Any) -> Any:
    """Takes the options of both `Engine` and `Engine.generate`.

    The last engine is kept for the next call, and freed before another is loaded.
    """
    check_names(options, (*OPTION_NAMES, *ENGINE_OPTIONS), "generate")
    engine_options = take_engine_options(options)
    check_options(options, "generate")
    return _engine_for(model, engine_options).generate(prompts, **options)


def _engine_for(model: str | os.PathLike[str], options: dict[str, Any]) -> Engine:
    global _last
    refuse_forked_child()  # before the lock, which a thread of the parent may have held
    with _lock:
        key = _identity(model, options)
        if _last is None or _last[0] != key:
            _last = None
            gc.collect()
            _last = key, Engine(model, **options)
        return _last[1]


def _identity(model: Any, options: dict[str, Any]) -> Any:
    """A snapshot of the arguments, so that one changed in place since the last call differs."""

    def snapshot(value: Any) -> Any:
        if isinstance(value, Drafter):
            return value
        if isinstance(value, list | tuple) and len(value) <= MAX_MEMBERS:
            return [repr(x) if isinstance(x, list | tuple) else snapshot(x) for x in value]
        is_folder = isinstance(value, str | os.PathLike) and os.path.isdir(value)
        return os.path.realpath(value) if is_folder else repr(value)

    given = {**(Engine.__init__.__kwdefaults__ or {}), **options, "model": model}
    return {name: snapshot(value) for name, value in given.items()}

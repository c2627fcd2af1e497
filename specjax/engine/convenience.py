"""`generate`: an engine for those who do not want to hold one."""

import gc
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.source import CheckpointFolder
from specjax.drafters.choice import MAX_MEMBERS, Draft
from specjax.drafters.protocol import Drafter
from specjax.engine.config import ENGINE_OPTIONS, EngineConfig, take_engine_options, with_defaults
from specjax.engine.engine import Engine, Prompt
from specjax.engine.inputs.options import OPTION_NAMES, AnswerOptions, RequestOptions, check_options
from specjax.engine.outputs.results import Result
from specjax.rules.protocol import Rule
from specjax.rules.registry import identify_rule, make_rule
from specjax.utils.errors import check_names
from specjax.utils.forks import refuse_forked_child


class GenerateOptions(EngineConfig, RequestOptions, total=False):
    """The keywords of `specjax.generate`."""


class _OneAnswerOptions(EngineConfig, AnswerOptions, total=False):
    pass


class _KeptEngine(NamedTuple):
    arguments: Any
    target: str  # the model itself, unless that is a drafter which names its target
    target_files: Any  # their state before they were read
    engine: Engine

    def serves(self, arguments: Any) -> bool:
        return self.arguments == arguments and self.target_files == _snapshot(self.target)


_lock = threading.Lock()
_last: _KeptEngine | None = None


@overload
def generate(  # type: ignore[overload-overlap]
    model: str | os.PathLike[str], prompts: Prompt, **options: Unpack[_OneAnswerOptions]
) -> Result: ...


@overload
def generate(  # type: ignore[overload-overlap]
    model: str | os.PathLike[str], prompts: Prompt | np.ndarray, **options: Unpack[GenerateOptions]
) -> Result | list[Result]: ...


@overload
def generate(
    model: str | os.PathLike[str], prompts: Sequence[Prompt], **options: Unpack[GenerateOptions]
) -> list[Result]: ...


def generate(model: str | os.PathLike[str], prompts: Any, **options: Any) -> Result | list[Result]:
    """Takes the options of both `Engine` and `Engine.generate`.

    The last engine is kept for the next call, unless its files have changed. It is freed before
    another is loaded.
    """
    check_names(options, (*OPTION_NAMES, *ENGINE_OPTIONS), "generate")
    engine_options = take_engine_options(options)
    check_options(options, "generate")
    return _engine_for(model, engine_options).generate(prompts, **options)


def _engine_for(model: str | os.PathLike[str], options: dict[str, Any]) -> Engine:
    global _last
    refuse_forked_child()  # before the lock, which a thread of the parent may have held
    with _lock:
        given = with_defaults(options) | {"model": model}
        arguments = {name: _snapshot(value) for name, value in given.items()}
        arguments["acceptance"] = _rule_snapshot(given["acceptance"])
        if _last is None or not _last.serves(arguments):
            _last = None
            gc.collect()
            target = Checkpoint.of_target(model, options)
            files = _snapshot(target.name)
            _last = _KeptEngine(arguments, target.name, files, Engine(target, **options))
        return _last.engine


def _rule_snapshot(choice: object) -> Any:
    """Two rules may differ where their description does not show it, as in a function's closure.

    So an instance counts by identity too. A bound method compares so, and keeps its object alive.
    """
    rule = make_rule("acceptance", choice)
    return type(rule), identify_rule(rule), choice.accept if isinstance(choice, Rule) else None


def _snapshot(value: Any) -> Any:
    """A value that changes if the argument is changed in place, or if a folder's files are."""
    if isinstance(value, Drafter):
        return value
    if isinstance(value, Draft):
        return _snapshot(value.source), {n: _snapshot(each) for n, each in value.options.items()}
    if isinstance(value, list | tuple) and len(value) <= MAX_MEMBERS:
        return [repr(x) if isinstance(x, list | tuple) else _snapshot(x) for x in value]
    if isinstance(value, str | os.PathLike) and os.path.isdir(os.path.expanduser(value)):
        folder = os.path.realpath(os.path.expanduser(value))
        return folder, CheckpointFolder("A folder", folder).stamp()
    return repr(value)

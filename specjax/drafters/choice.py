"""What the `drafter` option may be, and how a job tells one choice from another."""

import os
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import cheap_head, custom
from specjax.drafters.protocol import Drafter
from specjax.drafters.registry import (
    KINDS,
    LOADING_OPTIONS,
    NAMED,
    SHIPPED,
    check_named,
    options_of,
)
from specjax.models.loading.precision import Precision
from specjax.utils.errors import OptionError, check_names, show

MAX_MEMBERS = 8  # of a list of drafters


class Draft:
    """A drafter's source with options of its own.

    A checkpoint takes `revision` and `lora`; and `dtype`, `quantize`, `kv_dtype` and
    `tensor_parallel`, which unless given are the engine's. docs/drafters.md has the others.
    """

    def __init__(self, source: str | os.PathLike[str], /, **options: Any) -> None:
        if not isinstance(source, str | os.PathLike):
            raise OptionError(
                f"A Draft's source is a name, hub id or folder, but got {show(source)}."
            )
        self.source = source
        self.options = options
        if source == "auto" or custom.names_a_class(source):
            return  # the options cannot be checked until the drafter's kind or class is known
        if source in NAMED:
            check_named(str(source), options)
            return
        of_any_kind = dict.fromkeys(name for kind in KINDS for name in options_of(kind.load))
        known = (*LOADING_OPTIONS, *cheap_head.OPTIONS, "original", *of_any_kind)
        check_names(options, known, "a drafter's checkpoint")
        Precision.from_options(options)  # raises for a bad value

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Draft({self.source!r}{options})"


DrafterChoice = str | os.PathLike[str] | Draft | Drafter | None


def identify(choice: Any, target: Checkpoint) -> Any:
    """Returns a value that identifies a `drafter` option, so that a resumed job can compare it.

    A checkpoint is identified by its contents, and not by its path.
    """
    if isinstance(choice, list | tuple):
        return [identify(each, target) for each in choice]
    if isinstance(choice, Draft):
        source = identify(choice.source, target)
        return [source, choice.options] if choice.options else source
    if choice == "auto" and target.own_drafter:
        return target.own_drafter.digest()
    names_a_folder = isinstance(choice, str) and choice not in NAMED and os.path.isdir(choice)
    if names_a_folder or isinstance(choice, os.PathLike):
        return Checkpoint(choice).digest()
    return "none" if choice is None else getattr(choice, "name", choice)


def named_checkpoint(draft: Draft) -> Checkpoint | None:
    """Returns the checkpoint that the source names. A built-in name or a bare class names none."""
    source: Any = draft.source
    if custom.names_a_class(source):
        source = source.partition("@")[2]
    if not source or source in (*NAMED, SHIPPED):
        return None
    return Checkpoint(source, draft.options.get("revision"))

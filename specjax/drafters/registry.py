"""Turns the `drafter` option into a drafter. A new one is one file and one line here."""

import inspect
import os
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.errors import OptionError, check_names, show
from specjax.core.platform import Platform
from specjax.drafters import draft_model
from specjax.drafters.composite import Composite
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.recycle import Recycle
from specjax.models.loading import Precision

MAX_MEMBERS = 8
# Drafters without weights, by name. Their arguments are their options.
NAMED: dict[str, type[Drafter]] = {
    "auto": Recycle,
    "recycle": Recycle,
    "ngram": NgramDrafter,
    "none": NoDrafter,
}


class Draft:
    """A drafter's source with options of its own.

    A checkpoint takes `revision`, `dtype` and `quantize`; unless given, the last two are the
    engine's. "ngram" takes `prompt_lookup_min` and `prompt_lookup_max`.
    """

    def __init__(self, source: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(source, str | os.PathLike):
            raise OptionError(
                f"A Draft's source is a name, hub id or folder, but got {show(source)}."
            )
        self.source, self.options = source, options
        if source in NAMED:
            parameters = inspect.signature(NAMED[str(source)].__init__).parameters.values()
            known = [each.name for each in parameters if each.default is not each.empty]
            check_names(options, known, f"the drafter {source!r}")
        else:
            check_names(options, ("dtype", "quantize", "revision"), "a draft model")
            Precision.from_options(options.get("dtype"), options.get("quantize"))

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Draft({self.source!r}{options})"


DrafterChoice = str | os.PathLike[str] | Draft | Drafter | None


def make_drafter(
    choice: object, target: Checkpoint, platform: Platform, precision: Precision
) -> Drafter:
    if isinstance(choice, Drafter):
        return choice
    if isinstance(choice, list | tuple):
        if not 0 < len(choice) <= MAX_MEMBERS or any(isinstance(c, list | tuple) for c in choice):
            raise OptionError(
                f"A list of drafters must be flat and have 1 to {MAX_MEMBERS}, "
                f"but got {show(choice)}."
            )
        made = [make_drafter(each, target, platform, precision) for each in choice]
        members = [member for member in made if not isinstance(member, NoDrafter)] or made[:1]
        return members[0] if len(members) == 1 else Composite(members)
    if choice is None or isinstance(choice, str | os.PathLike):
        choice = Draft("none" if choice is None else choice)
    if not isinstance(choice, Draft):
        raise OptionError(
            "drafter must be None, a name, a hub id, a folder, a Draft, an instance of Drafter or "
            f"a list of these, but got {show(choice)}."
        )
    source, options = choice.source, choice.options
    if source in NAMED:
        return NAMED[str(source)](**options)
    if isinstance(source, str) and "/" not in source and not os.path.exists(source):
        raise OptionError(
            f"The drafter {show(source)} is not a folder, not a hub id such as 'owner/name', and "
            f"not one of {', '.join(map(repr, NAMED))}."
        )
    own = Precision.from_options(
        options.get("dtype", precision.dtype),
        options.get("quantize", "int8" if precision.quantize else None),
    )
    return draft_model.load(Checkpoint(source, options.get("revision")), target, platform, own)

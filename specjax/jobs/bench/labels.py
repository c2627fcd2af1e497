"""Names a benchmark's drafters: in full for its files, and briefly for its tables and plots."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from specjax.drafters.choice import Draft
from specjax.drafters.custom import names_a_class
from specjax.drafters.protocol import Drafter

_LONGEST = 32


def full_label(drafter: Any) -> str:
    if isinstance(drafter, list | tuple):
        return "+".join(map(full_label, drafter))
    return drafter.name if isinstance(drafter, Drafter) else str(drafter or "none")


def short_label(drafter: Any) -> str:
    """A path or hub id is cut to its last part, and a class to its name."""
    if isinstance(drafter, list | tuple):
        return "+".join(map(short_label, drafter))
    if isinstance(drafter, Draft):
        options = ", ".join(f"{name}={value}" for name, value in drafter.options.items())
        source = short_label(drafter.source)
        return f"{source} ({shortened(options)})" if options else source
    name = full_label(drafter)
    if names_a_class(drafter):
        name = name.partition(":")[2].partition("@")[0]
    return shortened(PurePath(name).name or name)


def shortened(text: str) -> str:
    """Cuts out the middle, since names tend to differ at their ends."""
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[: half - 1]}…{text[-half:]}"


def short_shapes(shapes: Iterable[str]) -> dict[str, str]:
    """Static trees are numbered, since they are long and may differ anywhere."""
    static = dict.fromkeys(shape for shape in shapes if shape.lstrip().startswith(("[", "{", "(")))
    return {shape: f"tree {number}" for number, shape in enumerate(static, start=1)}


def distinct(labels: Sequence[str]) -> list[str]:
    """Numbers the labels that occur more than once. "none" is plain decoding's."""
    counts = Counter([*labels, "none"])
    return [f"{name} #{i}" if counts[name] > 1 else name for i, name in enumerate(labels, start=1)]

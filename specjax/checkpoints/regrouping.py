"""Presents a checkpoint's tensors under the names, and in the pieces, that the layers ask for.

A tensor of an unexpected shape is left as it is, to be refused by name.
"""

from collections.abc import Mapping
from typing import TypeVar

from specjax.checkpoints.tensors import StoredTensor, Tensors

MAX_EXPERTS = 1024
_TEXT = "model.language_model."
Value = TypeVar("Value")


def language_model(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Of a model that also sees or hears, the part that reads text."""
    if not any(name.startswith(_TEXT) for name in tensors):
        return dict(tensors)
    return {
        name.replace(_TEXT, "model.", 1): tensor
        for name, tensor in tensors.items()
        if name.startswith(_TEXT) or not name.startswith("model.")
    }


def cut_rows(tensor: StoredTensor, sizes: Mapping[str, int]) -> Tensors | None:
    """None unless it has as many rows as all the parts."""
    if tensor.shape[:1] != (sum(sizes.values()),):
        return None
    parts, start = {}, 0
    for name, size in sizes.items():
        parts[name] = tensor[start : (start := start + size)]
    return parts


def single_experts(tensors: Mapping[str, StoredTensor]) -> Tensors:
    """Newer checkpoints stack a layer's experts, with the gate above the values."""
    single = {}
    for name, tensor in tensors.items():
        owner, _, kind = name.rpartition(".experts.")
        is_stack = len(tensor.shape) == 3 and 0 < tensor.shape[0] <= MAX_EXPERTS
        if not owner or kind not in ("gate_up_proj", "down_proj") or not is_stack:
            single[name] = tensor
            continue
        half = tensor.shape[1] // 2
        rows = {"gate_proj": slice(half), "up_proj": slice(half, None)}
        for part, own in rows.items() if kind == "gate_up_proj" else [(kind, slice(None))]:
            for expert in range(tensor.shape[0]):
                single[f"{owner}.experts.{expert}.{part}.weight"] = tensor[expert, own]
    return single

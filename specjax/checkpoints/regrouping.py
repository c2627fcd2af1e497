"""Renames and splits a checkpoint's tensors into those that the layers ask for.

A tensor of an unexpected shape is left as it is, so that the loader refuses it by its own name.
"""

from collections.abc import Mapping
from typing import TypeVar

from specjax.checkpoints.tensors import StoredTensor, Tensors

MAX_EXPERTS = 1024
_LANGUAGE_MODEL = "model.language_model."
Value = TypeVar("Value")


def language_model(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Drops a multimodal model's encoders, and gives the rest a text model's names."""
    if not any(name.startswith(_LANGUAGE_MODEL) for name in tensors):
        return dict(tensors)
    return {
        name.replace(_LANGUAGE_MODEL, "model.", 1): tensor
        for name, tensor in tensors.items()
        if name.startswith(_LANGUAGE_MODEL) or not name.startswith("model.")
    }


def cut_rows(tensor: StoredTensor, sizes: Mapping[str, int]) -> Tensors | None:
    """Splits a fused tensor along its first axis. Returns None if `sizes` do not add up to it."""
    if tensor.shape[:1] != (sum(sizes.values()),):
        return None
    parts = {}
    start = 0
    for name, size in sizes.items():
        parts[name] = tensor[start : start + size]
        start += size
    return parts


def single_experts(tensors: Mapping[str, StoredTensor]) -> Tensors:
    """Splits stacked expert weights into a tensor for each expert and projection.

    Newer checkpoints stack a layer's experts, and `gate_up_proj` has the gate's rows first.
    """
    single = {}
    for name, tensor in tensors.items():
        owner, _, kind = name.rpartition(".experts.")
        is_stack = len(tensor.shape) == 3 and 0 < tensor.shape[0] <= MAX_EXPERTS
        if not owner or kind not in ("gate_up_proj", "down_proj") or not is_stack:
            single[name] = tensor
            continue
        if kind == "gate_up_proj":
            half = tensor.shape[1] // 2
            projections = {"gate_proj": slice(half), "up_proj": slice(half, None)}
        else:
            projections = {"down_proj": slice(None)}
        for projection, rows in projections.items():
            for expert in range(tensor.shape[0]):
                single[f"{owner}.experts.{expert}.{projection}.weight"] = tensor[expert, rows]
    return single

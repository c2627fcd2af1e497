"""Renames and splits a checkpoint's tensors into those that the layers ask for.

A tensor of an unexpected shape is left as it is, so that the loader refuses it by its own name.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

from specjax.checkpoints.tensors import StoredTensor, Tensors

MAX_EXPERTS = 1024
_STACK = re.compile(
    r"(?P<owner>.+\.experts)\.(?P<projection>gate_up_proj|down_proj)(?P<bias>_bias)?"
)
_FUSED = re.compile(r".+\.experts\.\d+\.gate_up_proj\.(weight|bias)")
Value = TypeVar("Value")


def language_model(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Drops a multimodal model's encoders, and gives the rest a text model's names."""
    if any(name.startswith("model.language_model.") for name in tensors):
        return {
            name.replace("model.language_model.", "model.", 1): tensor
            for name, tensor in tensors.items()
            if name.startswith("model.language_model.") or not name.startswith("model.")
        }
    if any(name.startswith("language_model.model.") for name in tensors):  # the older layout
        return {
            name.removeprefix("language_model."): tensor
            for name, tensor in tensors.items()
            if name.startswith(("language_model.", "lm_head."))
        }
    return dict(tensors)


def renamed(tensors: Mapping[str, StoredTensor], spellings: Mapping[str, str]) -> Tensors:
    """Replaces each key of `spellings` by its value, wherever it occurs in a name."""

    def spell(name: str) -> str:
        for theirs, ours in spellings.items():
            name = name.replace(theirs, ours)
        return name

    return {spell(name): tensor for name, tensor in tensors.items()}


def split_fused(
    tensors: Mapping[str, StoredTensor], fused: str, sizes: Mapping[str, int]
) -> Tensors:
    """Splits each module named `fused` into its neighbours `sizes`, whose rows it has in order."""
    split = dict(tensors)
    for name, tensor in tensors.items():
        owner, found, member = name.rpartition(f".{fused}.")
        parts = {f"{owner}.{part}.{member}": size for part, size in sizes.items()}
        if found and (pieces := cut_rows(tensor, parts)):
            del split[name]
            split |= pieces
    return split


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
    """Gives each expert's gate, up and down projection a tensor of its own."""
    return split_gate_and_up(unstack_experts(tensors))


def unstack_experts(tensors: Mapping[str, StoredTensor]) -> Tensors:
    """Newer checkpoints stack a layer's experts, and fuse each one's gate and up projections."""
    single = {}
    for name, tensor in tensors.items():
        stack = _STACK.fullmatch(name)
        axes = 2 if name.endswith("_bias") else 3
        if not stack or len(tensor.shape) != axes or not 0 < tensor.shape[0] <= MAX_EXPERTS:
            single[name] = tensor
            continue
        member = "bias" if stack["bias"] else "weight"
        for expert in range(tensor.shape[0]):
            single[f"{stack['owner']}.{expert}.{stack['projection']}.{member}"] = tensor[expert]
    return single


def outputs_first(tensors: Mapping[str, StoredTensor], hidden_size: int) -> Tensors:
    """Transposes the experts whose stacks had their inputs first.

    One of an expert's two matrices may be square, so both are asked.
    """
    turned = dict(tensors)
    for name, gate_up in tensors.items():
        down_name = name.replace(".gate_up_proj.", ".down_proj.")
        if not _FUSED.fullmatch(name) or len(gate_up.shape) != 2 or down_name not in tensors:
            continue
        down = tensors[down_name]
        if gate_up.shape[1] != hidden_size or down.shape[:1] != (hidden_size,):
            turned[name] = gate_up.transposed()
            turned[down_name] = down.transposed()
    return turned


def split_gate_and_up(tensors: Mapping[str, StoredTensor], interleaved: bool = False) -> Tensors:
    """The gate has an expert's first rows or, if they are `interleaved`, its even ones."""
    split = {}
    for name, tensor in tensors.items():
        if not _FUSED.fullmatch(name) or not tensor.shape:
            split[name] = tensor
            continue
        half = tensor.shape[0] // 2
        gate = slice(0, None, 2) if interleaved else slice(half)
        up = slice(1, None, 2) if interleaved else slice(half, None)
        split[name.replace(".gate_up_proj.", ".gate_proj.")] = tensor[gate]
        split[name.replace(".gate_up_proj.", ".up_proj.")] = tensor[up]
    return split

"""Qwen3-Next: Qwen3.5's text model, with DeltaNet's projections fused and grouped by key head."""

import numpy as np

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import Tensors
from specjax.models.families import qwen3_5


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    delta = qwen3_5.read_delta_config(hf_config)
    heads = delta.heads // delta.key_heads
    values = heads * delta.value_dim
    # The rows that one key head has in each fused projection, in order.
    groups = {
        "in_proj_qkvz": {"q": delta.key_dim, "k": delta.key_dim, "v": values, "z": values},
        "in_proj_ba": {"b": heads, "a": heads},
    }
    tensors = dict(stored)
    for name, tensor in stored.items():
        layer, _, member = name.rpartition(".linear_attn.")
        sizes = groups.get(member.removesuffix(".weight"), {})
        if not sizes or tensor.shape[:1] != (delta.key_heads * sum(sizes.values()),):
            continue
        del tensors[name]
        rows = np.arange(tensor.shape[0]).reshape(delta.key_heads, -1)
        parts = np.split(rows, np.cumsum(list(sizes.values()))[:-1], axis=1)
        for part, own_rows in zip(sizes, parts, strict=True):
            tensors[f"{layer}.linear_attn.in_proj_{part}.weight"] = tensor.rows(own_rows.ravel())
    return qwen3_5.regroup(hf_config, tensors)

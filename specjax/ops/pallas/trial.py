"""Runs a Pallas kernel beside XLA's attention, on a small case that has a little of everything."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops import reference
from specjax.ops.reference.attention import KVCache
from specjax.ops.specs import Heads

Attend = Callable[[Heads, KVCache, AttentionMetadata, float, int | None], Heads]
# The two round their attention weights differently. A wrong mask or page errs by about 1.
TOLERANCE = 0.05
_PREFIXES, _NODES, _GROUP = (3, 60, 570), 7, 2


def largest_error(
    attend: Attend, page_size: int, heads: int, dim: int, dtype: Any, window: int | None = None
) -> float:
    """NaN if a result is not finite."""
    random, batch = np.random.default_rng(0), len(_PREFIXES)
    each, prefixes = -(-(max(_PREFIXES) + _NODES) // page_size), np.array(_PREFIXES, np.int32)
    entries = random.standard_normal((batch * each, page_size, 2 * heads * dim), np.float32)
    # Large queries single out a few slots, so that one that is missed or wrongly seen shows.
    queries = 3 * random.standard_normal((batch, _NODES, _GROUP * heads, dim), np.float32)
    table = random.permutation(batch * each).reshape(batch, each).astype(np.int32)
    mask, depths = binary_tree(_NODES)
    masks, live = np.tile(mask, (batch, 1, 1)), np.ones((batch, _NODES), bool)
    metadata = AttentionMetadata(
        *map(jnp.asarray, (table, prefixes, prefixes[:, None] + depths, masks, live))
    )

    inputs = jnp.asarray(queries), KVCache(jnp.asarray(entries, dtype), None), metadata
    found, expected = (
        np.asarray(jax.jit(way, static_argnums=(3, 4))(*inputs, dim**-0.5, window))
        for way in (attend, reference.attend)
    )
    return float(np.abs(found - expected).max())


def binary_tree(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Which nodes each one sees, and its depth."""
    numbers = np.arange(1, nodes + 1, dtype=np.int32)
    ancestors = numbers[:, None] >> np.arange(nodes.bit_length())
    mask = (ancestors[..., None] == numbers).any(axis=1)
    return mask, mask.sum(axis=1, dtype=np.int32) - 1

"""Runs a Pallas kernel beside XLA's attention, on a small batch of trees with ragged prefixes."""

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
_PREFIXES = (3, 60, 570)
_NODES = 7
_GROUP = 2


def largest_error(
    attend: Attend, page_size: int, heads: int, dim: int, dtype: Any, window: int | None = None
) -> float:
    """The largest difference from XLA's attention, which is not finite if a result is not."""
    random = np.random.default_rng(0)
    batch = len(_PREFIXES)
    pages = -(-(max(_PREFIXES) + _NODES) // page_size)
    prefixes = np.array(_PREFIXES, np.int32)
    entries = random.standard_normal((batch * pages, page_size, 2 * heads * dim), np.float32)
    # Large queries single out a few slots, so that one that is missed or wrongly seen shows.
    queries = 3 * random.standard_normal((batch, _NODES, _GROUP * heads, dim), np.float32)
    table = random.permutation(batch * pages).reshape(batch, pages).astype(np.int32)
    mask, depths = binary_tree(_NODES)
    masks = np.tile(mask, (batch, 1, 1))
    live = np.ones((batch, _NODES), bool)
    metadata = AttentionMetadata(
        page_table=jnp.asarray(table),
        prefix_lengths=jnp.asarray(prefixes),
        positions=jnp.asarray(prefixes[:, None] + depths),
        mask=jnp.asarray(masks),
        live=jnp.asarray(live),
    )

    inputs = jnp.asarray(queries), KVCache(jnp.asarray(entries, dtype), None), metadata
    found, expected = (
        np.asarray(jax.jit(function, static_argnums=(3, 4))(*inputs, dim**-0.5, window))
        for function in (attend, reference.attend)
    )
    return float(np.abs(found - expected).max())


def binary_tree(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The ancestor mask and the depths of a complete binary tree."""
    numbers = np.arange(1, nodes + 1, dtype=np.int32)
    ancestors = numbers[:, None] >> np.arange(nodes.bit_length())
    mask = (ancestors[..., None] == numbers).any(axis=1)
    return mask, mask.sum(axis=1, dtype=np.int32) - 1

"""The gated delta rule (Yang et al. 2024, arXiv 2412.06464) over trees.

A row decays the memory S, and then adds k uᵀ, where u = rate · (v - Sᵀk). A row's u is linear in
those of its ancestors, so one triangular solve gives them all, and S is read only once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.core.arrays import put
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.specs import Deltas, Heads, Live, Memories

_einsum = partial(jnp.einsum, precision="highest")


def _prefix_memories(memories: Memories, metadata: AttentionMetadata) -> Array:
    """Each sequence's memory after its prefix. A new one has zeros, whatever its seat holds."""
    return jnp.where(metadata.prefix_lengths[:, None, None, None] > 0, memories[metadata.seats], 0)


def _keep_rows(rows: Live, arrays: Any) -> Any:
    """Zeroes all other rows of each array, so that they neither decay nor update a memory."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(rows, range(2, x.ndim)), x, 0), arrays)


def gated_delta_rule(
    memories: Memories, deltas: Deltas, metadata: AttentionMetadata
) -> tuple[Heads, Any]:
    queries, keys, values, log_decays, rates = _keep_rows(metadata.live, deltas)
    queries, keys = (x.repeat(values.shape[2] // x.shape[2], axis=2) for x in (queries, keys))
    memory = _prefix_memories(memories, metadata)
    sees = metadata.mask.astype(jnp.float32)
    # The decay from row j to its descendant i. Each such sum is taken afresh, since a difference
    # of running sums would lose its digits.
    between = jnp.exp(_einsum("bik,bkh,bjk->bhij", sees, log_decays, 1 - sees)) * sees[:, None]
    since_prefix = jnp.exp(_einsum("bik,bkh->bhi", sees, log_decays))[..., None]

    def of_prefix(probes: Heads) -> Array:
        """What each row's query or key reads from the prefix's memory."""
        return since_prefix * _einsum("bihk,bhkv->bhiv", probes, memory)

    def of_rows(probes: Heads) -> Array:
        """The weight with which each row's query or key reads each ancestor's update."""
        return between * _einsum("bihk,bjhk->bhij", probes, keys)

    rates = rates.swapaxes(1, 2)[..., None]
    updates = jax.lax.linalg.triangular_solve(
        rates * of_rows(keys),
        rates * (values.swapaxes(1, 2) - of_prefix(keys)),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    outputs = of_prefix(queries) + _einsum("bhij,bhjv->bhiv", of_rows(queries), updates)
    return outputs.swapaxes(1, 2), (keys, updates.swapaxes(1, 2), log_decays)


def update_state(
    memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live
) -> Memories:
    keys, updates, log_decays = _keep_rows(kept, trace)
    later = jnp.triu(jnp.ones((kept.shape[1],) * 2), 1)
    remaining = jnp.exp(_einsum("jk,bkh->bjh", later, log_decays))  # of each update, at the end
    memory = jnp.exp(log_decays.sum(axis=1))[..., None, None] * _prefix_memories(memories, metadata)
    memory += _einsum("bjhk,bjhv->bhkv", keys * remaining[..., None], updates)
    return put(memories, metadata.seats, memory)

"""Turns a pass's metadata into what the kernels read. XLA computes each array once for a pass."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pallas_kernels.hopper.attention import PAGE_SIZE, Queries
from pallas_kernels.hopper.delta_rule import Walks
from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Group, Metadata, groups_of, join_groups


def is_causal(metadata: AttentionMetadata) -> bool:
    return metadata.is_causal or metadata.nodes == 1


def cache_slots(metadata: Metadata) -> Int[Array, "tokens"]:
    """Each flat token's place among all slots of the KV cache, or -1 if it is padding."""

    def of_rectangle(rectangle: AttentionMetadata) -> Array:
        nodes = jnp.arange(rectangle.first_node, rectangle.nodes)
        entries, slots = jnp.divmod(rectangle.prefix_lengths[:, None] + nodes, PAGE_SIZE)
        return take(rectangle.page_table, entries) * PAGE_SIZE + slots

    slots = join_groups(metadata, [of_rectangle(group.metadata) for group in groups_of(metadata)])
    return jnp.where(metadata.live, slots, -1).ravel()


def _seen_nodes(
    rectangle: AttentionMetadata, base: Int[Array, "batch"], multiple: int = 1
) -> Int[Array, "batch rows depths"]:
    """`base` plus the node that each row sees at each depth, for a `multiple` of depths.

    Here and in `_count`, an addition after the reduction would cost a launch of its own.
    """
    nodes = jnp.arange(rectangle.nodes)
    depths = rectangle.positions - rectangle.prefix_lengths[:, None]
    wanted = jnp.arange(-(-rectangle.nodes // multiple) * multiple)
    is_there = rectangle.mask[:, :, None] & (depths[:, None] == wanted[:, None])[:, None]
    return (base[:, None, None, None] + jnp.where(is_there, nodes, 0)).max(axis=-1)


def _count(
    flags: Bool[Array, "batch rows nodes"], base: Int[Array, "batch"]
) -> Int[Array, "batch rows"]:
    """`base` plus the number of each row's flags."""
    is_first = jnp.arange(flags.shape[-1]) == 0
    return (flags + jnp.where(is_first, base[:, None, None], 0)).sum(axis=-1, dtype=jnp.int32)


def queries_of(group: Group) -> Queries:
    rectangle = group.metadata
    prefix = rectangle.prefix_lengths
    counts = rectangle.live.sum(axis=1, dtype=jnp.int32)
    queries = Queries(rectangle.page_table, prefix, group.offsets, counts, rectangle.row_positions)
    if is_causal(rectangle):
        return queries
    # A node that lies at its own depth has only such ancestors.
    is_in_place = rectangle.positions == prefix[:, None] + jnp.arange(rectangle.nodes)
    return queries._replace(
        ends=_count(rectangle.mask, prefix),
        settled=_count(rectangle.mask & is_in_place[:, None], prefix),
        # With one shape for all levels of a draft, their kernels are traced and compiled once.
        slots=_seen_nodes(rectangle, prefix, multiple=64),
    )


def walks_to_rows(group: Group) -> Walks:
    """One walk through all of a sequence's consecutive tokens, or one to each node of its tree."""
    rectangle = group.metadata
    if is_causal(rectangle):
        return walks_through(rectangle, group.offsets, rectangle.live)
    assert rectangle.seats is not None
    tokens = _seen_nodes(rectangle, group.offsets)
    counts = (rectangle.mask & rectangle.live[..., None]).sum(axis=-1, dtype=jnp.int32)
    return Walks(rectangle.seats, rectangle.prefix_lengths, tokens, counts)


def walks_through(
    rectangle: AttentionMetadata, offsets: Int[Array, "batch"], kept: Bool[Array, "batch rows"]
) -> Walks:
    """One walk for each sequence, through its `kept` rows, which form a path."""
    assert rectangle.seats is not None
    if is_causal(rectangle):
        tokens = offsets[:, None, None] + jnp.arange(kept.shape[1])
    else:
        tokens = _seen_nodes(rectangle.replace(mask=kept[:, None]), offsets)
    counts = kept.sum(axis=1, dtype=jnp.int32)[:, None]
    return Walks(rectangle.seats, rectangle.prefix_lengths, tokens, counts)

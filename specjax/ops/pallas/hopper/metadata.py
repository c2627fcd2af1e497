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


def _seen_nodes(rectangle: AttentionMetadata) -> tuple[Int[Array, "batch rows nodes"], Array]:
    """The node that each row sees at each depth, and how many it sees."""
    nodes = jnp.arange(rectangle.nodes)
    depths = rectangle.positions - rectangle.prefix_lengths[:, None]
    is_there = rectangle.mask[:, :, None] & (depths[:, None] == nodes[:, None])[:, None]
    return jnp.where(is_there, nodes, 0).max(axis=-1), rectangle.mask.sum(axis=-1, dtype=jnp.int32)


def queries_of(group: Group) -> Queries:
    rectangle = group.metadata
    prefix = rectangle.prefix_lengths
    counts = rectangle.live.sum(axis=1, dtype=jnp.int32)
    queries = Queries(rectangle.page_table, prefix, group.offsets, counts, rectangle.row_positions)
    if is_causal(rectangle):
        return queries
    nodes, depths = _seen_nodes(rectangle)
    # A node that lies at its own depth has only such ancestors.
    is_in_place = rectangle.positions == prefix[:, None] + jnp.arange(rectangle.nodes)
    settled = (rectangle.mask & is_in_place[:, None]).sum(axis=-1, dtype=jnp.int32)
    return queries._replace(
        ends=prefix[:, None] + depths,
        settled=prefix[:, None] + settled,
        slots=prefix[:, None, None] + nodes,
    )


def walks_to_rows(group: Group) -> Walks:
    """One walk through all of a sequence's consecutive tokens, or one to each node of its tree."""
    rectangle = group.metadata
    if is_causal(rectangle):
        return walks_through(rectangle, group.offsets, rectangle.live)
    assert rectangle.seats is not None
    nodes, counts = _seen_nodes(rectangle)
    tokens = group.offsets[:, None, None] + nodes
    counts = jnp.where(rectangle.live, counts, 0)
    return Walks(rectangle.seats, rectangle.prefix_lengths, tokens, counts)


def walks_through(
    rectangle: AttentionMetadata, offsets: Int[Array, "batch"], kept: Bool[Array, "batch rows"]
) -> Walks:
    """One walk for each sequence, through its `kept` rows, which form a path."""
    assert rectangle.seats is not None
    rows = jnp.arange(kept.shape[1])
    if not is_causal(rectangle):
        rows = _seen_nodes(rectangle.replace(mask=kept[:, None]))[0][:, 0]
    tokens = (offsets[:, None] + rows)[:, None]
    counts = kept.sum(axis=1, dtype=jnp.int32)[:, None]
    return Walks(rectangle.seats, rectangle.prefix_lengths, tokens, counts)

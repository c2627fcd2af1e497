"""What the attention kernels are given, and the shared memory that they work in."""

from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.problem import Layer

# A stored lane has its peak and its total after its sums. This width avoids bank conflicts.
STATISTICS = 8


class Queries(NamedTuple):
    """A rectangle of [batch, rows] queries among the flat tokens. Live rows come first.

    A row sees its sequence's prefix, and then one node at each position up to its `ends`.
    """

    page_table: Int[Array, "batch pages"]
    prefix_lengths: Int[Array, "batch"]
    offsets: Int[Array, "batch"]  # of each sequence's first row, among the flat tokens
    counts: Int[Array, "batch"]  # of live rows
    positions: Int[Array, "batch rows"]
    # If these are None, each row sees all slots up to its own position.
    ends: Int[Array, "batch rows"] | None = None
    settled: Int[Array, "batch rows"] | None = None  # before this position, slots are positions
    slots: Int[Array, "batch rows nodes"] | None = None  # by position, from the prefix's end on


class Arrays(NamedTuple):
    heads: Float[Array, "kv_heads folded dim"]
    entries: Shaped[Array, "pages slots keys_then_values"]
    scales: Float[Array, "pages slots vectors"] | None
    sinks: Float[Array, "kv_heads tile"] | None
    lowest: Int[Array, "batch folded"] | None  # the first position in each row's window
    lanes: Float[Array, "kv_heads parts lanes folded stored"] | None


class Buffers(NamedTuple):
    queries: Any
    keys: Any
    values: Any
    widened: Any  # a page of int8 keys and one of values, in the queries' type
    page_arrived: Any
    result: Any
    lanes: Any = None
    lanes_arrived: Any = None


class Plan(NamedTuple):
    layer: Layer
    group: int  # query heads for each key head
    lanes: int
    tile_tokens: int


def lane_stride(group: int) -> int:
    """The rows that are copied for a token's lane, since a copy moves multiples of 128 bytes."""
    return pl.cdiv(group, 4) * 4

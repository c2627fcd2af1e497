"""Which tokens one pass of a model computes, and where they lie in the paged KV cache."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

# Page tables are padded with this page, and padding rows write to it. No sequence owns it.
SPARE_PAGE = 0


class AttentionMetadata(struct.PyTreeNode):
    """The new tokens of each sequence, a draft tree or a chunk of its prompt, called nodes.

    Node n takes the cache slot `prefix_lengths + n`. The pass computes the last `rows` nodes;
    earlier passes have written the others. A row attends to the whole cached prefix, and to the
    nodes that `mask` allows: one at each position from the prefix's end on, without a gap. Rows
    that are not `live` are padding, and follow the live ones. They are not cached, and their
    activations may be anything, even NaN.
    """

    page_table: Int[Array, "batch pages"]
    prefix_lengths: Int[Array, "batch"]
    positions: Int[Array, "batch nodes"]
    mask: Bool[Array, "batch rows nodes"]
    live: Bool[Array, "batch rows"]
    seats: Int[Array, "batch"] | None = None  # request slots, which index a recurrent state
    lengths: Int[Array, "batch"] | None = None  # of the whole sequences, for LongRoPE
    # Whether the nodes are consecutive tokens, each of which sees itself and those before it.
    is_causal: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    @partial(jax.jit, static_argnames=("cls", "rows"))
    def causal(
        cls,
        page_table: Int[Array, "batch pages"],
        start: Int[Array, "batch"],
        count: Int[Array, "batch"],
        rows: int,
    ) -> "AttentionMetadata":
        """`count` consecutive tokens from position `start`, padded to `rows`."""
        offsets = jnp.arange(rows, dtype=jnp.int32)
        mask = jnp.broadcast_to(offsets[:, None] >= offsets, (len(start), rows, rows))
        live = offsets < count[:, None]
        return cls(page_table, start, start[:, None] + offsets, mask, live, is_causal=True)

    @property
    def nodes(self) -> int:
        return self.positions.shape[1]

    @property
    def first_node(self) -> int:
        """The node that the first row computes."""
        return self.nodes - self.live.shape[1]

    @property
    def row_positions(self) -> Int[Array, "batch rows"]:
        return self.positions[:, self.first_node :]

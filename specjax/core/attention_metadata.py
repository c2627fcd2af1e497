"""What one pass of a model covers, and where it lies in the paged cache."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

# Page tables are padded with this page, and padding rows write to it. No sequence owns it.
SPARE_PAGE = 0


class AttentionMetadata(struct.PyTreeNode):
    """Nodes that follow each sequence's cached prefix, in the slots after it.

    The pass computes the last `rows` of the nodes; earlier passes have written the others. A row
    sees the prefix and the nodes that `mask` allows. Rows that are not `live` are padding: they
    are not cached, and what they hold is unspecified, even NaN.
    """

    page_table: Int[Array, "batch pages"]
    prefix_lengths: Int[Array, "batch"]
    positions: Int[Array, "batch nodes"]
    mask: Bool[Array, "batch rows nodes"]
    live: Bool[Array, "batch rows"]
    seats: Int[Array, "batch"] | None = None  # for a model with a recurrent state
    lengths: Int[Array, "batch"] | None = None  # of the whole sequences, for LongRoPE

    @classmethod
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
        return cls(page_table, start, start[:, None] + offsets, mask, offsets < count[:, None])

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

"""Draft trees on the device. A chain is a tree, and plain decoding is the tree of one node."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import NO_TOKEN, first_true, take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.sequences import Sequences


class Tree(struct.PyTreeNode):
    """A batch of draft trees, as each node's token and the index of its parent.

    Node 0, the root, is the last committed token and is its own parent. A parent precedes its
    children. Only the first `count` nodes are live, and the rest are padding.
    """

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]
    count: Int[Array, "batch"]

    @classmethod
    @partial(jax.jit, static_argnames="cls")
    def trimmed(
        cls,
        tokens: Int[Array, "batch nodes"],
        parents: Int[Array, "batch nodes"],
        active: Bool[Array, "batch"],
    ) -> "Tree":
        """A tree that ends at its last real token. A `NO_TOKEN` before that becomes token 0."""
        present = tokens != NO_TOKEN
        count = jnp.max(jnp.where(present, jnp.arange(1, tokens.shape[1] + 1), 0), axis=1)
        return cls(jnp.where(present, tokens, 0), parents, count * active)

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    @property
    def live(self) -> Bool[Array, "batch nodes"]:
        return jnp.arange(self.size) < self.count[:, None]

    @property
    @jax.jit
    def ancestors(self) -> Bool[Array, "batch nodes nodes"]:
        """[b, i, j] says whether j is on the path from the root to i, both ends included."""
        nodes = jnp.arange(self.size)
        reached = jnp.broadcast_to(nodes[:, None] == nodes, (*self.tokens.shape, self.size))
        # Pointer jumping: each iteration doubles the distance that has been followed upwards.
        jump = self.parents
        for _ in range((self.size - 1).bit_length()):
            reached = jnp.maximum(reached, take(reached, jump))
            jump = take(jump, jump)
        return reached

    @property
    @jax.jit
    def depths(self) -> Int[Array, "batch nodes"]:
        return self.ancestors.sum(axis=-1, dtype=jnp.int32) - 1

    @jax.jit
    def along_paths(self, chances: Float[Array, "batch nodes"]) -> Float[Array, "batch nodes"]:
        """The product of the probabilities `chances` along each node's path, without the root."""
        drafted = self.ancestors & (jnp.arange(self.size) > 0)
        return jnp.where(drafted, chances[:, None], 1).prod(axis=-1)

    @partial(jax.jit, static_argnames="length")
    def path_to(self, node: Int[Array, "batch"], length: int) -> Int[Array, "batch length"]:
        """The nodes from the root to `node`, padded with 0."""
        at_depth = self.depths[:, None] == jnp.arange(length)[:, None]
        on_path = take(self.ancestors, node)[:, None]
        return jnp.max(jnp.where(at_depth & on_path, jnp.arange(self.size), 0), axis=-1)

    @jax.jit
    def cut_at(self, unwanted: Bool[Array, "batch nodes"]) -> "Tree":
        """Drops the first unwanted drafted node and all later ones."""
        drafted = jnp.arange(self.size) > 0
        return self.replace(count=jnp.minimum(self.count, first_true(unwanted & drafted)))

    def attention_metadata(
        self, sequences: Sequences, first: int = 0, behind: Int[Array, "batch"] | int = 0
    ) -> AttentionMetadata:
        """Describes a pass over the nodes from `first` on, each attending to its ancestors.

        `behind` is the number of positions by which a drafter's KV cache lags the target's.
        """
        start = jnp.maximum(sequences.lengths - 1 - behind, 0)
        positions = start[:, None] + self.depths
        mask = self.ancestors[:, first:]
        live = self.live[:, first:]
        return AttentionMetadata(
            sequences.page_table, start, positions, mask, live, sequences.seats, sequences.lengths
        )

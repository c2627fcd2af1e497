"""A pass over several groups of sequences, whose tokens lie end to end.

A step's draft trees and its chunks of prompts have rectangles of different shapes. Products, norms
and MLPs run on the flat tokens of both, so the weights are read once. Only attention and recurrent
layers need the groups apart.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from specjax.core.arrays import first_true
from specjax.core.attention_metadata import AttentionMetadata


class Group(struct.PyTreeNode):
    """A rectangle of rows, which takes the `size` flat tokens from `start`.

    If that is a token for each row, the group is dense: packing it is a reshape. Otherwise its
    live rows, which come first in each sequence, lie end to end. At most `size` may be live.
    """

    metadata: AttentionMetadata
    start: int = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)

    @property
    def is_dense(self) -> bool:
        return self.size == self.metadata.live.size

    @property
    def _counts(self) -> Int[Array, "batch"]:
        return self.metadata.live.sum(axis=1, dtype=jnp.int32)

    @property
    def offsets(self) -> Int[Array, "batch"]:
        """The flat index of each sequence's first row."""
        batch, rows = self.metadata.live.shape
        if self.is_dense:
            return self.start + rows * jnp.arange(batch, dtype=jnp.int32)
        return self.start + jnp.cumsum(self._counts) - self._counts

    @property
    def live(self) -> Bool[Array, "1 size"]:
        """Which of the group's flat tokens are not padding."""
        if self.is_dense:
            return self.metadata.live.reshape(1, -1)
        return jnp.arange(self.size)[None] < self._counts.sum()

    @jax.jit
    def pack(self, rectangle: Shaped[Array, "batch rows ..."]) -> Shaped[Array, "1 size ..."]:
        """The group's own part of the flat tokens."""
        batch, rows, *rest = rectangle.shape
        if self.is_dense:
            return rectangle.reshape(1, self.size, *rest)
        flat_index = self.start + jnp.arange(self.size)
        ends = self.offsets + self._counts
        sequence = jnp.minimum(first_true(flat_index[:, None] < ends), batch - 1)
        row = jnp.minimum(flat_index - self.offsets[sequence], rows - 1)
        return rectangle[sequence, row][None]

    @jax.jit
    def unpack(self, flat: Shaped[Array, "1 tokens ..."]) -> Shaped[Array, "batch rows ..."]:
        """The group's rectangle, from the flat tokens of all groups."""
        batch, rows = self.metadata.live.shape
        if self.is_dense:
            own = flat[0, self.start : self.start + self.size]
            return own.reshape(batch, rows, *flat.shape[2:])
        flat_index = self.offsets[:, None] + jnp.arange(rows)
        return flat[0, jnp.minimum(flat_index, self.start + self.size - 1)]


class PackedMetadata(struct.PyTreeNode):
    """Takes the place of `AttentionMetadata` in a pass whose activations are [1, tokens, ...].

    No sequence is in two groups, and none reads what another writes in the same pass.
    """

    groups: tuple[Group, ...]
    live: Bool[Array, "1 tokens"]

    @classmethod
    def of(cls, rectangles: Sequence[tuple[AttentionMetadata, int]]) -> "PackedMetadata":
        """Takes each group's metadata and its number of flat tokens."""
        groups = []
        start = 0
        for metadata, size in rectangles:
            groups.append(Group(metadata, start, size))
            start += size
        return cls(tuple(groups), jnp.concatenate([group.live for group in groups], axis=1))

    def pack(self, rectangles: Sequence[Any]) -> Shaped[Array, "1 tokens ..."]:
        """Takes an array of [batch, rows, ...] for each group."""
        pairs = zip(self.groups, rectangles, strict=True)
        return jnp.concatenate([group.pack(rectangle) for group, rectangle in pairs], axis=1)

    @property
    def row_positions(self) -> Int[Array, "1 tokens"]:
        return self.pack([group.metadata.row_positions for group in self.groups])


Metadata = AttentionMetadata | PackedMetadata


def groups_of(metadata: Metadata) -> tuple[Group, ...]:
    """The groups of a pass. A plain rectangle counts as one dense group."""
    if isinstance(metadata, PackedMetadata):
        return metadata.groups
    return (Group(metadata, 0, metadata.live.size),)


def join_groups(metadata: Metadata, rectangles: Sequence[Array]) -> Array:
    """An array laid out as the pass's activations are, from one rectangle for each group."""
    if isinstance(metadata, AttentionMetadata):
        (rectangle,) = rectangles
        return rectangle
    return metadata.pack(rectangles)

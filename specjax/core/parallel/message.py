"""What one stage of a pipeline sends to the next, as few flat arrays."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from specjax.core.parallel.tensor_parallel import MODEL


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Message(struct.PyTreeNode):
    """A pytree as one array for each type, since the host spends time on every array.

    All of a replica's shards hold the same values. So each sends only its share of them, and the
    receiving shards gather the shares over their own, faster links.
    """

    shares: dict[str, Array]
    structure: Any = struct.field(pytree_node=False)
    entries: tuple[_Entry, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, contents: Any) -> "Message":
        leaves, structure = jax.tree.flatten(contents)
        entries = tuple(_Entry(leaf.shape, leaf.dtype.name) for leaf in leaves)
        shards = jax.lax.axis_size(MODEL)
        shares = {}
        for dtype in sorted({entry.dtype for entry in entries}):
            flat = jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == dtype])
            by_shard = jnp.pad(flat, (0, -flat.size % shards)).reshape(shards, -1)
            shares[dtype] = by_shard[jax.lax.axis_index(MODEL)]
        return cls(shares, structure, entries)

    def open(self) -> Any:
        unread = jax.lax.all_gather(self.shares, MODEL, tiled=True)
        leaves = []
        for shape, dtype in self.entries:
            leaf, unread[dtype] = jnp.split(unread[dtype], [math.prod(shape)])
            leaves.append(leaf.reshape(shape))
        return jax.tree.unflatten(self.structure, leaves)

    @property
    def content_shapes(self) -> Any:
        leaves = [jax.ShapeDtypeStruct(*entry) for entry in self.entries]
        return jax.tree.unflatten(self.structure, leaves)

"""A tree that grows by levels, and so need not follow its parents to know its paths."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from specjax.core.arrays import take
from specjax.core.tree import Tree


class LeveledTree(Tree):
    """A level's nodes are all live, or none is."""

    known_ancestors: Bool[Array, "batch nodes nodes"]
    level_sizes: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def of_roots(cls, roots: Int[Array, "batch"], active: Bool[Array, "batch"]) -> "LeveledTree":
        tokens = roots[:, None]
        ancestors = jnp.ones((len(roots), 1, 1), bool)
        return cls(tokens, jnp.zeros_like(tokens), active.astype(jnp.int32), ancestors, (1,))

    @property
    def ancestors(self) -> Bool[Array, "batch nodes nodes"]:
        return self.known_ancestors

    @property
    def depths(self) -> Int[Array, "batch nodes"]:
        depths = np.arange(len(self.level_sizes), dtype=np.int32).repeat(self.level_sizes)
        return jnp.broadcast_to(depths, self.tokens.shape)

    @jax.jit
    def with_level(
        self,
        tokens: Int[Array, "batch new"],
        parents: Int[Array, "#batch new"],
        is_live: Array | bool = True,
    ) -> "LeveledTree":
        """Adds children of the last level's nodes. They are live only if their parents are too."""
        batch, new = tokens.shape
        parents = jnp.broadcast_to(parents, tokens.shape)
        themselves = jnp.broadcast_to(np.eye(new, dtype=bool), (batch, new, new))
        new_rows = jnp.concatenate([take(self.ancestors, parents), themselves], axis=2)
        old_rows = jnp.pad(self.ancestors, ((0, 0), (0, 0), (0, new)))
        return LeveledTree(
            tokens=jnp.hstack([self.tokens, tokens]),
            parents=jnp.hstack([self.parents, parents]),
            count=self.count + new * (is_live & (self.count == self.size)),
            known_ancestors=jnp.concatenate([old_rows, new_rows], axis=1),
            level_sizes=(*self.level_sizes, new),
        )

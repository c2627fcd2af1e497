"""Tensor parallelism: which axes are cut among a replica's devices, and how shards combine.

The whole round runs under `shard_map`, so a module holds one shard and combines them itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

DATA, MODEL = "data", "model"
_CUT_AXES = ("mlp", "vocab")  # and every `HeadAxis`; all others are repeated


class HeadAxis(NamedTuple):
    """Attention heads, which stay whole and beside the key head that they read."""

    kv_heads: int
    dim: int


Axis = str | HeadAxis


class ShardIndex(NamedTuple):
    """Shards are of one size, so some repeat a neighbour's entries. A sum takes only the `owned`.

    That is also how a key head comes to serve several devices.
    """

    places: np.ndarray  # [shard, entry]
    owned: np.ndarray


def _deal(count: int, hands: int, hand: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    each = -(-count // hands)
    dealt = hand[:, None] * each + np.arange(each)
    return np.minimum(dealt, count - 1), dealt < count


@dataclass(frozen=True)
class TensorParallel:
    """A model in `degree` shards, which repeat along a replica of `tp_size` devices."""

    degree: int = 1
    tp_size: int = 1

    def cuts(self, axis: Axis) -> bool:
        return self.degree > 1 and (isinstance(axis, HeadAxis) or axis in _CUT_AXES)

    def cut(self, size: int, axis: Axis) -> ShardIndex:
        groups, unit = axis if isinstance(axis, HeadAxis) else (1, 1)
        members, sharers = size // (groups * unit), max(self.degree // groups, 1)
        shards = np.arange(self.degree)
        group, own_group = _deal(groups, self.degree, shards // sharers)
        member, own_member = _deal(members, sharers, shards % sharers)
        units = (group[:, :, None] * members + member[:, None]).reshape(self.degree, -1)
        owned = (own_group[:, :, None] & own_member[:, None]).reshape(self.degree, -1)
        places = (units[..., None] * unit + np.arange(unit)).reshape(self.degree, -1)
        return ShardIndex(places, owned.repeat(unit, axis=1))

    def share(self, size: int, axis: Axis) -> int:
        """The size of the axis on one device."""
        return self.cut(size, axis).places.shape[1] if self.cuts(axis) else size

    def sum(self, x: Array) -> Array:
        return x if self.degree == 1 else jax.lax.psum(x, MODEL, axis_index_groups=self._groups)

    def join(self, x: Array) -> Array:
        """Along the last axis."""
        groups = self._groups
        return jax.lax.all_gather(x, MODEL, axis_index_groups=groups, axis=x.ndim - 1, tiled=True)

    @property
    def _groups(self) -> list[list[int]] | None:
        if self.degree == self.tp_size:
            return None
        return np.arange(self.tp_size).reshape(-1, self.degree).tolist()

"""Tensor parallelism: which axes are sharded over a replica's devices, and how shards combine.

The whole round runs under `shard_map`, so each module holds one shard of its weights, and calls the
collective operations itself.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

# The mesh's axes. Only a pipeline has the first.
STAGE = "stage"
DATA = "data"
MODEL = "model"
_CUT_AXES = ("mlp", "vocab")  # these and every `HeadAxis` are sharded; all others are replicated
# The inner axis of routed experts. It is sharded as "mlp" is, unless whole experts are.
EXPERT_MLP = "expert_mlp"
_MLP_UNITS = (128, 64, 32)
_MOST_PADDING = 1 / 8


class HeadAxis(NamedTuple):
    """An axis of attention heads. No head is split, and a query head stays with its KV head."""

    kv_heads: int
    dim: int


Axis = str | HeadAxis


class ShardIndex(NamedTuple):
    """The entries of an axis that each shard holds.

    All shards have one size, so an entry may be held by several: as padding, or when there are
    fewer KV heads than devices. Exactly one copy is `owned`, and only that one counts in a sum.
    """

    places: np.ndarray  # [shard, entry]: the index along the whole axis
    owned: np.ndarray  # [shard, entry]


def _split_evenly(count: int, parts: int, part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits `range(count)` into equal parts, padded with its last index.

    Returns the indices in each part that `part` names, and which of them are not padding.
    """
    size = math.ceil(count / parts)
    indices = part[:, None] * size + np.arange(size)
    return np.minimum(indices, count - 1), indices < count


@dataclass(frozen=True)
class TensorParallel:
    """A model in `degree` shards. If `tp_size` is larger, the shards repeat over the devices."""

    degree: int = 1
    tp_size: int = 1
    expert_parallel: bool = False  # whether a shard has some experts whole, not a part of each

    def cuts(self, axis: Axis) -> bool:
        if axis == EXPERT_MLP:
            return self.degree > 1 and not self.expert_parallel
        return self.degree > 1 and (isinstance(axis, HeadAxis) or axis in _CUT_AXES)

    def spreads_experts(self, axes: tuple[Axis, ...]) -> bool:
        """Whether a stack of matrices with these axes is sharded by whole experts."""
        return self.degree > 1 and self.expert_parallel and EXPERT_MLP in axes

    def experts_by_shard(self, count: int) -> np.ndarray:
        """[shard, expert]. Any padding repeats the last expert, and gets no token."""
        return _split_evenly(count, self.degree, np.arange(self.degree))[0]

    def cut(self, size: int, axis: Axis) -> ShardIndex:
        """Shards an axis of `size` entries.

        The axis consists of groups (the heads that share a KV head), and each group of members
        (heads) of `unit` entries. Whole groups are spread over the shards. If there are fewer
        groups than shards, each group's members are spread over several.
        """
        groups = axis.kv_heads if isinstance(axis, HeadAxis) else 1
        unit = axis.dim if isinstance(axis, HeadAxis) else 1
        if axis in ("mlp", EXPERT_MLP):
            unit = self._mlp_unit(size)
        members = size // (groups * unit)
        shards_per_group = max(self.degree // groups, 1)
        shards = np.arange(self.degree)
        group, own_group = _split_evenly(groups, self.degree, shards // shards_per_group)
        member, own_member = _split_evenly(members, shards_per_group, shards % shards_per_group)
        units = (group[:, :, None] * members + member[:, None]).reshape(self.degree, -1)
        owned = (own_group[:, :, None] & own_member[:, None]).reshape(self.degree, -1)
        places = (units[..., None] * unit + np.arange(unit)).reshape(self.degree, -1)
        return ShardIndex(places, owned.repeat(unit, axis=1))

    def _mlp_unit(self, size: int) -> int:
        """Shards of an MLP are whole tiles and groups of quantised weights, if that pads little."""
        for unit in _MLP_UNITS:
            padded = math.ceil(size / (unit * self.degree)) * unit * self.degree
            if size % unit == 0 and padded <= size * (1 + _MOST_PADDING):
                return unit
        return 1

    def share(self, size: int, axis: Axis) -> int:
        """The size of the axis on one device."""
        return self.cut(size, axis).places.shape[1] if self.cuts(axis) else size

    def sum(self, x: Array) -> Array:
        """An all-reduce over the shards."""
        return x if self.degree == 1 else jax.lax.psum(x, MODEL, axis_index_groups=self._groups)

    def join(self, x: Array) -> Array:
        """An all-gather over the shards, along the last axis."""
        groups = self._groups
        return jax.lax.all_gather(x, MODEL, axis_index_groups=groups, axis=x.ndim - 1, tiled=True)

    @property
    def _groups(self) -> list[list[int]] | None:
        """The sets of devices that each hold one copy of the model, or None if there is one set."""
        if self.degree == self.tp_size:
            return None
        return np.arange(self.tp_size).reshape(-1, self.degree).tolist()

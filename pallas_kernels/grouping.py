"""Sorts the rows of a mixture of experts into tiles, each of which needs only one expert."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

UNUSED = -1


class ExpertTiles(NamedTuple):
    """Tiles in use come first, in the order of their experts. Other rows repeat token 0."""

    experts: Int[Array, "tiles"]  # or `UNUSED`
    tokens: Int[Array, "rows"]  # the token in each row of the tiles
    rows: Int[Array, "tokens count"]  # where each token meets each of its experts; 0 for padding


def most_tiles(choices: int, num_experts: int, tile: int) -> int:
    """Each expert in use may leave one tile almost empty."""
    return min(choices, (choices + num_experts * (tile - 1)) // tile)


def group_by_expert(
    experts: Int[Array, "tokens count"],
    live: Bool[Array, "tokens"],
    num_experts: int,
    tile: int,
    held: Bool[Array, "..."] | None = None,
) -> ExpertTiles:
    """A counting sort, which pads each expert's rows to whole tiles of `tile` rows.

    `held` has an entry for each of `experts`. Those that it leaves out get no row.
    """
    tokens, count = experts.shape
    tiles = most_tiles(experts.size, num_experts, tile)
    if held is not None:
        experts = jnp.where(held.reshape(experts.shape), experts, UNUSED)
    elif tokens == 1:  # its experts differ, so each has a tile
        rows = tile * jnp.arange(count, dtype=jnp.int32)[None]
        own = jnp.where(live, jnp.clip(experts[0], 0, num_experts - 1), UNUSED)
        return ExpertTiles(own, jnp.zeros(tiles * tile, jnp.int32), rows)

    chosen = (experts[..., None] == jnp.arange(num_experts)) & live[:, None, None]
    chosen = chosen.reshape(experts.size, num_experts)
    so_far = chosen.cumsum(axis=0, dtype=jnp.int32)
    tile_counts = (so_far[-1] + tile - 1) // tile
    tile_ends = tile_counts.cumsum()
    rows = jnp.where(chosen, (tile_ends - tile_counts) * tile + so_far - 1, 0).sum(axis=1)

    own = (jnp.arange(tiles)[:, None] >= tile_ends).sum(axis=1, dtype=jnp.int32)
    choosers = jnp.where(chosen.any(axis=1), jnp.arange(experts.size) // count, 0)
    return ExpertTiles(
        experts=jnp.where(own < num_experts, own, UNUSED),
        tokens=jnp.zeros(tiles * tile, jnp.int32).at[rows].max(choosers),
        rows=rows.reshape(tokens, count),
    )

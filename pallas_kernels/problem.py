"""What attention is given, and how the TPU's and Triton's kernels cut it into tiles and blocks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

MASKED = -1e30


class Layer(NamedTuple):
    """The static choices of an attention layer."""

    scale: float
    window: int | None = None
    cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    # In latent attention, a slot holds one key, and its last `latent_dim` numbers are the value.
    latent_dim: int | None = None

    def kv_heads(self, slot_width: int, dim: int) -> int:
        return 1 if self.latent_dim else slot_width // (2 * dim)

    def capped(self, scaled_scores: Array) -> Array:
        if self.cap is None:
            return scaled_scores
        return self.cap * jnp.tanh(scaled_scores * (1 / self.cap))


class AttentionMetadata(NamedTuple):
    """The nodes in the slots after each sequence's prefix. The last `rows` are the queries.

    A row sees the prefix and the nodes that `mask` allows. Slots after the last that a live row
    sees may hold anything, and pages after that are not read. Earlier values must be finite.
    """

    page_table: Int[Array, "batch pages"]
    prefix_lengths: Int[Array, "batch"]
    positions: Int[Array, "batch nodes"]
    mask: Bool[Array, "batch rows nodes"]
    live: Bool[Array, "batch rows"]


class MaskInfo(NamedTuple):
    """What each row attends to. Tiles are of folded rows (see `fold`).

    The tail is the blocks from the one where the prefix ends. Only it needs a mask, so the mask
    does not grow with the context.
    """

    first_blocks: Int[Array, "batch tiles"]  # the first block that a tile's window reaches
    tail_blocks: Int[Array, "batch"]  # the block in which the prefix ends
    ends: Int[Array, "batch tiles"]  # after the last visible slot; 0 if no row is live
    tail_mask: Bool[Array, "batch rows depth block"]
    lowest: Int[Array, "batch folded"]  # the first slot in the window


def fold(
    queries: Float[Array, "batch rows heads dim"], kv_heads: int, tile: int
) -> Float[Array, "batch kv_heads folded dim"]:
    """All queries that read one key head become the rows of one product, in whole tiles."""
    batch, rows, _, dim = queries.shape
    grouped = queries.reshape(batch, rows, kv_heads, -1, dim).swapaxes(1, 2)
    return _pad(grouped.reshape(batch, kv_heads, -1, dim), 2, tile)


def unfold(
    folded: Float[Array, "batch kv_heads folded dim"], shape: tuple[int, ...]
) -> Float[Array, "batch rows heads dim"]:
    """`shape` is that of the queries."""
    batch, rows, heads, _ = shape
    _, kv_heads, _, dim = folded.shape
    grouped = folded[:, :, : rows * heads // kv_heads].reshape(batch, kv_heads, rows, -1, dim)
    return grouped.swapaxes(1, 2).reshape(batch, rows, heads, dim)


def fold_rows(
    by_row: Shaped[Array, "batch rows ..."], group: int, tile: int
) -> Shaped[Array, "batch folded ..."]:
    """Repeats each row's value for the `group` queries that `fold` makes of the row."""
    return _pad(by_row.repeat(group, axis=1), 1, tile)


def fold_sinks(
    sinks: Float[Array, "heads"], rows: int, kv_heads: int, tile: int
) -> Float[Array, "kv_heads folded 1"]:
    by_row = jnp.broadcast_to(sinks.astype(jnp.float32)[:, None], (1, rows, len(sinks), 1))
    return fold(by_row, kv_heads, tile)[0]


def mask_info(
    metadata: AttentionMetadata, window: int | None, group: int, tile: int, block: int
) -> MaskInfo:
    """The result is the same for all layers with one window, so XLA computes it once."""
    batch, rows, nodes = metadata.mask.shape
    prefix = metadata.prefix_lengths
    mask = metadata.mask & metadata.live[..., None]
    lowest = jnp.zeros((batch, rows), jnp.int32)
    if window is not None:
        lowest = jnp.maximum(metadata.positions[:, nodes - rows :] - window + 1, 0)
        mask &= metadata.positions[:, None] >= lowest[..., None]
    ends = jnp.max(jnp.where(mask, prefix[:, None, None] + jnp.arange(1, nodes + 1), 0), axis=-1)

    tail_blocks = prefix // block
    depth = -(-(nodes + block - 1) // block)
    slots = (tail_blocks * block)[:, None] + jnp.arange(depth * block)
    # A product moves the mask to its slots; a gather of single entries is slow on a TPU.
    is_node = slots[:, None] - prefix[:, None, None] == jnp.arange(nodes)[:, None]
    in_tree = jnp.einsum("brn,bns->brs", mask.astype(jnp.float32), is_node.astype(jnp.float32)) > 0
    in_prefix = (slots < prefix[:, None])[:, None] & (slots[:, None] >= lowest[..., None])
    tail_mask = (in_tree | in_prefix).reshape(batch, rows, depth, block)

    def by_tile(by_row: Array) -> Array:
        return fold_rows(by_row, group, tile).reshape(batch, -1, tile).max(axis=-1)

    # How far before the end of the prefix the rows of a tile look.
    reach = by_tile(jnp.where(metadata.live, jnp.maximum(prefix[:, None] - lowest, 0), 0))
    first_blocks = (prefix[:, None] - reach) // block
    return MaskInfo(
        first_blocks, tail_blocks, by_tile(ends), tail_mask, fold_rows(lowest, group, tile)
    )


def _pad(values: Array, axis: int, unit: int) -> Array:
    widths = [(0, 0)] * values.ndim
    widths[axis] = 0, -values.shape[axis] % unit
    return jnp.pad(values, widths)

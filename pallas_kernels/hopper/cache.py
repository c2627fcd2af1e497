"""What lies between a layer's projections and its attention: head norms, RoPE and the cache write.

A thread block takes one head of up to 64 tokens. A key head's block takes its value head too.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import BY_COLUMN, BY_ROW, ROWS, STRIP, across, down, load

_ANGLE_STRIP = 32  # float32 numbers in the 128 bytes that a copy moves at least

Strips = list[Array]  # a tile of heads in float32, cut into strips of columns


class Heads(NamedTuple):
    """The static layout of a row of projections: query heads, then key heads, then value heads."""

    queries: int
    kv_heads: int
    dim: int
    pairs: int  # that RoPE rotates
    keys_at: int | None  # the index of the first key head; None if nothing is cached
    values_at: int
    epsilons: tuple[float, ...]  # of the norms of queries, keys and values


class Inputs(NamedTuple):
    projected: Float[Array, "tokens columns"]
    slots: Int[Array, "tokens"]  # among all slots of the cache; -1 for padding
    angles: Float[Array, "tokens _"] | None  # as `join_angles` gives them
    norms: tuple[Float[Array, "dim"] | None, ...]  # the weights for queries, keys and values
    query_gains: Float[Array, "tokens"] | None = None


class _Results(NamedTuple):
    queries: Any
    entries: Any
    scales: Any


class _Buffers(NamedTuple):
    heads: Any  # [2, strips, ROWS, STRIP]: a query or key head, and a value head
    angles: Any
    queries: Any
    entries: Any
    scales: Any


def objection(pairs: int) -> str | None:
    if pairs % 8:
        return f"it rotates multiples of 16 numbers in a head, not {2 * pairs}"
    return None


def join_angles(cos: Float[Array, "tokens pairs"], sin: Float[Array, "tokens pairs"]) -> Array:
    joined = jnp.concatenate([cos, sin], axis=1)
    return jnp.pad(joined, ((0, 0), (0, -joined.shape[1] % _ANGLE_STRIP)))


@partial(jax.jit, static_argnames=("heads", "dtype", "interpret"))
def write(
    inputs: Inputs,
    entries: Shaped[Array, "pages slots keys_then_values"],
    scales: Float[Array, "pages slots vectors"] | None,
    heads: Heads,
    dtype: Any,
    interpret: Any = None,
) -> tuple[Float[Array, "kv_heads folded dim"] | None, Array, Array | None]:
    """Returns the queries in `dtype`, and the cache with the keys and values of the live tokens.

    The queries are folded: for each key head, each token's heads that read it. A tile of padding
    follows them, so that a tile can be read from any token.
    """
    tokens = len(inputs.projected)
    dim = heads.dim
    writes = heads.keys_at is not None
    if inputs.query_gains is not None:
        inputs = inputs._replace(query_gains=jnp.pad(inputs.query_gains, (0, ROWS)))

    folded = (heads.kv_heads, tokens * heads.queries // heads.kv_heads + ROWS, dim)
    queries = jax.lax.empty(folded, dtype) if heads.queries else None
    results = _Results(queries, *((entries, scales) if writes else (None, None)))
    results = jax.tree.map(jax.new_ref, results)
    angles = None
    if inputs.angles is not None:
        angle_strips = inputs.angles.shape[1] // _ANGLE_STRIP
        angles = layouts.strips((angle_strips, ROWS, _ANGLE_STRIP), jnp.float32)
    buffers = _Buffers(
        heads=layouts.strips((2, dim // STRIP, ROWS, STRIP), inputs.projected.dtype),
        angles=angles,
        queries=plgpu.SMEM((ROWS, dim), dtype),
        # A row that is copied must start at a multiple of 128 bytes, even in int8.
        entries=plgpu.SMEM((2, ROWS, pl.cdiv(dim, 128) * 128), entries.dtype),
        scales=plgpu.SMEM((2, ROWS), jnp.float32),
    )
    layouts.kernel(
        lambda *refs: _Block(heads, *refs).run(),
        name="rope_and_write",
        grid={"tile": pl.cdiv(tokens, ROWS), "head": heads.queries + writes * heads.kv_heads},
        scratch_types=[buffers],
        interpret=interpret,
    )(inputs, results)
    queries, *cache = jax.tree.map(jax.freeze, results)
    return (queries, *cache) if writes else (queries, entries, scales)


class _Block:
    def __init__(self, heads: Heads, inputs: Any, results: _Results, buffers: _Buffers) -> None:
        self.heads = heads
        self.inputs = inputs
        self.results = results
        self.buffers = buffers
        tokens = inputs.projected.shape[0]
        self.rows = min(tokens, ROWS)
        self.columns = math.gcd(heads.pairs, STRIP)  # so that RoPE pairs whole strips
        # The last tile is moved back into the array, and writes only the tokens that are its own.
        self.own_token = jax.lax.axis_index("tile") * ROWS
        self.first_token = jnp.minimum(self.own_token, tokens - self.rows)

    def run(self) -> None:
        head = jax.lax.axis_index("head")
        if self.results.queries is not None:
            pl.when(head < self.heads.queries)(partial(self.write_queries, head))
        if self.results.entries is not None:
            kv_head = head - self.heads.queries
            pl.when(kv_head >= 0)(partial(self.write_cache, kv_head))

    def fetch(self, heads: list[Any]) -> None:
        """Copies the angles, and one or two heads, to shared memory."""
        buffers = self.buffers
        tokens = pl.ds(self.first_token, self.rows)
        sources = [(self.inputs.projected, head * self.heads.dim) for head in heads]
        places = [buffers.heads.at[index] for index in range(len(heads))]
        if buffers.angles is not None:
            sources.append((self.inputs.angles, 0))
            places.append(buffers.angles)

        def copy_all(arrived: Any) -> None:
            for (array, start), place in zip(sources, places, strict=True):
                strips, _, width = place.shape
                for strip in range(strips):
                    columns = pl.ds(start + strip * width, width)
                    own = place.at[strip, : self.rows]
                    plgpu.copy_gmem_to_smem(array.at[tokens, columns], own, arrived)
            plgpu.barrier_wait(arrived)

        copies = sum(place.shape[0] for place in places)
        pl.run_scoped(copy_all, plgpu.Barrier(num_arrivals=copies))

    def strips_of(self, buffer: Any) -> Strips:
        whole = jnp.concatenate(
            [load(buffer.at[index]) for index in range(buffer.shape[0])], axis=1
        )
        starts = range(0, whole.shape[1], self.columns)
        return [whole[:, start : start + self.columns].astype(jnp.float32) for start in starts]

    def normalized(self, index: int, kind: int) -> Strips:
        """Fetched head `index`, after the norm of its kind: 0 to 2 for query, key and value."""
        strips = self.strips_of(self.buffers.heads.at[index])
        weight = self.inputs.norms[kind]
        if weight is None:
            return strips
        squares = sum((strip * strip).sum(axis=1) for strip in strips)
        scale = jax.lax.rsqrt(squares * (1 / self.heads.dim) + self.heads.epsilons[kind])
        scale = across(scale, self.columns)
        return [
            strip * scale * down(load(weight.at[self.strip(number)], BY_COLUMN))
            for number, strip in enumerate(strips)
        ]

    def strip(self, number: int) -> Any:
        return pl.ds(number * self.columns, self.columns)

    def rotated(self, strips: Strips) -> Strips:
        if self.buffers.angles is None:
            return strips
        angles = self.strips_of(self.buffers.angles)
        count = self.heads.pairs // self.columns
        strips = list(strips)
        for number in range(count):
            cos = angles[number]
            sin = angles[count + number]
            a = strips[number]
            b = strips[count + number]
            strips[number] = a * cos - b * sin
            strips[count + number] = b * cos + a * sin
        return strips

    def stage(self, strips: Strips, buffer: Any) -> None:
        for number, strip in enumerate(strips):
            layouts.store(buffer.at[:, self.strip(number)], strip.astype(buffer.dtype))

    def for_live_tokens(self, write_token: Any) -> None:
        """Calls `write_token(row of the tile, token, slot)`, and waits for its copies."""
        plgpu.commit_smem()

        @pl.loop(self.own_token - self.first_token, self.rows)
        def _(row: Array) -> None:
            token = self.first_token + row
            slot = self.inputs.slots[token]
            pl.when(slot >= 0)(partial(write_token, row, token, slot))

        plgpu.wait_smem_to_gmem(0)

    def write_queries(self, head: Array) -> None:
        self.fetch([head])
        queries = self.rotated(self.normalized(0, 0))
        if self.inputs.query_gains is not None:
            gains = load(self.inputs.query_gains.at[pl.ds(self.first_token, ROWS)], BY_ROW)
            queries = [strip * across(gains, self.columns) for strip in queries]
        self.stage(queries, self.buffers.queries)
        group = jnp.int32(self.heads.queries // self.heads.kv_heads)

        def write_token(row: Array, token: Array, slot: Array) -> None:
            folded = token * group + jax.lax.rem(head, group)
            place = self.results.queries.at[jax.lax.div(head, group), folded]
            plgpu.copy_smem_to_gmem(self.buffers.queries.at[row], place)

        self.for_live_tokens(write_token)

    def write_cache(self, head: Array) -> None:
        heads, buffers, results = self.heads, self.buffers, self.results
        assert heads.keys_at is not None
        self.fetch([heads.keys_at + head, heads.values_at + head])
        is_quantized = results.scales is not None
        largest = float(jnp.finfo(jnp.float32 if is_quantized else results.entries.dtype).max)
        # Attention weighs unseen slots by zero, so every stored value must be finite. One that is
        # not is stored as zero under a NaN key, which spoils exactly the queries that see it.
        values = self.normalized(1, 2)
        is_finite = across(_magnitude(values), self.columns) <= largest
        self.encode([jnp.where(is_finite, strip, 0) for strip in values], 1)
        keys = self.rotated(self.normalized(0, 1))
        self.encode([jnp.where(is_finite, strip, jnp.nan) for strip in keys], 0)
        page_size = jnp.int32(results.entries.shape[1])

        def write_token(row: Array, token: Array, slot: Array) -> None:
            page = jax.lax.div(slot, page_size)
            slot = jax.lax.rem(slot, page_size)
            for index in range(2):
                vector = index * heads.kv_heads + head
                place = results.entries.at[page, slot, pl.ds(vector * heads.dim, heads.dim)]
                plgpu.copy_smem_to_gmem(buffers.entries.at[index, row, : heads.dim], place)
                if is_quantized:
                    results.scales[page, slot, vector] = buffers.scales[index, row]

        self.for_live_tokens(write_token)

    def encode(self, strips: Strips, index: int) -> None:
        """Stages keys or values. In int8, one that is not finite becomes zeros with a NaN scale."""
        if self.results.scales is not None:
            scales = _magnitude(strips) / 127
            is_finite = scales < jnp.inf
            layouts.store(self.buffers.scales.at[index], jnp.where(is_finite, scales, jnp.nan))
            divisor = across(jnp.where(is_finite, scales, 0), self.columns)
            even = jax.lax.RoundingMethod.TO_NEAREST_EVEN
            strips = [jax.lax.round(jnp.where(divisor > 0, x / divisor, 0), even) for x in strips]
        self.stage(strips, self.buffers.entries.at[index])


def _magnitude(strips: Strips) -> Float[Array, "rows"]:
    """Each row's largest absolute value, or infinity if it holds a NaN."""
    largest = layouts.full((ROWS,), 0, BY_ROW)
    for strip in strips:
        magnitudes = jnp.abs(strip)
        magnitudes = jnp.where(magnitudes < jnp.inf, magnitudes, jnp.inf)
        largest = jnp.maximum(largest, magnitudes.max(axis=1))
    return largest

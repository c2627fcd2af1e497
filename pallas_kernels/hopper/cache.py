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
    angles: Float[Array, "padded _"] | None  # as `join_angles` gives them
    norms: tuple[Float[Array, "dim"] | None, ...]  # the weights for queries, keys and values
    query_gains: Float[Array, "tokens"] | None = None


class _Results(NamedTuple):
    queries: Any
    entries: Any
    scales: Any


def objection(pairs: int) -> str | None:
    if pairs % 8:
        return f"it rotates multiples of 16 numbers in a head, not {2 * pairs}"
    return None


def join_angles(cos: Float[Array, "tokens pairs"], sin: Float[Array, "tokens pairs"]) -> Array:
    """Side by side, and padded to a whole tile."""
    return jnp.pad(jnp.concatenate([cos, sin], axis=1), ((0, max(ROWS - len(cos), 0)), (0, 0)))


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
    fetched = layouts.strips((2, dim // STRIP, ROWS, STRIP), inputs.projected.dtype)
    layouts.kernel(
        lambda *refs: _Block(heads, *refs).run(),
        name="rope_and_write",
        grid={"tile": pl.cdiv(tokens, ROWS), "head": heads.queries + writes * heads.kv_heads},
        scratch_types=[fetched],
        interpret=interpret,
    )(inputs, results)
    queries, *cache = jax.tree.map(jax.freeze, results)
    return (queries, *cache) if writes else (queries, entries, scales)


class _Block:
    def __init__(self, heads: Heads, inputs: Any, results: _Results, fetched: Any) -> None:
        """`fetched` has room for two heads, in strips."""
        self.heads = heads
        self.inputs = inputs
        self.results = results
        self.fetched = fetched
        tokens = inputs.projected.shape[0]
        self.rows = min(tokens, ROWS)
        self.columns = math.gcd(heads.pairs, STRIP)  # so that RoPE pairs whole strips
        # The last tile is moved back into the array, and writes only the tokens that are its own.
        self.own_token = jax.lax.axis_index("tile") * ROWS
        self.first_token = jnp.minimum(self.own_token, tokens - self.rows)

    def run(self) -> None:
        head = jax.lax.axis_index("head")
        results = self.results

        def staging(dtype: Any) -> Any:
            """A row that is copied must start at a multiple of 128 bytes, even in int8."""
            return plgpu.SMEM((ROWS, pl.cdiv(self.heads.dim, 128) * 128), dtype)

        def write_queries() -> None:
            pl.run_scoped(partial(self.write_queries, head), staging(results.queries.dtype))

        def write_cache() -> None:
            buffers = staging(results.entries.dtype), plgpu.SMEM((ROWS,), jnp.float32)
            pl.run_scoped(partial(self.write_cache, head - self.heads.queries), *buffers)

        if results.queries is not None:
            pl.when(head < self.heads.queries)(write_queries)
        if results.entries is not None:
            pl.when(head >= self.heads.queries)(write_cache)

    def fetch(self, heads: list[Any]) -> None:
        """Copies one or two heads to shared memory."""
        tokens = pl.ds(self.first_token, self.rows)
        strips = self.fetched.shape[1]

        def copy_all(arrived: Any) -> None:
            for index, head in enumerate(heads):
                for strip in range(strips):
                    columns = pl.ds(head * self.heads.dim + strip * STRIP, STRIP)
                    place = self.fetched.at[index, strip, : self.rows]
                    plgpu.copy_gmem_to_smem(
                        self.inputs.projected.at[tokens, columns], place, arrived
                    )
            plgpu.barrier_wait(arrived)

        pl.run_scoped(copy_all, plgpu.Barrier(num_arrivals=len(heads) * strips))

    def normalized(self, index: int, kind: int) -> Strips:
        """Fetched head `index`, after the norm of its kind: 0 to 2 for query, key and value."""
        strips = []
        for number in range(self.fetched.shape[1]):
            wide = load(self.fetched.at[index, number]).astype(jnp.float32)
            strips += [wide[:, at : at + self.columns] for at in range(0, STRIP, self.columns)]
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
        tokens = pl.ds(self.first_token, ROWS)
        count = self.heads.pairs // self.columns
        strips = list(strips)
        for number in range(count):
            cos = load(self.inputs.angles.at[tokens, self.strip(number)])
            sin = load(self.inputs.angles.at[tokens, self.strip(count + number)])
            a = strips[number]
            b = strips[count + number]
            strips[number] = a * cos - b * sin
            strips[count + number] = b * cos + a * sin
        return strips

    def scatter(self, strips: Strips, buffer: Any, write_token: Any) -> None:
        """Calls `write_token(row, token, slot)` for each live token, once `buffer` has the tile."""
        for number, strip in enumerate(strips):
            layouts.store(buffer.at[:, self.strip(number)], strip.astype(buffer.dtype))
        plgpu.commit_smem()

        @pl.loop(self.own_token - self.first_token, self.rows)
        def _(row: Array) -> None:
            token = self.first_token + row
            slot = self.inputs.slots[token]
            pl.when(slot >= 0)(partial(write_token, row, token, slot))

        plgpu.wait_smem_to_gmem(0)

    def write_queries(self, head: Array, buffer: Any) -> None:
        self.fetch([head])
        queries = self.rotated(self.normalized(0, 0))
        if self.inputs.query_gains is not None:
            gains = load(self.inputs.query_gains.at[pl.ds(self.first_token, ROWS)], BY_ROW)
            queries = [strip * across(gains, self.columns) for strip in queries]
        group = self.heads.queries // self.heads.kv_heads
        kv_head, member = layouts.split(head, group)

        def write_token(row: Array, token: Array, slot: Array) -> None:
            place = self.results.queries.at[kv_head, token * group + member]
            plgpu.copy_smem_to_gmem(buffer.at[row, : self.heads.dim], place)

        self.scatter(queries, buffer, write_token)

    def write_cache(self, head: Array, *buffers: Any) -> None:
        heads, results = self.heads, self.results
        assert heads.keys_at is not None
        self.fetch([heads.keys_at + head, heads.values_at + head])
        largest = jnp.finfo(results.entries.dtype if results.scales is None else jnp.float32).max
        # Attention weighs unseen slots by zero, so every stored value must be finite. One that is
        # not is stored as zero under a NaN key, which spoils exactly the queries that see it.
        values = self.normalized(1, 2)
        is_finite = across(_magnitude(values), self.columns) <= float(largest)
        values = [jnp.where(is_finite, strip, 0) for strip in values]
        self.write_vectors(values, heads.kv_heads + head, *buffers)
        keys = [
            jnp.where(is_finite, strip, jnp.nan) for strip in self.rotated(self.normalized(0, 1))
        ]
        self.write_vectors(keys, head, *buffers)

    def write_vectors(self, strips: Strips, vector: Array, buffer: Any, own_scales: Any) -> None:
        """In int8, a vector that is not finite becomes zeros with a NaN scale."""
        dim, results = self.heads.dim, self.results
        if results.scales is not None:
            scales = _magnitude(strips) / 127
            is_finite = scales < jnp.inf
            layouts.store(own_scales, jnp.where(is_finite, scales, jnp.nan))
            divisor = across(jnp.where(is_finite, scales, 0), self.columns)
            even = jax.lax.RoundingMethod.TO_NEAREST_EVEN
            strips = [jax.lax.round(jnp.where(divisor > 0, x / divisor, 0), even) for x in strips]

        def write_token(row: Array, token: Array, slot: Array) -> None:
            page, slot = layouts.split(slot, results.entries.shape[1])
            place = results.entries.at[page, slot, pl.ds(vector * dim, dim)]
            plgpu.copy_smem_to_gmem(buffer.at[row, :dim], place)
            if results.scales is not None:
                results.scales[page, slot, vector] = own_scales[row]

        self.scatter(strips, buffer, write_token)


def _magnitude(strips: Strips) -> Float[Array, "rows"]:
    """Each row's largest absolute value, or infinity if it holds a NaN."""
    largest = layouts.full((ROWS,), 0, BY_ROW)
    for strip in strips:
        magnitudes = jnp.abs(strip)
        magnitudes = jnp.where(magnitudes < jnp.inf, magnitudes, jnp.inf)
        largest = jnp.maximum(largest, magnitudes.max(axis=1))
    return largest

"""The gated delta rule, one token after another, with the memory in registers.

A chunked form would round by where the chunks end. Here a prompt, a tree's path and plain decoding
all take the same steps, so they get the same bits. A thread block takes 64 of a head's values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import BY_COLUMN, BY_ROW, ROWS, across, down, load

Memories = Float[Array, "seats heads value key"]
Outputs = Float[Array, "tokens heads value"]


class Tokens(NamedTuple):
    """The flat tokens' inputs, in float32. A query or key head serves several value heads."""

    queries: Float[Array, "tokens key_heads key"] | None
    keys: Float[Array, "tokens key_heads key"]
    values: Float[Array, "tokens heads value"]
    log_decays: Float[Array, "tokens heads"]
    rates: Float[Array, "tokens heads"]


class Walks(NamedTuple):
    """Each walk starts from its sequence's memory, and takes the first `counts` of its `tokens`."""

    seats: Int[Array, "batch"]
    prefix_lengths: Int[Array, "batch"]  # without a prefix, the memory is zero
    tokens: Int[Array, "batch walks steps"]
    counts: Int[Array, "batch walks"]


def objection(key_dim: int, value_dim: int) -> str | None:
    if key_dim % 8 or key_dim > 256 or value_dim % ROWS:
        sizes = "keys in multiples of 8 up to 256, and values in multiples of 64"
        return f"it takes {sizes}, not {key_dim} and {value_dim}"
    return None


@partial(jax.jit, static_argnames=("every_step", "interpret"))
def read(
    outputs: Outputs,
    memories: Memories,
    tokens: Tokens,
    walks: Walks,
    every_step: bool,
    interpret: Any = None,
) -> Outputs:
    """Writes to `outputs` what the last token of each walk reads, or what `every_step` does."""

    def delta_rule(memories: Any, tokens: Any, walks: Any, outputs: Any) -> None:
        def read_memory(memory: Array, token: Array, is_last: Array) -> None:
            @pl.when(every_step | is_last)
            def _() -> None:
                query = load(tokens.queries.at[token, block.key_head], BY_COLUMN)
                output = (memory * down(query)).sum(axis=1)
                layouts.store(outputs.at[token, block.head, block.values], output)

        block = _Block(memories, tokens, walks)
        block.walk(after_step=read_memory)

    result = jax.new_ref(outputs)
    _launch(delta_rule, memories, walks, interpret)(memories, tokens, walks, result)
    return jax.freeze(result)


@partial(jax.jit, static_argnames="interpret")
def update(memories: Memories, tokens: Tokens, walks: Walks, interpret: Any = None) -> Memories:
    """Stores the memory at the end of each sequence's one walk."""

    def update_memories(memories: Any, tokens: Any, walks: Any) -> None:
        def store(memory: Array) -> None:
            seat = walks.seats[block.sequence]
            layouts.store(memories.at[seat, block.head, block.values], memory)

        block = _Block(memories, tokens, walks)
        block.walk(at_end=store)

    result = jax.new_ref(memories)
    _launch(update_memories, memories, walks, interpret)(result, tokens, walks)
    return jax.freeze(result)


def _launch(body: Callable[..., None], memories: Memories, walks: Walks, interpret: Any) -> Any:
    _, heads, value_dim, _ = memories.shape
    grid = {"slab": value_dim // ROWS, "head": heads, "walk": walks.counts.size}
    read_bytes = walks.counts.size * memories.size // len(memories) * memories.dtype.itemsize
    cost = pl.CostEstimate(flops=0, transcendentals=0, bytes_accessed=read_bytes)
    return layouts.kernel(body, body.__name__, grid, cost_estimate=cost, interpret=interpret)


class _Block:
    def __init__(self, memories: Any, tokens: Any, walks: Any) -> None:
        self.memories = memories
        self.tokens = tokens
        self.walks = walks
        self.sequence, self.index = layouts.split(jax.lax.axis_index("walk"), walks.counts.shape[1])
        self.head = jax.lax.axis_index("head")
        self.key_head, _ = layouts.split(self.head, memories.shape[1] // tokens.keys.shape[1])
        self.values = pl.ds(jax.lax.axis_index("slab") * ROWS, ROWS)

    def inputs(self, step: Any) -> tuple[Array, ...]:
        tokens = self.tokens
        token = self.walks.tokens[self.sequence, self.index, step]
        key = load(tokens.keys.at[token, self.key_head], BY_COLUMN)
        value = load(tokens.values.at[token, self.head, self.values], BY_ROW)
        return (
            token,
            key,
            value,
            tokens.log_decays[token, self.head],
            tokens.rates[token, self.head],
        )

    def walk(self, after_step: Any = None, at_end: Any = None) -> None:
        count = self.walks.counts[self.sequence, self.index]
        key_dim = self.memories.shape[3]

        def take_step(step: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            memory, (token, key, value, log_decay, rate) = carry
            following = self.inputs(jnp.minimum(step + 1, count - 1))  # to hide their latency
            memory *= jnp.exp(log_decay)
            change = rate * (value - (memory * down(key)).sum(axis=1))
            memory += across(change, key_dim) * down(key)
            if after_step:
                after_step(memory, token, step == count - 1)
            return memory, following

        @pl.when(count > 0)
        def _() -> None:
            held = self.memories.at[self.walks.seats[self.sequence], self.head, self.values]
            memory = jax.lax.cond(
                self.walks.prefix_lengths[self.sequence] > 0,
                lambda: load(held),
                lambda: layouts.full((ROWS, key_dim), 0),
            )
            memory, _ = jax.lax.fori_loop(0, count, take_step, (memory, self.inputs(0)))
            if at_end:
                at_end(memory)

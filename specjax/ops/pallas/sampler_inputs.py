"""Packs trees and sampling options for the sampling kernel, in few arrays: each costs a launch."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.sampling.problem import ABSENT, END, Floats, Header, Integers, Options
from pallas_kernels.sizes import round_up
from specjax.core.arrays import MASKED, NO_TOKEN
from specjax.core.sequences import Sampling, Sequences
from specjax.core.token_subset import TokenSubset
from specjax.core.tree import Tree
from specjax.ops.api import Keys, Live

# Trees are padded to a multiple of this, so that the levels of one share a compiled kernel.
_NODES = 64
# What a token of the prompt adds to a tally. No prompt is long enough to add a half.
_PROMPT_MARK = 2.0**-30


def _columns(tokens: Array, subset: TokenSubset | None) -> Array:
    if subset is not None:
        columns = subset.columns.at[jnp.maximum(tokens, 0)].get(mode="clip")
        return jnp.where(tokens == NO_TOKEN, END, jnp.where(columns < 0, ABSENT, columns))
    return jnp.where(tokens == NO_TOKEN, END, tokens)


def headers(live: Live, first_node: int, keys: Keys) -> Int[Array, "batch rows header"]:
    nodes = jnp.where(live, first_node + jnp.arange(live.shape[1], dtype=jnp.int32), -1)
    words = jnp.broadcast_to(keys, (*live.shape, 2)).view(jnp.int32)
    return jnp.stack(Header(nodes, words[..., 0], words[..., 1]), axis=-1)


def records(
    tree: Tree, rows: int, keys: Keys, subset: TokenSubset | None
) -> Int[Array, "batch rows record"]:
    """For the last `rows` nodes."""
    first = tree.size - rows
    size = round_up(tree.size, _NODES)

    def for_each_row(nodes: Array) -> Array:
        padded = jnp.pad(nodes.astype(jnp.int32), ((0, 0), (0, size - tree.size)))
        return jnp.broadcast_to(padded[:, None], (len(nodes), rows, size))

    columns = for_each_row(_columns(tree.tokens, subset))
    parents = for_each_row(tree.parents)
    return jnp.concatenate([headers(tree.live[:, first:], first, keys), columns, parents], axis=-1)


def _penalizes(sampling: Sampling) -> Array:
    adds = (sampling.frequency_penalty != 0) | (sampling.presence_penalty != 0)
    return adds | (sampling.repetition_penalty != 1)


@jax.jit
def options(sequences: Sequences, subset: TokenSubset | None) -> Options:
    sampling = sequences.sampling
    integers = Integers(
        top_k=sampling.top_k,
        answer_length=sequences.lengths - sequences.prompt_lengths,
        missing_length=sampling.min_length - sequences.lengths,
        lasting_biases=sampling.lasting_biases,
        penalizes=_penalizes(sampling).astype(jnp.int32),
    )
    min_p_gap = jnp.abs(sampling.temperature * jnp.log(sampling.min_p))
    floats = Floats(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p_gap=jnp.where(sampling.min_p > 0, min_p_gap, -MASKED / 2),
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
    )
    return Options(
        integers=jnp.stack(integers, axis=-1),
        floats=jnp.stack(floats, axis=-1),
        stop_columns=_columns(sampling.stop_ids, subset),
        bias_columns=_columns(sampling.bias_ids, subset),
        biases=sampling.bias,
    )


def only_temperature(temperature: Float[Array, "batch"]) -> Options:
    """For a task that reads no other option."""
    floats = jnp.repeat(temperature.astype(jnp.float32)[:, None], len(Floats._fields), axis=1)
    return Options(integers=None, floats=floats)


@partial(jax.jit, static_argnames=("width", "branches"))
def tallies(
    sequences: Sequences, subset: TokenSubset | None, width: int, branches: bool
) -> Float[Array, "batch width"]:
    """Only sequences with a penalty are tallied. With `branches`, the scatter may be skipped too.

    The order of the additions may vary. It changes neither a tally's whole part nor its sign, which
    are all that is read.
    """
    batch, context = sequences.tokens.shape
    penalizes = _penalizes(sequences.sampling)
    zeros = jnp.zeros((batch, width), jnp.float32)

    def scatter() -> Array:
        places = jnp.arange(context)
        columns = _columns(sequences.tokens, subset)
        counts = penalizes[:, None] & (places < sequences.lengths[:, None]) & (columns >= 0)
        amounts = jnp.where(places < sequences.prompt_lengths[:, None], _PROMPT_MARK, 1.0)
        columns = jnp.where(counts, columns, width)
        return zeros.at[jnp.arange(batch)[:, None], columns].add(amounts, mode="drop")

    return jax.lax.cond(penalizes.any(), scatter, lambda: zeros) if branches else scatter()

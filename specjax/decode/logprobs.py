"""Log-probabilities on the device, so that no logits travel to the host.

These are programs of their own, which run after a step only if a request has asked. Each call
finds `TOP_K_PER_CALL` alternatives, and a request for more calls again from where the last one
ended. So the number of alternatives never recompiles.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import NO_TOKEN, either, first_max
from specjax.decode.round import RoundOutput
from specjax.decode.sequence_table import SequenceTable
from specjax.decode.state import Models
from specjax.models.target import States
from specjax.ops.api import Platform

TOP_K_PER_CALL = 32
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Cursor(NamedTuple):
    """The last alternative found so far. Alternatives are ordered by score, then by token id."""

    score: Float[Array, "*rows"]
    token: Int[Array, "*rows"]


class Logprobs(NamedTuple):
    chosen: Float[Array, "*rows"]
    top_tokens: Int[Array, "*rows top"]
    top_logprobs: Float[Array, "*rows top"]
    cursor: Cursor


class LogprobRequests(NamedTuple):
    """What the sequences of a round ask for."""

    seats: Int[Array, "batch"]
    wanted: Bool[Array, "batch"]
    processed: Bool[Array, "batch"]  # whether it is the distribution after the sampling options
    # The host replaces the token at this position, if there is one, by `forced_tokens`.
    forced_positions: Int[Array, "batch"]
    forced_tokens: Int[Array, "batch"]


def round_logprobs(
    platform: Platform,
    table: SequenceTable,
    output: RoundOutput,
    requests: LogprobRequests,
    cursor: Cursor,
) -> Logprobs:
    """For the tokens of the round that `table` has just taken in, as [batch, path]."""
    sequences = table.read(requests.seats)
    lengths = sequences.lengths - output.num_tokens
    # The sampler skips the work of sequences that are greedy, or have no live node.
    sampling = sequences.sampling
    sampling = sampling.replace(temperature=jnp.where(requests.processed, sampling.temperature, 0))
    tree = output.tree.replace(count=jnp.where(requests.processed, output.tree.count, 0))
    processed_scores = platform.sampler.score(
        output.logits, tree, sequences.replace(lengths=lengths, sampling=sampling)
    )

    def scores_at(places: Int[Array, "*lead 2"]) -> Float[Array, "*lead vocab"]:
        rows, nodes = jnp.unstack(places, axis=-1)
        is_processed = requests.processed[rows][..., None]
        return jnp.where(is_processed, processed_scores[rows, nodes], output.logits[rows, nodes])

    rows, depths = jnp.indices(output.path.shape)
    is_forced = lengths[:, None] + depths == requests.forced_positions[:, None]
    tokens = jnp.where(is_forced, requests.forced_tokens[:, None], output.tokens)
    wanted = requests.wanted[:, None] & (depths < output.num_tokens[:, None])
    places = jnp.stack([rows, output.path], axis=-1)
    return _for_each_row(platform, scores_at, places, tokens, wanted, cursor)


def prompt_logprobs(
    platform: Platform,
    models: Models,
    final: States,
    next_tokens: Int[Array, "1 tokens"],
    cursor: Cursor,
) -> Logprobs:
    """For the flat tokens of a prefill. Those whose next token is `NO_TOKEN` are skipped."""
    wanted = next_tokens != NO_TOKEN
    logits = models.target.logits(final, wanted)
    places = jnp.arange(final.shape[1])[None]
    return _for_each_row(platform, lambda at: logits[0][at], places, next_tokens, wanted, cursor)


def _for_each_row(
    platform: Platform,
    scores_at: Callable[[Array], Array],
    places: Int[Array, "batch rows ..."],
    tokens: Int[Array, "batch rows"],
    wanted: Bool[Array, "batch rows"],
    cursor: Cursor,
) -> Logprobs:
    """`scores_at` takes one of `places`, or all of them."""
    of_scores = partial(_row_logprobs, sorts=platform.sorts)
    if not platform.skips_padding:
        return jax.vmap(jax.vmap(of_scores))(scores_at(places), tokens, cursor)

    def one_row(row: tuple[Array, Array, Array, Cursor]) -> Logprobs:
        is_wanted, place, token, after = row

        def compute() -> Logprobs:
            return of_scores(scores_at(place), token, after)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))
        return jax.lax.cond(is_wanted, compute, lambda: zeros)

    # Row by row, padding costs nothing, and a sum is rounded in the same way in every batch.
    return jax.lax.map(partial(jax.lax.map, one_row), (wanted, places, tokens, cursor))


def _row_logprobs(
    scores: Float[Array, "vocab"], token: Int[Array, ""], after: Cursor, sorts: bool
) -> Logprobs:
    vocabulary = jnp.arange(len(scores))
    is_later = either(scores < after.score, (scores == after.score) & (vocabulary > after.token))
    remaining = jnp.where(is_later, scores, _LOWEST)
    top_k = jax.lax.top_k if sorts else _top_k_by_passes
    top_scores, top_tokens = top_k(remaining, min(TOP_K_PER_CALL, len(scores)))
    # XLA turns top_k into a full sort when its result is sliced, so the last entry is reduced to.
    last_score = top_scores.min()
    last_token = jnp.where(top_scores == last_score, top_tokens, 0).max()

    peak = scores.max()
    log_total = jnp.log(jnp.exp(scores - peak).sum())
    chosen = jnp.where(vocabulary == token, scores, _LOWEST).max()
    return Logprobs(
        chosen=chosen - peak - log_total,
        top_tokens=top_tokens,
        top_logprobs=top_scores - peak - log_total,
        cursor=Cursor(last_score, last_token),
    )


def _top_k_by_passes(scores: Float[Array, "vocab"], count: int) -> tuple[Array, Array]:
    def take_best(index: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        remaining, top_scores, top_tokens = found
        best = first_max(remaining)
        is_next = jnp.arange(count) == index
        return (
            jnp.where(jnp.arange(len(scores)) == best, _LOWEST, remaining),
            jnp.where(is_next, remaining.max(), top_scores),
            jnp.where(is_next, best, top_tokens),
        )

    start = (scores, jnp.zeros(count), jnp.zeros(count, jnp.int32))
    _, top_scores, top_tokens = jax.lax.fori_loop(0, count, take_best, start)
    return top_scores, top_tokens

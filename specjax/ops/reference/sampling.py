"""Logit processing and sampling, with no sort and no device random generator.

The order is vLLM's: bias, penalties, minimum length, temperature, min-p, top-k, top-p.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import MASKED, NO_TOKEN, all_finite, first_max, log_sum_exp
from specjax.core.noise import gumbel
from specjax.core.sequences import Sampling, Sequences
from specjax.core.tree import Tree
from specjax.ops.api import Keys, Live, Logits, Picks, score_and_pick


def _column(values: Array) -> Array:
    return values[:, None, None]


def _tally(
    ids: Int[Array, "*lead size"], amounts: Array, vocab: int
) -> Float[Array, "*lead vocab"]:
    """Sums `amounts` by token id, ignoring `NO_TOKEN`."""
    lead = jnp.indices(ids.shape, sparse=True)[:-1]
    amounts = jnp.where(ids == NO_TOKEN, 0, amounts).astype(jnp.float32)
    totals = jnp.zeros((*ids.shape[:-1], vocab), jnp.float32)
    return totals.at[(*lead, jnp.clip(ids, 0, vocab - 1))].add(amounts)


def _penalize(logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
    """Applies the three penalties. A node's drafted ancestors count as part of the answer."""
    rows, vocab = logits.shape[1:]
    options = sequences.sampling
    places = jnp.arange(sequences.tokens.shape[1])
    known = places < sequences.lengths[:, None]
    in_prompt = places < sequences.prompt_lengths[:, None]
    drafted = tree.ancestors[:, -rows:] & (jnp.arange(tree.size) > 0)
    answer_counts = _tally(sequences.tokens, known & ~in_prompt, vocab)[:, None]
    draft_counts = _tally(jnp.broadcast_to(tree.tokens[:, None], drafted.shape), drafted, vocab)
    counts = answer_counts + draft_counts
    seen = counts + _tally(sequences.tokens, in_prompt, vocab)[:, None] > 0

    repetition = _column(options.repetition_penalty)
    damped = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return (
        jnp.where(seen, damped, logits)
        - _column(options.frequency_penalty) * counts
        - _column(options.presence_penalty) * (counts > 0)
    )


def _adjust(logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
    """Applies the logit bias, the penalties and the minimum length."""
    rows, vocab = logits.shape[1:]
    options = sequences.sampling
    lengths = sequences.lengths[:, None] + tree.depths[:, -rows:]
    is_first = lengths == sequences.prompt_lengths[:, None]
    lasts = jnp.arange(options.bias.shape[1]) < options.lasting_biases[:, None]
    first_bias = _tally(options.bias_ids, options.bias, vocab)
    later_bias = _tally(options.bias_ids, jnp.where(lasts, options.bias, 0), vocab)
    biased = logits + jnp.where(is_first[:, :, None], first_bias[:, None], later_bias[:, None])
    too_short = lengths < options.min_length[:, None]
    stops = _tally(options.stop_ids, jnp.ones(()), vocab) > 0
    banned = too_short[:, :, None] & stops[:, None]
    return jnp.where(banned, 2 * MASKED, _penalize(biased, tree, sequences))


def _adjusts(sequences: Sequences) -> Bool[Array, ""]:
    """Whether `_adjust` would change the logits of any sequence."""
    options = sequences.sampling
    reasons = [
        options.bias_ids[:, 0] != NO_TOKEN,
        options.repetition_penalty != 1,
        options.frequency_penalty != 0,
        options.presence_penalty != 0,
        sequences.lengths < options.min_length,
    ]
    return jnp.stack(reasons).max()


def _smallest_gap(gaps: Logits, weights: Array, wanted: Array, limit: Array) -> Array:
    """The least distance from the best logit, up to `limit`, within which is `wanted` weight.

    It bisects the bits of a float32, since positive floats are ordered as their bits are.
    """

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        held = jnp.where(gaps <= middle.view(jnp.float32), weights, 0).sum(-1, keepdims=True)
        enough = held >= wanted
        above = jnp.minimum(middle + 1, high)
        return jnp.where(enough, low, above), jnp.where(enough, middle, high)

    high = limit.view(jnp.uint32)
    return jax.lax.fori_loop(0, 31, halve, (jnp.zeros_like(high), high))[1].view(jnp.float32)


@dataclass(frozen=True)
class XlaSampler:
    """With `branches`, work that no sequence needs is skipped; without, there is no conditional."""

    branches: bool

    unrolls_loops = False
    draft = score_and_pick

    def _if_any(self, needed: Array, change: Callable[[Array], Array], value: Array) -> Array:
        """Applies `change` if any sequence needs it. It must leave the others as they are."""
        if not self.branches:
            return change(value)
        return jax.lax.cond(needed.any(), change, lambda same: same, value)

    def _filter(self, scores: Logits, options: Sampling) -> Logits:
        """Applies temperature, min-p, top-k and top-p. Each filter is a gap below the peak."""
        greedy = _column(options.temperature == 0)
        gaps = -scores
        temperature = jnp.where(greedy, 1, _column(options.temperature))
        top_k, top_p, min_p = map(_column, (options.top_k, options.top_p, options.min_p))

        def apply_top_k(gap: Array) -> Array:
            return jnp.where(top_k > 0, _smallest_gap(gaps, jnp.ones(()), top_k, gap), gap)

        def apply_top_p(gap: Array) -> Array:
            weights = jnp.where(gaps <= gap, jnp.exp(scores / temperature), 0)
            wanted = top_p * weights.sum(-1, keepdims=True)
            return jnp.where(top_p < 1, _smallest_gap(gaps, weights, wanted, gap), gap)

        gap = jnp.where(min_p > 0, jnp.abs(temperature * jnp.log(min_p)), -MASKED / 2)
        gap = jnp.broadcast_to(gap, (*scores.shape[:2], 1))
        gap = self._if_any(top_k > 0, apply_top_k, gap)
        gap = self._if_any(top_p < 1, apply_top_p, gap)
        kept = jnp.where(gaps <= gap, jnp.maximum(scores / temperature, MASKED), MASKED)
        return jnp.where(greedy, scores, kept)

    @partial(jax.jit, static_argnames="self")
    def score(self, logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
        options = sequences.sampling
        scores = self._if_any(_adjusts(sequences), lambda x: _adjust(x, tree, sequences), logits)
        scores -= scores.max(axis=-1, keepdims=True)
        scores = self._if_any(options.temperature > 0, lambda x: self._filter(x, options), scores)
        return jnp.where(all_finite(logits)[..., None], scores, 0)

    @partial(jax.jit, static_argnames=("self", "count"))
    def pick(self, scores: Logits, live: Live, temperature: Array, keys: Keys, count: int) -> Picks:
        vocab = scores.shape[-1]

        def add_noise(x: Logits) -> Logits:
            return x + jnp.where(_column(temperature > 0), gumbel(keys, vocab), 0)

        scores = self._if_any(temperature > 0, add_noise, scores)
        tokens = []
        picked = []
        total = log_sum_exp(scores)
        for _ in range(count):
            tokens.append(first_max(scores))
            picked.append(scores.max(axis=-1))
            taken = jnp.arange(vocab) == tokens[-1][..., None]
            scores = jnp.where(taken, jnp.finfo(jnp.float32).min, scores)
        return Picks(jnp.stack(tokens, axis=-1), jnp.exp(jnp.stack(picked, axis=-1) - total))

    def sample(
        self, logits: Logits, tree: Tree, sequences: Sequences, keys: Keys
    ) -> Int[Array, "batch rows"]:
        scores = self.score(logits, tree, sequences)
        picks = self.pick(scores, tree.live, sequences.sampling.temperature, keys, 1)
        return jnp.where(all_finite(logits), picks.tokens[..., 0], NO_TOKEN)

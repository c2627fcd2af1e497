"""The base of heads that rescore each position's top-k tokens by the token before them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import MASKED, first_true, log_sum_exp, softmax, take
from specjax.core.noise import gumbel_at
from specjax.core.tree import Tree
from specjax.drafters.block.dflash import (
    BlockOutput,
    DFlashHead,
    at_temperature_0,
    needs_probabilities,
)
from specjax.drafters.block.loss import AnchorBatch
from specjax.drafters.growth.drawn import grow
from specjax.drafters.growth.lattice import grow_through
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Logits

MAX_CANDIDATES = 64
_LEAST_LOG_PROB = -1e4  # a masked token must not overflow a head's arithmetic
# [b, k, i, j] scores candidate j of draft k after candidate i of the draft before.
Transitions = Float[Array, "batch drafts count count"]


class Candidates(NamedTuple):
    """The top-k tokens of each draft position, best first, with their log-probabilities."""

    tokens: Int[Array, "batch drafts count"]
    log_probs: Float[Array, "batch drafts count"]


class CandidateHead(DFlashHead):
    count: int  # the candidates at each position

    def transitions(self, block: BlockOutput, candidates: Candidates) -> Transitions:
        """Scores each pair of candidates at neighbouring positions."""
        raise NotImplementedError

    def propose(self, block: BlockOutput, context: DraftContext) -> Proposal:
        sequences = context.sequences
        if needs_probabilities(context):
            return self._sample(block, context)
        # The request's biases and penalties apply. A temperature of 0 turns its filters off.
        scores = context.sampler.score(block.logits, block.as_chain(), at_temperature_0(sequences))
        candidates = self._top_k(scores, block, context)

        scores = self.transitions(block, candidates)
        scores -= scores.max(axis=-1, keepdims=True)
        temperature = sequences.sampling.temperature[:, None, None, None]
        noise = gumbel_at(block.target_keys(context), candidates.tokens)[:, :, None]
        scores = jnp.where(temperature > 0, scores / temperature + noise, scores)
        # The probability that the right token is among the candidates at all.
        covered = jnp.exp(candidates.log_probs).sum(axis=-1)[..., None, None]
        return grow_through(context, candidates.tokens, jnp.minimum(covered, 1) * softmax(scores))

    def _top_k(self, logits: Logits, block: BlockOutput, context: DraftContext) -> Candidates:
        greedy = jnp.zeros(len(logits))
        keys = jnp.zeros((*block.live.shape, 2), jnp.uint32)
        tokens, probs = context.sampler.pick(logits, block.live, greedy, keys, self.count)
        top_logits = jnp.take_along_axis(logits, tokens, axis=-1, mode="clip")
        # These are relative to the best token, since the others' probabilities may underflow.
        log_probs = top_logits - top_logits[..., :1] + jnp.log(probs[..., :1])
        return Candidates(tokens, jnp.maximum(log_probs, _LEAST_LOG_PROB))

    def _sample(self, block: BlockOutput, context: DraftContext) -> Proposal:
        """Samples a static tree level by level, so that its draft probabilities are known."""
        candidates = self._top_k(block.logits, block, context)
        transitions = self.transitions(block, candidates)
        tokens = candidates.tokens

        def next_logits(depth: int, tree: Tree, level: range) -> tuple[int, Logits]:
            ranks = first_true(tokens[:, depth - 1, None] == tree.tokens[:, level.start :, None])
            scores = take(transitions[:, depth], ranks)
            sequence, node, _ = jnp.indices(scores.shape, sparse=True)
            masked = jnp.full((*ranks.shape, block.logits.shape[-1]), MASKED)
            return depth + 1, masked.at[sequence, node, tokens[:, depth, None]].set(scores)

        _, proposal = grow(context, next_logits, 0)
        return proposal

    def columns(self, block: BlockOutput) -> Int[Array, "blocks drafts count"]:
        """In training, returns the top-k columns of each draft's logits."""
        _, columns = jax.lax.top_k(jax.lax.stop_gradient(block.logits), self.count)
        return columns

    @staticmethod
    def candidates_at(columns: Array, block: BlockOutput, batch: AnchorBatch) -> Candidates:
        """In training, turns columns of the logits into tokens and their log-probabilities."""
        log_probs = jnp.take_along_axis(block.logits, columns, -1) - log_sum_exp(block.logits)
        return Candidates(batch.tokens[columns], log_probs)


def best_candidates(
    candidates: Candidates, scores: Float[Array, "blocks drafts count"]
) -> Int[Array, "blocks drafts"]:
    return jnp.take_along_axis(candidates.tokens, scores.argmax(axis=-1, keepdims=True), -1)[..., 0]

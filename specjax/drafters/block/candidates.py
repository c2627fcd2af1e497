"""The base of heads that choose among each row's best few tokens, by the token before."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import MASKED, first_true, log_sum_exp, softmax, take
from specjax.core.noise import gumbel_at
from specjax.core.tree import Tree
from specjax.drafters.block.dflash import BlockOutput, DFlashHead, needs_probabilities
from specjax.drafters.block.loss import AnchorBatch
from specjax.drafters.growth.drawn import grow
from specjax.drafters.growth.lattice import grow_through
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Logits

MAX_CANDIDATES = 64
_LEAST_LOG_CHANCE = -1e4  # a masked token must not overflow a head's arithmetic
# [b, k, i, j] scores candidate j of draft k after candidate i of the draft before.
Transitions = Float[Array, "batch drafts count count"]


class Candidates(NamedTuple):
    """Best first, with their log-probabilities among all tokens."""

    tokens: Int[Array, "batch drafts count"]
    log_chances: Float[Array, "batch drafts count"]


class CandidateHead(DFlashHead):
    count: int

    def transitions(self, block: BlockOutput, candidates: Candidates) -> Transitions:
        raise NotImplementedError

    def propose(self, block: BlockOutput, context: DraftContext) -> Proposal:
        sequences = context.sequences
        if needs_probabilities(context):
            return self._draw(block, context)
        # The request's biases and penalties count, but not its filters.
        greedy = sequences.sampling.replace(temperature=0 * sequences.sampling.temperature)
        scores = context.sampler.score(
            block.logits, block.as_chain(), sequences.replace(sampling=greedy)
        )
        candidates = self._best(scores, block, context)

        scores, temperature = self.transitions(block, candidates), sequences.sampling.temperature
        temperature = temperature[:, None, None, None]
        noise = gumbel_at(block.target_keys(context), candidates.tokens)[:, :, None]
        scores -= scores.max(axis=-1, keepdims=True)
        scores = jnp.where(temperature > 0, scores / temperature + noise, scores)
        covered = jnp.exp(candidates.log_chances).sum(axis=-1)[..., None, None]
        return grow_through(context, candidates.tokens, jnp.minimum(covered, 1) * softmax(scores))

    def _best(self, logits: Logits, block: BlockOutput, context: DraftContext) -> Candidates:
        greedy, keys = jnp.zeros(len(logits)), jnp.zeros((*block.live.shape, 2), jnp.uint32)
        tokens, chances = context.sampler.pick(logits, block.live, greedy, keys, self.count)
        own = jnp.take_along_axis(logits, tokens, axis=-1, mode="clip")
        log_chances = own - own[..., :1] + jnp.log(chances[..., :1])
        return Candidates(tokens, jnp.maximum(log_chances, _LEAST_LOG_CHANCE))

    def _draw(self, block: BlockOutput, context: DraftContext) -> Proposal:
        candidates = self._best(block.logits, block, context)
        transitions, tokens = self.transitions(block, candidates), candidates.tokens

        def next_logits(depth: int, tree: Tree, level: range) -> tuple[int, Logits]:
            ranks = first_true(tokens[:, depth - 1, None] == tree.tokens[:, level.start :, None])
            scores = take(transitions[:, depth], ranks)
            places = *jnp.indices(scores.shape, sparse=True)[:2], tokens[:, depth, None]
            blank = jnp.full((*ranks.shape, block.logits.shape[-1]), MASKED)
            return depth + 1, blank.at[places].set(scores)

        return grow(context, next_logits, 0)[1]

    def columns(self, block: BlockOutput) -> Int[Array, "blocks drafts count"]:
        """In training, where each draft's candidates are among the drill's tokens."""
        return jax.lax.top_k(jax.lax.stop_gradient(block.logits), self.count)[1]

    @staticmethod
    def candidates_at(columns: Array, block: BlockOutput, blocks: AnchorBatch) -> Candidates:
        totals = log_sum_exp(block.logits)
        return Candidates(
            blocks.tokens[columns], jnp.take_along_axis(block.logits, columns, -1) - totals
        )


def chosen(
    candidates: Candidates, scores: Float[Array, "blocks drafts count"]
) -> Int[Array, "blocks drafts"]:
    return jnp.take_along_axis(candidates.tokens, scores.argmax(axis=-1, keepdims=True), -1)[..., 0]

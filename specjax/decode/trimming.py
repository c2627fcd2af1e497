"""Trims a draft to the nodes that are worth checking, where a pass pays for each live row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import first_max, take
from specjax.core.ranking import keep_best, ranks
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.drafters.protocol import Proposal

# Nodes are binned by the acceptance probability that the drafter states. These are the upper ends.
_BIN_EDGES = (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_BINS = len(_BIN_EDGES) + 1
# Below this probability, a node earns less than it costs to draft.
LEAST_CHANCE = 0.025
# Evidence is counted in the nodes that were expected to be accepted. The drafter's word weighs this
# many, so that a wrong drafter is soon found out.
_OVERALL_PRIOR_HITS = 3
# In each bin, the record of all bins weighs this many. With fewer, chance events reorder the nodes.
_PRIOR_HITS = 32
# A bin remembers about this many.
_REMEMBERED_HITS = 256

Costs = Float[Array, "drafts"]  # of a round, by the number of drafts in the whole batch, from 0


class Calibration(NamedTuple):
    """Expected and actual acceptances in each bin, among the nodes whose parent was accepted.

    The bins of greedy sequences come first, then those of sampled ones.
    """

    expected: Float[Array, "bins"]
    hits: Float[Array, "bins"]

    @classmethod
    def empty(cls) -> "Calibration":
        return cls(jnp.zeros(2 * _BINS), jnp.zeros(2 * _BINS))

    def factors(self) -> Float[Array, "bins"]:
        """What corrects each bin's probabilities. A bin with few nodes follows the others."""
        expected, hits = (counts.reshape(2, _BINS) for counts in self)
        all_hits = hits.sum(axis=1) + _OVERALL_PRIOR_HITS
        overall = all_hits / (expected.sum(axis=1) + _OVERALL_PRIOR_HITS)
        return ((hits + _PRIOR_HITS * overall[:, None]) / (expected + _PRIOR_HITS)).ravel()


def _bins(proposal: Proposal, sequences: Sequences) -> Int[Array, "batch nodes"]:
    """By the stated probability; for a drafter that states none, by the node's number."""
    if proposal.confidences is None:
        bins = jnp.minimum(jnp.arange(proposal.tree.size), _BINS - 1)
    else:
        bins = (proposal.chances[..., None] > jnp.array(_BIN_EDGES)).sum(axis=-1)
    is_sampled = sequences.sampling.temperature[:, None] > 0
    return bins + jnp.where(is_sampled, _BINS, 0)


@jax.jit
def trim(proposal: Proposal, calibration: Calibration, costs: Costs, sequences: Sequences) -> Tree:
    """Keeps the batch's likeliest nodes, as many as give the most expected tokens for the cost."""
    factors = calibration.factors()[_bins(proposal, sequences)]
    probs = jnp.minimum(proposal.chances * factors, 1)
    tree, path_probs = keep_best(
        proposal.tree, proposal.tree.along_paths(probs), proposal.tree.size
    )

    # Each draft adds its path's probability to the expected number of tokens.
    gains = path_probs[:, 1:].ravel()
    rank = ranks(gains)
    plain_tokens = sequences.active.sum()
    expected_tokens = plain_tokens + jnp.where(rank <= rank[:, None], gains, 0).sum(axis=1)
    payoffs = jnp.where(gains > 0, expected_tokens / costs[rank + 1], 0)
    beats_plain = payoffs.max() > plain_tokens / costs[0]
    last_rank = jnp.where(beats_plain, rank[first_max(payoffs)], -1)
    drafts = (rank <= last_rank).reshape(len(path_probs), -1).sum(axis=1, dtype=jnp.int32)
    return tree.replace(count=(1 + drafts) * sequences.active)


@jax.jit
def learn(
    calibration: Calibration,
    proposal: Proposal,
    sequences: Sequences,
    emitted: Int[Array, "batch path"],
    count: Int[Array, "batch"],
) -> Calibration:
    """Compares the untrimmed tree with the round's tokens.

    Trimmed nodes are judged too, so a drafter that gets better is noticed at no cost.
    """
    tree = proposal.tree
    is_draft = jnp.arange(tree.size) > 0
    is_judged = tree.live & is_draft & (tree.depths <= count[:, None])
    agrees = ~is_draft | is_judged & (tree.tokens == take(emitted, tree.depths - 1))
    path_agrees = ~(tree.ancestors & ~agrees[:, None]).any(axis=-1)
    is_trial = is_judged & take(path_agrees, tree.parents) & (proposal.chances > 0)

    in_bin = _bins(proposal, sequences)[..., None] == jnp.arange(len(calibration.hits))

    def sum_by_bin(values: Array) -> Array:
        return jnp.where(in_bin & is_trial[..., None], values[..., None], 0).sum(axis=(0, 1))

    expected = calibration.expected + sum_by_bin(proposal.chances)
    hits = calibration.hits + sum_by_bin(path_agrees.astype(jnp.float32))
    decay = _REMEMBERED_HITS / jnp.maximum(expected, _REMEMBERED_HITS)
    return Calibration(expected * decay, hits * decay)

"""Trims a draft to the nodes that are worth checking, where a pass pays for each live row."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import first_max, take
from specjax.core.ranking import keep_best, ranks
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.drafters.protocol import Proposal

# The upper ends of the classes of a drafter's stated chances.
_EDGES = (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_CLASSES = len(_EDGES) + 1
# Below this, a node earns less than it costs to draft.
LEAST_CHANCE = 0.04
# A stated chance counts as this many trials, and about this many real ones are remembered.
_PRIOR_TRIALS, _MEMORY = 4, 64

Costs = Float[Array, "drafts"]  # of a round, by the number of drafts in the whole batch, from 0


class Record(NamedTuple):
    """How often nodes of each class proved right when their parent did; greedy, then sampled."""

    trials: Float[Array, "classes"]
    hits: Float[Array, "classes"]

    @classmethod
    def empty(cls) -> "Record":
        return cls(jnp.zeros(2 * _CLASSES), jnp.zeros(2 * _CLASSES))


def _classes(proposal: Proposal, sequences: Sequences) -> Int[Array, "batch nodes"]:
    """By stated chance; for a drafter that states none, by the node's number."""
    if proposal.confidences is None:
        classes = jnp.minimum(jnp.arange(proposal.tree.size), _CLASSES - 1)
    else:
        classes = (proposal.chances[..., None] > jnp.array(_EDGES)).sum(axis=-1)
    return classes + _CLASSES * (sequences.sampling.temperature[:, None] > 0)


def trim(proposal: Proposal, record: Record, costs: Costs, sequences: Sequences) -> Tree:
    """Keeps the batch's likeliest nodes, as many as give the most expected tokens for the cost."""
    tree, stated = proposal.tree, proposal.chances
    trials, hits = (counts[_classes(proposal, sequences)] for counts in record)
    chances = jnp.minimum((hits + _PRIOR_TRIALS * stated) / (trials + _PRIOR_TRIALS), 1)
    tree, survival = keep_best(tree, tree.along_paths(chances * (stated > 0)), tree.size)

    gains, plain = survival[:, 1:].ravel(), sequences.active.sum()
    rank = ranks(gains)
    expected = plain + jnp.where(rank <= rank[:, None], gains, 0).sum(axis=1)
    payoffs = jnp.where(gains > 0, expected / costs[rank + 1], 0)
    last = jnp.where(payoffs.max() > plain / costs[0], rank[first_max(payoffs)], -1)
    drafts = (rank <= last).reshape(len(survival), -1).sum(axis=1, dtype=jnp.int32)
    return tree.replace(count=(1 + drafts) * sequences.active)


def learn(
    record: Record,
    proposal: Proposal,
    sequences: Sequences,
    emitted: Int[Array, "batch path"],
    count: Int[Array, "batch"],
) -> Record:
    """The round's tokens also judge nodes that were trimmed, so drafting can come back for free."""
    tree, drafted = proposal.tree, jnp.arange(proposal.tree.size) > 0
    judged = tree.live & drafted & (tree.depths <= count[:, None])
    agrees = ~drafted | judged & (tree.tokens == take(emitted, tree.depths - 1))
    right = ~(tree.ancestors & ~agrees[:, None]).any(axis=-1)
    tried = judged & take(right, tree.parents) & (proposal.chances > 0)

    in_class = _classes(proposal, sequences)[..., None] == jnp.arange(len(record.trials))

    def tally(flags: Bool[Array, "batch nodes"]) -> Array:
        return (in_class & flags[..., None]).sum(axis=(0, 1))

    trials, hits = record.trials + tally(tried), record.hits + tally(tried & right)
    fading = _MEMORY / jnp.maximum(trials, _MEMORY)
    return Record(trials * fading, hits * fading)

"""What a trace needs of a round. It is a program of its own, which other rounds never run."""

from jaxtyping import Array, Float

from specjax.core.arrays import softmax
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.ops.api import Logits, Sampler
from specjax.rules.protocol import RuleContext


def node_probabilities(
    sampler: Sampler, sequences: Sequences, tree: Tree, logits: Logits
) -> Float[Array, "batch nodes"]:
    """The target's probability of each node's token, after the request's sampling options.

    For a greedy request it is that of temperature 1, since 0 or 1 would tell nothing.
    """
    probabilities = softmax(sampler.score(logits, tree, sequences))
    return RuleContext(tree, logits, sequences, sampler).of_drafts(probabilities)

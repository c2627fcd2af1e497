"""What a trace needs of a round. It is a program of its own, which other rounds never run."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.core.arrays import softmax
from specjax.core.sequences import Sequences
from specjax.decode.round import RoundOutput
from specjax.ops.api import Sampler


def trace_probabilities(
    sampler: Sampler, sequences: Sequences, output: RoundOutput
) -> tuple[Float[Array, "batch nodes"], Float[Array, "batch path"]]:
    """The target's probabilities of each node's token, and of each token that the round gave.

    They are after the request's sampling options. For a greedy request they are those of
    temperature 1, since 0 or 1 would tell nothing.
    """
    tree = output.tree
    probabilities = softmax(sampler.score(output.logits, tree, sequences))
    rows = jnp.arange(len(probabilities))[:, None]
    of_nodes = probabilities[rows, tree.parents, tree.tokens]
    return of_nodes, probabilities[rows, output.path, output.tokens]

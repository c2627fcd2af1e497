"""A rule of your own: typical acceptance (Cai et al. 2024, arXiv 2401.10774).

It keeps any draft that the target finds plausible, so it accepts more than a lossless rule can, and
changes the distribution. At temperature 0 it gives the greedy text. From the repository's root:

    specjax bench --acceptances match examples.typical:Typical --temperatures 0.7 --trees dynamic:7
"""

import jax
import jax.numpy as jnp

import specjax
from specjax.rules import RuleContext


class Typical(specjax.Rule):
    lossless = False

    def __init__(self, epsilon: float = 0.09, delta: float = 0.3) -> None:
        self.epsilon = epsilon
        self.delta = delta

    def accept(self, context: RuleContext) -> tuple[jax.Array, jax.Array]:
        target = context.target_probabilities
        entropy = jax.scipy.special.entr(target).sum(axis=-1, keepdims=True)
        # The bar is lower where the target is less sure.
        is_typical = target > jnp.minimum(self.epsilon, self.delta * jnp.exp(-entropy))
        node = context.deepest(context.of_drafts(is_typical))
        # As in the paper, the token after the drafts is the likeliest.
        return node, context.at(node, target).argmax(axis=-1)

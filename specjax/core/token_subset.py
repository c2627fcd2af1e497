"""The tokens of a reduced LM head, as some drafters have."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import MASKED


class TokenSubset(NamedTuple):
    tokens: Int[Array, "own"]  # the target's id for each column of the head's logits
    columns: Int[Array, "vocab"]  # each token's column, or -1

    def spread(self, logits: Float[Array, "batch rows own"]) -> Float[Array, "batch rows vocab"]:
        """Spreads the head's logits over the whole vocabulary, masking the other tokens."""
        spread = logits.at[..., jnp.maximum(self.columns, 0)].get(mode="promise_in_bounds")
        return jnp.where(self.columns < 0, MASKED, spread)

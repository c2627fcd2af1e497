"""The tables through which a drafter reads and scores tokens."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.arrays import MASKED
from specjax.drafters.lesson import Teacher
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding, capped
from specjax.models.layers.linear import scaled
from specjax.models.target import States, Target
from specjax.ops.api import Live, Logits


class Vocabulary(nnx.Module):
    """A drafter's embedding and head. Those that it lacks are the target's."""

    def __init__(
        self,
        build: BuildContext,
        size: int,
        width: int,
        own: tuple[bool, bool] = (False, False),
        tokens: np.ndarray | None = None,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        """`own` says which of the two it has, and `tokens` what a reduced head's rows stand for."""
        rows = size if tokens is None else len(tokens)
        self.scale, self.cap = scale, cap
        self.table = nnx.data(Embedding(build, "embed_tokens", size, width) if own[0] else None)
        self.head: Any = nnx.data(Embedding(build, "lm_head", rows, width) if own[1] else None)
        self.tokens, self.rows_by_token = nnx.data(tokens), nnx.data(None)
        if tokens is not None:
            rows_by_token = np.full(size, -1, np.int32)
            rows_by_token[tokens] = np.arange(rows)
            self.rows_by_token = rows_by_token

    def embed(self, tokens: Int[Array, "batch rows"], target: Target | Teacher) -> States:
        return (self.table or target).embed(tokens)

    def logits(self, final: States, live: Live, target: Target) -> Logits:
        """Over the target's whole vocabulary."""
        logits = (self.head or target.logits)(final, live)
        return self.spread(scaled(capped(logits, self.cap), self.scale))

    def rows_of(self, tokens: Int[Array, "tokens"]) -> Int[Array, "tokens"]:
        return tokens if self.rows_by_token is None else jnp.asarray(self.rows_by_token)[tokens]

    def spread(self, logits: Float[Array, "batch rows own"]) -> Logits:
        """Tokens that a reduced head lacks are masked."""
        if self.rows_by_token is None:
            return logits
        spread = logits.at[..., jnp.maximum(self.rows_by_token, 0)].get(mode="promise_in_bounds")
        return jnp.where(self.rows_by_token < 0, MASKED, spread)

"""A drafter's embedding and LM head."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.token_subset import TokenSubset
from specjax.drafters.lesson import Teacher
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding, capped
from specjax.models.layers.linear import scaled
from specjax.models.target import States, Target
from specjax.ops.api import Live, Logits


class Vocabulary(nnx.Module):
    """A drafter's embedding and LM head. If it lacks one of them, it uses the target's."""

    def __init__(
        self,
        build: BuildContext,
        size: int,
        width: int,
        *,
        own_embedding: bool = False,
        own_head: bool = False,
        tokens: np.ndarray | None = None,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        """`tokens` has the target's id for each row of a reduced head."""
        head_size = size if tokens is None else len(tokens)
        self.scale = scale
        self.cap = cap
        table = Embedding(build, "embed_tokens", size, width) if own_embedding else None
        head = Embedding(build, "lm_head", head_size, width) if own_head else None
        self.table = nnx.data(table)
        self.head: Any = nnx.data(head)
        self.tokens = nnx.data(tokens)
        rows_by_token = None
        if tokens is not None:
            rows_by_token = np.full(size, -1, np.int32)
            rows_by_token[tokens] = np.arange(head_size)
        self.rows_by_token = nnx.data(rows_by_token)

    def embed(self, tokens: Int[Array, "batch rows"], target: Target | Teacher) -> States:
        return target.embed(tokens) if self.table is None else self.table.embed(tokens)

    def logits(self, final: States, live: Live, target: Target) -> Logits:
        """Returns logits over the target's whole vocabulary."""
        return self.spread(self.head_logits(final, live, target))

    def head_logits(self, final: States, live: Live, target: Target) -> Logits:
        """Returns logits over the `subset`, if there is one."""
        logits = target.logits(final, live) if self.head is None else self.head(final, live)
        return scaled(capped(logits, self.cap), self.scale)

    @property
    def subset(self) -> TokenSubset | None:
        if self.tokens is None or self.rows_by_token is None:
            return None
        return TokenSubset(jnp.asarray(self.tokens), jnp.asarray(self.rows_by_token))

    def rows_of(self, tokens: Int[Array, "tokens"]) -> Int[Array, "tokens"]:
        """Returns the LM head's row for each token."""
        return tokens if self.rows_by_token is None else jnp.asarray(self.rows_by_token)[tokens]

    def spread(self, logits: Float[Array, "batch rows own"]) -> Logits:
        """Spreads a reduced head's logits over the whole vocabulary, masking the other tokens."""
        subset = self.subset
        return logits if subset is None else subset.spread(logits)

"""The token embedding and the language-model head."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from specjax.models.layers.build_context import BuildContext
from specjax.models.target import States
from specjax.ops.api import Live, Logits


def capped(logits: Logits, cap: float | None) -> Logits:
    return logits if cap is None else cap * jnp.tanh(logits * (1 / cap))


class Embedding(nnx.Module):
    """A row for each token: an embedding, a head, or both."""

    def __init__(self, build: BuildContext, name: str, tokens: int, width: int) -> None:
        self.kernels, self.tp = build.kernels, build.tp
        self.tokens, self.held = tokens, build.tp.share(tokens, "vocab")
        rows = {f"{name}.weight": tokens}
        self.weight = nnx.data(build.weights.matrix(rows, width, ("vocab", "embed")))
        self.shard = nnx.data(build.shard)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        if self.tp.degree == 1:
            return self.kernels.embed(self.weight, tokens)
        own = jnp.clip(tokens, 0, self.tokens - 1) - self.shard * self.held
        is_here = ((own >= 0) & (own < self.held))[..., None]
        return self.tp.sum(jnp.where(is_here, self.kernels.embed(self.weight, own), 0))

    def __call__(self, final: States, live: Live) -> Logits:
        logits = self.kernels.linear(final, self.weight, live, None, None)
        return logits if self.tp.degree == 1 else self.tp.join(logits)[..., : self.tokens]

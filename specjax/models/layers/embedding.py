"""The token embedding and the language-model head."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from specjax.models.layers.build_context import BuildContext
from specjax.models.target import States
from specjax.ops.api import Live, Logits


def capped(logits: Logits, cap: float | None) -> Logits:
    """Gemma's soft cap, which keeps logits within ±cap."""
    return logits if cap is None else cap * jnp.tanh(logits * (1 / cap))


def embedding_scale(size: int, build: BuildContext) -> float:
    """Gemma's sqrt(size), rounded to the weights' type as it was in training."""
    return float(np.array(size**0.5).astype(build.weights.dtype))


class Embedding(nnx.Module):
    """A matrix with a row for each token: an embedding, a head, or both if they are tied.

    Tensor parallelism shards it by tokens. Its results are float32, whatever the activations are.
    """

    def __init__(self, build: BuildContext, name: str, tokens: int, width: int) -> None:
        self.kernels = build.kernels
        self.tp = build.tp
        self.tokens = tokens
        self.tokens_per_shard = build.tp.share(tokens, "vocab")
        rows = {f"{name}.weight": tokens}
        self.weight = nnx.data(build.weights.matrix(rows, width, ("vocab", "embed")))
        self.shard = nnx.data(build.shard)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        if self.tp.degree == 1:
            return self.kernels.embed(self.weight, tokens)
        local_ids = jnp.clip(tokens, 0, self.tokens - 1) - self.shard * self.tokens_per_shard
        is_local = ((local_ids >= 0) & (local_ids < self.tokens_per_shard))[..., None]
        return self.tp.sum(jnp.where(is_local, self.kernels.embed(self.weight, local_ids), 0))

    def __call__(self, final: States, live: Live) -> Logits:
        logits = self.kernels.linear(final, self.weight, live, None, None)
        if self.tp.degree == 1:
            return logits
        return self.tp.join(logits)[..., : self.tokens]

"""A mixture of experts, in place of a layer's MLP."""

import functools
import operator

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.core.arrays import MASKED, first_max, size_in_bytes
from specjax.core.platform import Live, Picks
from specjax.models.config import DecoderConfig
from specjax.models.layers import Linear, Parts, scaled
from specjax.models.target import States


def _sum_in_order(terms: Array, axis: int) -> Array:
    """XLA's own sums change their order with the number of rows."""
    return functools.reduce(operator.add, jnp.unstack(terms, axis=axis))


def route(logits: Float[Array, "batch rows experts"], count: int) -> Picks:
    """The best experts, with the softmax of their logits alone."""
    experts, scores = [], []
    for _ in range(count):
        experts.append(first_max(logits))
        scores.append(logits.max(axis=-1))
        logits = jnp.where(jnp.arange(logits.shape[-1]) == experts[-1][..., None], MASKED, logits)
    # The barrier keeps the exponential's last multiplication from fusing with the sum.
    weights = jax.lax.optimization_barrier(jnp.exp(jnp.stack(scores, -1) - scores[0][..., None]))
    return Picks(jnp.stack(experts, axis=-1), weights / _sum_in_order(weights, -1)[..., None])


class Experts(nnx.Module):
    """Each token runs through its own few experts only. The tensors have Mixtral's names."""

    def __init__(self, parts: Parts, name: str, config: DecoderConfig) -> None:
        embed, inner, experts = config.hidden_size, config.intermediate_size, config.experts
        self.kernels, self.split, self.scale = parts.kernels, parts.split, config.residual_scale
        self.experts, self.per_token = experts, config.experts_per_token

        def named(*members: str) -> list[str]:
            return [
                f"{name}.experts.{e}.{member}.weight" for e in range(experts) for member in members
            ]

        gate_up, down = dict.fromkeys(named("w1", "w3"), inner), dict.fromkeys(named("w2"), embed)
        self.router = Linear(parts, {f"{name}.gate": experts}, embed, ("experts", "embed"))
        self.gate_up = nnx.data(parts.weights.matrix(gate_up, embed, ("mlp", "embed"), experts))
        self.down = nnx.data(parts.weights.matrix(down, inner, ("embed", "mlp"), experts))

    @property
    def idle_bytes(self) -> int:
        """The weights that one token leaves unread."""
        held = size_in_bytes((self.gate_up, self.down))
        return held // self.experts * (self.experts - self.per_token)

    def __call__(self, x: States, live: Live, residual: States) -> States:
        kernels, (batch, rows) = self.kernels, live.shape
        routes = route(self.router(x, live), self.per_token)
        experts, weights = (each.reshape(batch, -1) for each in routes)
        x, live = (each.repeat(self.per_token, axis=1) for each in (x, live))
        gated = kernels.swiglu(kernels.linear_by_expert(x, self.gate_up, experts, live), live)
        gated *= scaled(weights, self.scale)[..., None]
        outputs = kernels.linear_by_expert(gated, self.down, experts, live)
        mixed = _sum_in_order(outputs.reshape(batch, rows, self.per_token, -1), axis=2)
        return residual + self.split.sum(mixed)

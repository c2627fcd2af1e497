"""A mixture of experts, in place of a layer's MLP."""

import functools
import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.core.arrays import MASKED, first_max, size_in_bytes
from specjax.core.platform import Live, Picks
from specjax.core.ranking import ranks
from specjax.models.config import DecoderConfig, Routing
from specjax.models.layers import GatedMLP, Linear, Parts, scaled
from specjax.models.target import States


def _sum_in_order(terms: Array, axis: int) -> Array:
    """XLA's own sums change their order with the number of rows."""
    return functools.reduce(operator.add, jnp.unstack(terms, axis=axis))


def _best(scores: Float[Array, "*lead experts"], count: int) -> Picks:
    experts, found = [], []
    for _ in range(count):
        experts.append(first_max(scores))
        found.append(scores.max(axis=-1))
        scores = jnp.where(jnp.arange(scores.shape[-1]) == experts[-1][..., None], MASKED, scores)
    return Picks(jnp.stack(experts, axis=-1), jnp.stack(found, axis=-1))


def _normalised(weights: Array) -> Array:
    # The barrier keeps the weights' last multiplication from fusing with the sum.
    weights = jax.lax.optimization_barrier(weights)
    return weights / (_sum_in_order(weights, -1)[..., None] + 1e-20)


def route(logits: Float[Array, "batch rows experts"], count: int) -> Picks:
    """The best experts, with the softmax of their logits alone."""
    experts, scores = _best(logits, count)
    return Picks(experts, _normalised(jnp.exp(scores - scores[..., :1])))


def route_in_groups(
    logits: Float[Array, "batch rows experts"], bias: Array, count: int, routing: Routing
) -> Picks:
    """The bias only chooses; it is no part of an expert's weight."""
    chances = jax.lax.optimization_barrier(jax.nn.sigmoid(logits))
    grouped = (chances + bias).reshape(*logits.shape[:2], routing.groups, -1)
    if routing.groups_kept < routing.groups:
        is_kept = ranks(_sum_in_order(_best(grouped, 2).chances, -1)) < routing.groups_kept
        grouped = jnp.where(is_kept[..., None], grouped, MASKED / 2)
    experts = _best(grouped.reshape(logits.shape), count).tokens
    weights = jnp.take_along_axis(chances, experts, axis=-1, mode="clip")
    return Picks(experts, (_normalised(weights) if routing.normalised else weights) * routing.scale)


class Experts(nnx.Module):
    """Each token runs through its own few experts only."""

    def __init__(self, parts: Parts, name: str, config: DecoderConfig) -> None:
        embed, experts, routing = config.hidden_size, config.experts, config.routing
        self.kernels, self.split, self.scale = parts.kernels, parts.split, config.residual_scale
        self.experts, self.per_token, self.routing = experts, config.experts_per_token, routing
        inner = routing.expert_size if routing else config.intermediate_size
        gate, up, down = ("gate_proj", "up_proj", "down_proj") if routing else ("w1", "w3", "w2")

        def named(size: int, *members: str) -> dict[str, int]:
            return {f"{name}.experts.{e}.{m}.weight": size for e in range(experts) for m in members}

        matrix = parts.weights.matrix
        self.router = Linear(parts, {f"{name}.gate": experts}, embed, ("experts", "embed"))
        self.gate_up = nnx.data(matrix(named(inner, gate, up), embed, ("mlp", "embed"), experts))
        self.down = nnx.data(matrix(named(embed, down), inner, ("embed", "mlp"), experts))
        self.bias: Any = nnx.data(None)
        self.shared = nnx.data(None)
        if routing:
            self.bias = parts.weights.vector({f"{name}.gate.e_score_correction_bias": experts})
        if routing and routing.shared_size:
            shared = replace(config, intermediate_size=routing.shared_size)
            self.shared = GatedMLP(parts, f"{name}.shared_experts", shared)

    @property
    def idle_bytes(self) -> int:
        """The weights that one token leaves unread."""
        held = size_in_bytes((self.gate_up, self.down))
        return held // self.experts * (self.experts - self.per_token)

    def __call__(self, x: States, live: Live, residual: States) -> States:
        kernels, (batch, rows) = self.kernels, live.shape
        logits = self.router(x, live)
        if self.routing:
            routes = route_in_groups(logits, self.bias, self.per_token, self.routing)
        else:
            routes = route(logits, self.per_token)
        if self.shared:
            residual = self.shared(x, live, residual)
        experts, weights = (each.reshape(batch, -1) for each in routes)
        x, live = (each.repeat(self.per_token, axis=1) for each in (x, live))
        gated = kernels.swiglu(kernels.linear_by_expert(x, self.gate_up, experts, live), live)
        gated *= scaled(weights, self.scale)[..., None]
        outputs = kernels.linear_by_expert(gated, self.down, experts, live)
        mixed = _sum_in_order(outputs.reshape(batch, rows, self.per_token, -1), axis=2)
        return residual + self.split.sum(mixed)

"""A mixture of experts, in place of a layer's MLP."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.core.arrays import MASKED, first_max, rounded, size_in_bytes, sum_in_order
from specjax.core.ranking import ranks
from specjax.models.config import DecoderConfig, Groups
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear, scaled
from specjax.models.layers.mlp import Gate, GatedMLP
from specjax.models.target import States
from specjax.ops.api import Live, Picks


def _best(scores: Float[Array, "*lead experts"], count: int) -> Picks:
    experts, found = [], []
    for _ in range(count):
        experts.append(first_max(scores))
        found.append(scores.max(axis=-1))
        scores = jnp.where(jnp.arange(scores.shape[-1]) == experts[-1][..., None], MASKED, scores)
    return Picks(jnp.stack(experts, axis=-1), jnp.stack(found, axis=-1))


def _normalised(weights: Array) -> Array:
    weights = rounded(weights)
    return weights / (sum_in_order(weights, -1)[..., None] + 1e-20)


def route(logits: Float[Array, "batch rows experts"], count: int) -> Picks:
    """The best experts, with the softmax of their logits alone."""
    experts, scores = _best(logits, count)
    return Picks(experts, _normalised(jnp.exp(scores - scores[..., :1])))


def route_in_groups(
    logits: Float[Array, "batch rows experts"], bias: Array, count: int, groups: Groups
) -> Picks:
    """The bias only chooses; it is no part of an expert's weight."""
    chances = rounded(jax.nn.sigmoid(logits))
    grouped = (chances + bias).reshape(*logits.shape[:2], groups.count, -1)
    if groups.kept < groups.count:
        is_kept = ranks(sum_in_order(_best(grouped, 2).chances, -1)) < groups.kept
        grouped = jnp.where(is_kept[..., None], grouped, MASKED / 2)
    experts = _best(grouped.reshape(logits.shape), count).tokens
    weights = jnp.take_along_axis(chances, experts, axis=-1, mode="clip")
    return Picks(experts, (_normalised(weights) if groups.normalised else weights) * groups.scale)


class ExpertStack(nnx.Module):
    """Each token runs through its own few experts only."""

    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        embed, experts, routing = config.hidden_size, config.experts, config.routing
        self.kernels, self.tp, self.gate = build.kernels, build.tp, Gate(build, config)
        self.experts, self.per_token = experts, config.experts_per_token
        inner = routing.expert_size if routing else config.intermediate_size
        gate, up, down = ("gate_proj", "up_proj", "down_proj") if routing else ("w1", "w3", "w2")

        def named(size: int, *members: str) -> dict[str, int]:
            return {f"{name}.{e}.{m}.weight": size for e in range(experts) for m in members}

        matrix = build.weights.matrix
        self.gate_up = nnx.data(matrix(named(inner, gate, up), embed, ("mlp", "embed"), experts))
        self.down = nnx.data(matrix(named(embed, down), inner, ("embed", "mlp"), experts))

    @property
    def idle_bytes(self) -> int:
        """The weights that one token leaves unread."""
        held = size_in_bytes((self.gate_up, self.down))
        return held // self.experts * (self.experts - self.per_token)

    def __call__(self, x: States, routes: Picks, live: Live) -> States:
        kernels, (batch, rows) = self.kernels, live.shape
        experts, weights = (each.reshape(batch, -1) for each in routes)
        x, live = (each.repeat(self.per_token, axis=1) for each in (x, live))
        gated = self.gate(kernels.linear_by_expert(x, self.gate_up, experts, live), live)
        outputs = kernels.linear_by_expert(gated * weights[..., None], self.down, experts, live)
        return self.tp.sum(sum_in_order(outputs.reshape(batch, rows, self.per_token, -1), 2))


class Experts(nnx.Module):
    """With their router, and any shared expert."""

    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        embed, experts, routing = config.hidden_size, config.experts, config.routing
        self.scale, self.groups = config.residual_scale, routing.groups if routing else None
        self.router = Linear(build, {f"{name}.gate": experts}, embed, ("experts", "embed"))
        self.stack = ExpertStack(build, f"{name}.experts", config)
        self.bias: Any = nnx.data(None)
        self.shared, self.shared_gate = nnx.data(None), nnx.data(None)
        if self.groups:
            self.bias = build.weights.vector({f"{name}.gate.e_score_correction_bias": experts})
        if routing and routing.shared_size:
            owner = f"{name}.shared_experts" if self.groups else f"{name}.shared_expert"
            self.shared = GatedMLP(
                build, owner, replace(config, intermediate_size=routing.shared_size)
            )
            if not self.groups:
                self.shared_gate = Linear(build, {f"{owner}_gate": 1}, embed, ("experts", "embed"))

    def __call__(self, x: States, live: Live, residual: States) -> States:
        logits, count = self.router(x, live), self.stack.per_token
        experts, weights = (
            route_in_groups(logits, self.bias, count, self.groups)
            if self.groups
            else route(logits, count)
        )
        if self.shared and self.shared_gate:
            residual += rounded(jax.nn.sigmoid(self.shared_gate(x, live)) * self.shared(x, live))
        elif self.shared:
            residual = self.shared(x, live, residual)
        return residual + self.stack(x, Picks(experts, scaled(weights, self.scale)), live)

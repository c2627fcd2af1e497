"""A mixture of experts, in place of a layer's MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.core.arrays import MASKED, rounded, size_in_bytes, sum_by_halves, sum_in_order
from specjax.core.parallel.tensor_parallel import EXPERT_MLP
from specjax.core.ranking import ranks
from specjax.models.config import DecoderConfig, Groups
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.mlp import GatedMLP
from specjax.models.target import States
from specjax.ops.kernels import Kernels, cast, scaled
from specjax.ops.specs import Live, Norm, Routes


def _normalised(weights: Array) -> Array:
    weights = rounded(weights)
    return weights / (sum_in_order(weights, -1)[..., None] + 1e-20)


def route(
    kernels: Kernels,
    logits: Float[Array, "batch rows experts"],
    count: int,
    normalised: bool = True,
) -> Routes:
    """The top `count` experts, weighted by a softmax over them if `normalised`, or over all."""
    logits = cast(logits, jnp.float32)
    experts, scores = kernels.top_experts(logits, count)
    weights = jnp.exp(scores - scores[..., :1])
    if normalised:
        return Routes(experts, _normalised(weights))
    return Routes(experts, weights / sum_by_halves(rounded(jnp.exp(logits - scores[..., :1]))))


def route_in_groups(
    kernels: Kernels,
    logits: Float[Array, "batch rows experts"],
    bias: Array,
    count: int,
    groups: Groups,
    normalised: bool,
) -> Routes:
    """DeepSeek-V3's routing. The bias sways the choice of experts, but not their weights."""
    scores = rounded(jax.nn.sigmoid(cast(logits, jnp.float32)))
    grouped = (scores + bias).reshape(*logits.shape[:2], groups.count, -1)
    if groups.kept < groups.count:
        _, best_two = kernels.top_experts(grouped, 2)
        is_kept = ranks(sum_in_order(best_two, -1)) < groups.kept
        grouped = jnp.where(is_kept[..., None], grouped, MASKED / 2)
    experts, _ = kernels.top_experts(grouped.reshape(logits.shape), count)
    weights = jnp.take_along_axis(scores, experts, axis=-1, mode="clip")
    if normalised:
        weights = _normalised(weights)
    return Routes(experts, weights * groups.scale)


class ExpertStack(nnx.Module):
    """The routed experts. Each token runs through only those that its router chose."""

    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        self.kernels = build.kernels
        self.tp = build.tp
        self.activation = config.activation
        self.experts = config.experts
        self.per_token = config.experts_per_token

        embed = config.hidden_size
        if config.routing:
            inner = config.routing.expert_size
            gate = "gate_proj"
            up = "up_proj"
            down = "down_proj"
        else:  # MiniCPM's layout
            inner = config.intermediate_size
            gate = "w1"
            up = "w3"
            down = "w2"

        def tensors(size: int, *members: str, kind: str = "weight") -> dict[str, int]:
            return {f"{name}.{e}.{m}.{kind}": size for e in range(self.experts) for m in members}

        matrix = partial(build.weights.matrix, experts=self.experts)
        self.gate_up = nnx.data(matrix(tensors(inner, gate, up), embed, (EXPERT_MLP, "embed")))
        self.down = nnx.data(matrix(tensors(embed, down), inner, ("embed", EXPERT_MLP)))
        is_spread = build.tp.spreads_experts((EXPERT_MLP,))
        self.shard: Any = nnx.data(build.shard if is_spread else None)
        self.own_experts = self.experts
        if is_spread:
            self.own_experts = build.tp.experts_by_shard(self.experts).shape[1]
        is_biased = bool(config.routing and config.routing.biased)
        self.gate_up_bias: Any = nnx.data(None)
        self.down_bias: Any = nnx.data(None)
        if is_biased:
            biases = tensors(inner, gate, up, kind="bias")
            self.gate_up_bias = build.weights.vector(biases, EXPERT_MLP)
            self.down_bias = build.weights.vector(tensors(embed, down, kind="bias"))
        self.kernels.fuses_experts(self.gate_up, self.down, self.activation, is_biased)

    @property
    def idle_bytes(self) -> int:
        """The size of the weights that one token leaves unread, on average."""
        size = size_in_bytes((self.gate_up, self.down))
        return size * (self.experts - self.per_token) // self.experts

    def __call__(self, x: States, routes: Routes, live: Live) -> States:
        bias = None if self.gate_up_bias is None else self.gate_up_bias.reshape(self.experts, -1)
        own_routes = routes
        if self.shard is not None:
            own_routes, bias = self._own_share(routes, bias)
        output = self.kernels.routed_experts(
            x, self.gate_up, self.down, self.activation, own_routes, live, bias
        )
        output = self.tp.sum(output)
        if self.down_bias is None:
            return output
        biases = self.down_bias.reshape(self.experts, -1)[routes.experts]
        weighted = rounded(biases * routes.weights[..., None])
        return self.kernels.as_activation(output + sum_in_order(weighted, axis=2))

    def _own_share(self, routes: Routes, bias: Array | None) -> tuple[Routes, Array | None]:
        """Under expert parallelism, the routes to this device's experts, and their biases.

        Every device has every token already, so no token travels. The all-reduce adds the results.
        """
        first = self.shard * self.own_experts
        local = routes.experts - first
        held = (local >= 0) & (local < self.own_experts)
        if bias is not None:
            bias = jnp.take(bias, first + jnp.arange(self.own_experts), axis=0, mode="clip")
        return Routes(jnp.where(held, local, 0), routes.weights, held), bias


class Experts(nnx.Module):
    """A router, the routed experts and any shared expert."""

    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        embed = config.hidden_size
        routing = config.routing
        self.kernels = build.kernels
        self.scale = config.residual_scale
        self.groups = routing.groups if routing else None
        self.normalised = routing.normalised if routing else True
        is_biased = bool(routing and routing.biased)
        outputs = {f"{name}.gate": config.experts}
        self.router = Linear(build, outputs, embed, ("experts", "embed"), is_biased)
        self.stack = ExpertStack(build, f"{name}.experts", config)

        self.bias: Any = nnx.data(None)
        if self.groups:
            bias = {f"{name}.gate.e_score_correction_bias": config.experts}
            self.bias = build.weights.vector(bias)

        self.shared = nnx.data(None)
        self.shared_gate = nnx.data(None)
        if routing and routing.shared_size:
            shared = f"{name}.shared_experts" if self.groups else f"{name}.shared_expert"
            shared_config = replace(config, intermediate_size=routing.shared_size)
            self.shared = GatedMLP(build, shared, shared_config)
            if not self.groups:
                self.shared_gate = Linear(build, {f"{shared}_gate": 1}, embed, ("experts", "embed"))

    def __call__(self, x: States, live: Live, residual: States, norm: Norm | None = None) -> States:
        """residual + experts(norm(x))."""
        x = self.kernels.normalize(x, norm, live)
        logits = self.router(x, live)
        count = self.stack.per_token
        if self.groups:
            routes = route_in_groups(
                self.kernels, logits, self.bias, count, self.groups, self.normalised
            )
        else:
            routes = route(self.kernels, logits, count, self.normalised)
        routes = routes._replace(weights=scaled(routes.weights, self.scale))

        if self.shared and self.shared_gate:
            residual += rounded(jax.nn.sigmoid(self.shared_gate(x, live)) * self.shared(x, live))
        elif self.shared:
            residual = self.shared(x, live, residual)
        return residual + self.stack(x, routes, live)

"""The feed-forward block of a layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.core.arrays import rounded
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear, scaled
from specjax.models.target import States
from specjax.ops.api import Live, Rows


class Gate(nnx.Module):
    """The activation of a row's first half, times its second."""

    def __init__(self, build: BuildContext, config: DecoderConfig) -> None:
        self.kernels, self.threshold, self.gelu = build.kernels, config.gate_threshold, config.gelu

    def __call__(self, both: Rows, live: Live) -> Rows:
        gate, values = jnp.split(both, 2, axis=-1)
        if self.gelu:
            return rounded(jax.nn.gelu(gate) * values)
        if self.threshold is not None:
            return jnp.where(gate > self.threshold, gate, 0) * values
        return self.kernels.swiglu(both, live)


class GatedMLP(nnx.Module):
    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        embed, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate, self.scale = Gate(build, config), config.residual_scale
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up_proj = Linear(build, gate_up, embed, ("mlp", "embed"), bias)
        self.down_proj = Linear(build, {f"{name}.down_proj": embed}, inner, ("embed", "mlp"), bias)

    def __call__(self, x: States, live: Live, residual: States | None = None) -> States:
        gated = self.gate(self.gate_up_proj(x, live), live)
        return self.down_proj(scaled(gated, self.scale), live, residual)


class PlainMLP(nnx.Module):
    """Two biased products around an exact GELU."""

    def __init__(self, build: BuildContext, name: str, width: int, inner: int) -> None:
        self.fc1 = Linear(build, {f"{name}.fc1": inner}, width, ("mlp", "embed"), bias=True)
        self.fc2 = Linear(build, {f"{name}.fc2": width}, inner, ("embed", "mlp"), bias=True)

    def __call__(self, x: States, live: Live, residual: States) -> States:
        x = self.fc1(x, live)
        return self.fc2(x * (0.5 + rounded(0.5 * jax.lax.erf(x * 0.5**0.5))), live, residual)

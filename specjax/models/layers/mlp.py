"""The feed-forward block of a layer. A call gives residual + mlp(norm(x))."""

from flax import nnx

from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.target import States
from specjax.ops.specs import Live, Norm


class GatedMLP(nnx.Module):
    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        embed = config.hidden_size
        inner = config.intermediate_size
        bias = config.mlp_bias
        self.kernels = build.kernels
        self.activation = config.activation
        self.scale = config.residual_scale
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up_proj = Linear(build, gate_up, embed, ("mlp", "embed"), bias)
        down = {f"{name}.down_proj": embed}
        self.down_proj = Linear(build, down, inner, ("embed", "mlp"), bias, self.scale)

    def __call__(
        self, x: States, live: Live, residual: States | None = None, norm: Norm | None = None
    ) -> States:
        output = self.kernels.gated_mlp(
            x,
            norm,
            self.gate_up_proj.projection,
            self.down_proj.projection,
            self.activation,
            live,
            residual=self.down_proj.local_residual(residual),
            scale=self.scale,
        )
        return self.down_proj.all_reduce(output, residual)


class PlainMLP(nnx.Module):
    """Two biased products around an exact GELU."""

    def __init__(self, build: BuildContext, name: str, width: int, inner: int) -> None:
        self.kernels = build.kernels
        self.fc1 = Linear(build, {f"{name}.fc1": inner}, width, ("mlp", "embed"), bias=True)
        self.fc2 = Linear(build, {f"{name}.fc2": width}, inner, ("embed", "mlp"), bias=True)

    def __call__(self, x: States, live: Live, residual: States, norm: Norm | None = None) -> States:
        own_residual = self.fc2.local_residual(residual)
        output = self.kernels.gelu_mlp(
            x, norm, self.fc1.projection, self.fc2.projection, live, own_residual
        )
        return self.fc2.all_reduce(output, residual)

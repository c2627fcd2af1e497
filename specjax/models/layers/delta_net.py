"""Gated DeltaNet (Yang et al. 2024, arXiv 2412.06464), in the place of a layer's attention.

Unlike a KV cache, its state cannot be rolled back when drafts are rejected. So a pass leaves the
state as it was, and `commit` then applies the accepted rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import put, rounded, sum_in_order
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Metadata, PackedMetadata, groups_of, join_groups
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import RMSNorm
from specjax.models.target import Capacity, GroupPaths, States
from specjax.ops.kernels import cast, true_after
from specjax.ops.specs import SILU, Deltas, Memories, Norm

_L2_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    heads: int  # value heads
    key_dim: int
    value_dim: int
    kernel_size: int  # of the causal convolution

    @property
    def widths(self) -> dict[str, int]:
        """The number of channels of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.heads * self.value_dim}


class Recurrence(NamedTuple):
    """What a recurrent layer keeps for each seat, in place of a KV cache."""

    memories: Memories
    latest: Float[Array, "seats history channels"]  # the convolution's latest inputs
    pending: Any = None  # what a pass leaves for its commit


class _ConvInputs(NamedTuple):
    """All that the convolution reads in a pass, as one table of rows.

    The rows of the pass come first. Then come the `history` latest inputs of each sequence's
    prefix, group by group.
    """

    table: Float[Array, "entries channels"]
    history: int

    def locate(
        self,
        metadata: Metadata,
        number: int,
        paths: Bool[Array, "batch ends nodes"],
        depths: Int[Array, "batch ends count"],
    ) -> Int[Array, "batch ends count"]:
        """The entries at `depths` along paths of group `number`. The prefix ends at depth -1."""
        groups = groups_of(metadata)
        rectangle = groups[number].metadata
        node_depths = rectangle.positions - rectangle.prefix_lengths[:, None]
        found = paths[:, :, None] & (node_depths[:, None, None] == depths[..., None])
        nodes = jnp.where(found, jnp.arange(node_depths.shape[1]), 0).max(axis=-1)
        in_pass = groups[number].offsets[:, None, None] + nodes

        earlier_sequences = sum(len(group.metadata.live) for group in groups[:number])
        sequences = earlier_sequences + jnp.arange(len(rectangle.live))
        prefix_ends = metadata.live.size + self.history * (sequences + 1)
        return jnp.where(depths < 0, prefix_ends[:, None, None] + depths, in_pass)

    def read(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape channels"]:
        return self.table.at[jnp.clip(index, 0, len(self.table) - 1)].get(mode="promise_in_bounds")


class DeltaNet(nnx.Module):
    def __init__(
        self, build: BuildContext, name: str, config: DecoderConfig, delta: DeltaConfig
    ) -> None:
        embed = config.hidden_size
        widths = delta.widths
        # Tensor parallelism shards every tensor by key heads.
        key_axis = HeadAxis(delta.key_heads, delta.key_dim)
        value_axis = HeadAxis(delta.key_heads, delta.value_dim)
        head_axis = HeadAxis(delta.key_heads, 1)

        self.kernels = build.kernels
        self.delta = delta
        self.heads = build.tp.share(delta.heads, head_axis)
        self.key_heads = build.tp.share(delta.key_heads, head_axis)

        def projection(members: str, size: int, axis: HeadAxis) -> Linear:
            outputs = {f"{name}.in_proj_{member}": size for member in members}
            return Linear(build, outputs, embed, (axis, "embed"))

        def filters(members: str, axis: HeadAxis) -> Array:
            sizes = {f"{name}.conv1d_{n}.weight": widths[n] * delta.kernel_size for n in members}
            flat_axis = axis._replace(dim=axis.dim * delta.kernel_size)
            return nnx.data(build.weights.vector(sizes, flat_axis))

        self.qk_proj = projection("qk", widths["k"], key_axis)
        self.vz_proj = projection("vz", widths["v"], value_axis)  # values and output gates
        self.ab_proj = projection("ab", delta.heads, head_axis)  # time steps and update rates
        self.qk_filters = filters("qk", key_axis)
        self.v_filters = filters("v", value_axis)
        self.a_log = nnx.data(build.weights.vector({f"{name}.A_log": delta.heads}, head_axis))
        self.dt_bias = nnx.data(build.weights.vector({f"{name}.dt_bias": delta.heads}, head_axis))
        self.norm = RMSNorm(build, f"{name}.norm", delta.value_dim, config.norm_epsilon)
        outputs = {f"{name}.out_proj": embed}
        self.out_proj = Linear(build, outputs, widths["v"], ("embed", value_axis))
        self.kernels.fuses_delta_rule(delta.key_dim, delta.value_dim)

    def init_kv_cache(self, capacity: Capacity) -> Recurrence:
        delta = self.delta
        channels = 2 * self.key_heads * delta.key_dim + self.heads * delta.value_dim
        return Recurrence(
            jnp.zeros((capacity.seats, self.heads, delta.key_dim, delta.value_dim)),
            jnp.zeros((capacity.seats, delta.kernel_size - 1, channels)),
        )

    def __call__(
        self,
        x: States,
        metadata: Metadata,
        angles: Any,
        state: Recurrence,
        residual: States,
        norm: Norm | None = None,
    ) -> tuple[States, Recurrence]:
        """Called as `Attention` is. It has no use for `angles`."""
        live = metadata.live
        x = self.kernels.normalize(x, norm, live)
        values, gates = jnp.split(self.vz_proj(x, live), 2, axis=-1)
        inputs = jnp.concatenate([self.qk_proj(x, live), values], axis=-1)
        prefixes = [_prefix_inputs(state, group.metadata) for group in groups_of(metadata)]
        convolved = self._convolve(self._conv_inputs(inputs, prefixes), metadata)
        deltas = self._deltas(convolved, cast(self.ab_proj(x, live), jnp.float32), live)

        if isinstance(metadata, PackedMetadata):
            output, traces = self.kernels.gated_delta_rule_packed(state.memories, deltas, metadata)
        else:
            output, trace = self.kernels.gated_delta_rule(state.memories, deltas, metadata)
            traces = [trace]
        # This makes the commit's write of `state.latest` depend on the read above. Otherwise XLA
        # would copy the inputs of every seat. The inputs of a row that has failed do not matter.
        inputs = jnp.where(jnp.isnan(output[:, :, 0, :1]), 0, inputs)
        output = self.norm(output, live).reshape(*live.shape, self.heads * self.delta.value_dim)
        gated = self.kernels.activate(jnp.concatenate([gates, output], axis=-1), SILU, live)
        pending = (inputs, prefixes, traces)
        return self.out_proj(gated, live, residual), state._replace(pending=pending)

    def _conv_inputs(self, inputs: Array, prefixes: list[Array]) -> _ConvInputs:
        rows = [each.reshape(-1, inputs.shape[-1]) for each in (inputs, *prefixes)]
        return _ConvInputs(jnp.concatenate(rows), self.delta.kernel_size - 1)

    def _convolve(self, inputs: _ConvInputs, metadata: Metadata) -> Array:
        """The causal convolution of each row with its nearest ancestors."""
        filters = jnp.concatenate([self.qk_filters, self.v_filters])
        filters = filters.reshape(-1, self.delta.kernel_size).T
        indices = []
        for number, group in enumerate(groups_of(metadata)):
            rectangle = group.metadata
            depths = rectangle.positions - rectangle.prefix_lengths[:, None]
            window = depths[..., None] + jnp.arange(1 - self.delta.kernel_size, 1)
            indices.append(inputs.locate(metadata, number, rectangle.mask, window))
        windows = inputs.read(join_groups(metadata, indices))
        return jax.nn.silu(sum_in_order(rounded(windows * filters), axis=2))

    def _deltas(self, convolved: Array, steps_and_rates: Array, live: Array) -> Deltas:
        dim = self.delta.key_dim
        width = self.key_heads * dim
        queries, keys, values = jnp.split(convolved, [width, 2 * width], axis=-1)
        steps, rates = jnp.split(steps_and_rates, 2, axis=-1)

        def l2_normalize(x: Array, length: float) -> Array:
            """Scales each head to an L2 norm of `length`, which RMSNorm can do."""
            heads = x.reshape(*live.shape, -1, dim)
            weight = jnp.full(dim, length / dim**0.5)
            return self.kernels.rms_norm(heads, weight, _L2_NORM_EPSILON / dim, live)

        return Deltas(
            queries=l2_normalize(queries, dim**-0.5),
            keys=l2_normalize(keys, 1),
            values=values.reshape(*live.shape, self.heads, -1),
            log_decays=-rounded(jnp.exp(self.a_log)) * self.kernels.softplus(steps + self.dt_bias),
            rates=jax.nn.sigmoid(rates),
        )

    @jax.jit
    def commit(self, state: Recurrence, metadata: Metadata, paths: GroupPaths) -> Recurrence:
        """Applies the rows of each accepted path to its seat's state."""
        memories, latest, (rows, prefixes, traces) = state
        inputs = self._conv_inputs(rows, prefixes)
        for number, (group, path) in enumerate(zip(groups_of(metadata), paths, strict=True)):
            rectangle = group.metadata
            kept = rectangle.live
            if path is not None:
                kept &= (path[..., None] == jnp.arange(kept.shape[1])).any(axis=1)
            if len(paths) > 1:  # one group's update must follow every group's read
                kept &= true_after(rows[..., 0])
            depths = kept.sum(axis=1)[:, None, None] + jnp.arange(-inputs.history, 0)
            index = inputs.locate(metadata, number, kept[:, None], depths)
            latest = put(latest, rectangle.seats, inputs.read(index[:, 0]))
            memories = self.kernels.update_state(memories, traces[number], rectangle, kept)
        return Recurrence(memories, latest)


def _prefix_inputs(
    state: Recurrence, metadata: AttentionMetadata
) -> Float[Array, "batch history channels"]:
    """The convolution's latest inputs. A new sequence has zeros, whatever its seat still holds."""
    has_prefix = metadata.prefix_lengths[:, None, None] > 0
    return jnp.where(has_prefix, state.latest[metadata.seats], 0)

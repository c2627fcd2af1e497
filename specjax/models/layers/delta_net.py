"""Gated DeltaNet (Yang et al. 2024, arXiv 2412.06464), in the place of a layer's attention.

Its state cannot be truncated. So a pass leaves it as it was, and `commit` applies the kept rows.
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
from specjax.ops.kernels import cast
from specjax.ops.specs import SILU, Deltas, Memories, Norm

_UNIT_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def widths(self) -> dict[str, int]:
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.heads * self.value_dim}


class Recurrence(NamedTuple):
    """What a recurrent layer keeps for each seat, in place of a KV cache."""

    memories: Memories
    latest: Float[Array, "seats taps-1 channels"]  # the convolution's latest inputs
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
        own = groups[number].metadata
        node_depths = own.positions - own.prefix_lengths[:, None]
        found = paths[:, :, None] & (node_depths[:, None, None] == depths[..., None])
        nodes = jnp.where(found, jnp.arange(node_depths.shape[1]), 0).max(axis=-1)
        in_pass = groups[number].offsets[:, None, None] + nodes

        earlier_sequences = sum(len(group.metadata.live) for group in groups[:number])
        sequences = earlier_sequences + jnp.arange(len(own.live))
        prefix_ends = metadata.live.size + self.history * (sequences + 1)
        return jnp.where(depths < 0, prefix_ends[:, None, None] + depths, in_pass)

    def read(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape channels"]:
        return self.table.at[jnp.clip(index, 0, len(self.table) - 1)].get(mode="promise_in_bounds")


class DeltaNet(nnx.Module):
    def __init__(
        self, build: BuildContext, name: str, config: DecoderConfig, own: DeltaConfig
    ) -> None:
        self.kernels, self.own, embed, widths = build.kernels, own, config.hidden_size, own.widths
        by_key, by_value, by_head = (
            HeadAxis(own.key_heads, n) for n in (own.key_dim, own.value_dim, 1)
        )
        self.heads, self.key_heads = (
            build.tp.share(n, by_head) for n in (own.heads, own.key_heads)
        )

        def project(members: str, size: int, axis: HeadAxis) -> Linear:
            return Linear(
                build, {f"{name}.in_proj_{n}": size for n in members}, embed, (axis, "embed")
            )

        def filters(members: str, axis: HeadAxis) -> Array:
            sizes = {f"{name}.conv1d_{n}.weight": widths[n] * own.taps for n in members}
            return nnx.data(build.weights.vector(sizes, axis._replace(dim=axis.dim * own.taps)))

        self.qk_proj, self.vz_proj = (
            project("qk", widths["k"], by_key),
            project("vz", widths["v"], by_value),
        )
        self.ab_proj = project("ab", own.heads, by_head)
        self.qk_filters, self.v_filters = filters("qk", by_key), filters("v", by_value)
        self.log_speeds = nnx.data(build.weights.vector({f"{name}.A_log": own.heads}, by_head))
        self.step_bias = nnx.data(build.weights.vector({f"{name}.dt_bias": own.heads}, by_head))
        self.norm = RMSNorm(build, f"{name}.norm", own.value_dim, config.norm_epsilon)
        self.out_proj = Linear(build, {f"{name}.out_proj": embed}, widths["v"], ("embed", by_value))

    def init_kv_cache(self, capacity: Capacity) -> Recurrence:
        own = self.own
        channels = 2 * self.key_heads * own.key_dim + self.heads * own.value_dim
        return Recurrence(
            jnp.zeros((capacity.seats, self.heads, own.key_dim, own.value_dim)),
            jnp.zeros((capacity.seats, own.taps - 1, channels)),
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
        output = self.norm(output, live).reshape(*live.shape, self.heads * self.own.value_dim)
        gated = self.kernels.activate(jnp.concatenate([gates, output], axis=-1), SILU, live)
        pending = (inputs, prefixes, traces)
        return self.out_proj(gated, live, residual), state._replace(pending=pending)

    def _conv_inputs(self, inputs: Array, prefixes: list[Array]) -> _ConvInputs:
        rows = [each.reshape(-1, inputs.shape[-1]) for each in (inputs, *prefixes)]
        return _ConvInputs(jnp.concatenate(rows), self.own.taps - 1)

    def _convolve(self, inputs: _ConvInputs, metadata: Metadata) -> Array:
        """The causal convolution of each row with its nearest ancestors."""
        filters = jnp.concatenate([self.qk_filters, self.v_filters]).reshape(-1, self.own.taps).T
        indices = []
        for number, group in enumerate(groups_of(metadata)):
            own = group.metadata
            depths = own.positions - own.prefix_lengths[:, None]
            window = depths[..., None] + jnp.arange(1 - self.own.taps, 1)
            indices.append(inputs.locate(metadata, number, own.mask, window))
        windows = inputs.read(join_groups(metadata, indices))
        return jax.nn.silu(sum_in_order(rounded(windows * filters), axis=2))

    def _deltas(self, convolved: Array, steps_and_rates: Array, live: Array) -> Deltas:
        dim, width = self.own.key_dim, self.key_heads * self.own.key_dim
        queries, keys, values = jnp.split(convolved, [width, 2 * width], axis=-1)
        steps, rates = jnp.split(steps_and_rates, 2, axis=-1)

        def of_length(length: float, x: Array) -> Array:
            weight, heads = jnp.full(dim, length / dim**0.5), x.reshape(*live.shape, -1, dim)
            return self.kernels.rms_norm(heads, weight, _UNIT_EPSILON / dim, live)

        return Deltas(
            of_length(dim**-0.5, queries),
            of_length(1, keys),
            values.reshape(*live.shape, self.heads, -1),
            -rounded(jnp.exp(self.log_speeds)) * jax.nn.softplus(steps + self.step_bias),
            jax.nn.sigmoid(rates),
        )

    @jax.jit
    def commit(self, state: Recurrence, metadata: Metadata, paths: GroupPaths) -> Recurrence:
        """Applies the rows of each accepted path to its seat's state."""
        memories, latest, (rows, prefixes, traces) = state
        inputs = self._conv_inputs(rows, prefixes)
        for number, (group, path) in enumerate(zip(groups_of(metadata), paths, strict=True)):
            own = group.metadata
            kept = own.live
            if path is not None:
                kept &= (path[..., None] == jnp.arange(kept.shape[1])).any(axis=1)
            depths = kept.sum(axis=1)[:, None, None] + jnp.arange(-inputs.history, 0)
            index = inputs.locate(metadata, number, kept[:, None], depths)
            latest = put(latest, own.seats, inputs.read(index[:, 0]))
            memories = self.kernels.update_state(memories, traces[number], own, kept)
        return Recurrence(memories, latest)


def _prefix_inputs(
    state: Recurrence, metadata: AttentionMetadata
) -> Float[Array, "batch taps-1 channels"]:
    """The convolution's latest inputs. A new sequence has zeros, whatever its seat still holds."""
    has_prefix = metadata.prefix_lengths[:, None, None] > 0
    return jnp.where(has_prefix, state.latest[metadata.seats], 0)

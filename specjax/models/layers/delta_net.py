"""Gated DeltaNet (Yang et al. 2024, arXiv 2412.06464), in the place of a layer's attention.

Its state cannot be truncated. So a pass leaves it as it was, and `commit` applies the kept rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import put, rounded, sum_in_order, take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import RMSNorm
from specjax.models.target import Capacity, Path, States
from specjax.ops.api import Deltas, Memories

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
    memories: Memories
    latest: Float[Array, "seats taps-1 channels"]  # inputs of the convolution
    pending: Any = None  # between a pass and its commit


def _along_paths(
    line: Array,
    metadata: AttentionMetadata,
    paths: Bool[Array, "batch ends nodes"],
    depths: Int[Array, "batch ends count"],
) -> Float[Array, "batch ends count channels"]:
    """The inputs at these depths of each path. `line` has the prefix's latest, then the nodes'."""
    own = metadata.positions - metadata.prefix_lengths[:, None]
    found = paths[:, :, None] & (own[:, None, None] == depths[..., None])
    nodes = jnp.where(found, jnp.arange(own.shape[1]), 0).max(axis=-1)
    return take(line, line.shape[1] - own.shape[1] + jnp.where(depths < 0, depths, nodes))


class DeltaNet(nnx.Module):
    def __init__(
        self, parts: BuildContext, name: str, config: DecoderConfig, own: DeltaConfig
    ) -> None:
        self.kernels, self.own, embed, widths = parts.kernels, own, config.hidden_size, own.widths
        by_key, by_value, by_head = (
            HeadAxis(own.key_heads, n) for n in (own.key_dim, own.value_dim, 1)
        )
        self.heads, self.key_heads = (
            parts.tp.share(n, by_head) for n in (own.heads, own.key_heads)
        )

        def project(members: str, size: int, axis: HeadAxis) -> Linear:
            return Linear(
                parts, {f"{name}.in_proj_{n}": size for n in members}, embed, (axis, "embed")
            )

        def filters(members: str, axis: HeadAxis) -> Array:
            sizes = {f"{name}.conv1d_{n}.weight": widths[n] * own.taps for n in members}
            return nnx.data(parts.weights.vector(sizes, axis._replace(dim=axis.dim * own.taps)))

        self.qk_proj, self.vz_proj = (
            project("qk", widths["k"], by_key),
            project("vz", widths["v"], by_value),
        )
        self.ab_proj = project("ab", own.heads, by_head)
        self.qk_filters, self.v_filters = filters("qk", by_key), filters("v", by_value)
        self.log_speeds = nnx.data(parts.weights.vector({f"{name}.A_log": own.heads}, by_head))
        self.step_bias = nnx.data(parts.weights.vector({f"{name}.dt_bias": own.heads}, by_head))
        self.norm = RMSNorm(parts, f"{name}.norm", own.value_dim, config.norm_epsilon)
        self.out_proj = Linear(parts, {f"{name}.out_proj": embed}, widths["v"], ("embed", by_value))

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
        metadata: AttentionMetadata,
        angles: Any,
        state: Recurrence,
        residual: States,
    ) -> tuple[States, Recurrence]:
        kernels, live, own = self.kernels, metadata.live, self.own
        values, gates = jnp.split(self.vz_proj(x, live), 2, axis=-1)
        latest = jnp.where(
            metadata.prefix_lengths[:, None, None] > 0, state.latest[metadata.seats], 0
        )
        line = jnp.hstack([latest, jnp.concatenate([self.qk_proj(x, live), values], axis=-1)])
        deltas = self._deltas(self._convolve(line, metadata), self.ab_proj(x, live), live)

        mixed, trace = kernels.gated_delta_rule(state.memories, deltas, metadata)
        # A failed sequence's inputs do not matter. This orders their write after the read, or XLA
        # would copy those of every seat.
        line = jnp.where(jnp.isnan(mixed[:, :1, 0, :1]), 0, line)
        mixed = self.norm(mixed, live).reshape(*live.shape, self.heads * own.value_dim)
        gated = kernels.swiglu(jnp.concatenate([gates, mixed], axis=-1), live)
        return self.out_proj(gated, live, residual), state._replace(pending=(line, trace))

    def _convolve(self, line: Array, metadata: AttentionMetadata) -> Array:
        filters = jnp.concatenate([self.qk_filters, self.v_filters]).reshape(-1, self.own.taps).T
        depths = metadata.positions - metadata.prefix_lengths[:, None]
        windows = _along_paths(
            line, metadata, metadata.mask, depths[..., None] + jnp.arange(1 - self.own.taps, 1)
        )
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
    def commit(
        self, state: Recurrence, metadata: AttentionMetadata, path: Path | None
    ) -> Recurrence:
        (line, trace), kept = state.pending, metadata.live
        if path is not None:
            kept &= (path[..., None] == jnp.arange(kept.shape[1])).any(axis=1)
        depths = kept.sum(axis=1)[:, None, None] + jnp.arange(1 - self.own.taps, 0)
        latest = _along_paths(line, metadata, kept[:, None], depths)[:, 0]
        memories = self.kernels.update_state(state.memories, trace, metadata, kept)
        return Recurrence(memories, put(state.latest, metadata.seats, latest))

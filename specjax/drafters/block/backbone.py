"""A small decoder that runs once over a block, and knows the past only by the target's states.

Slot t of each layer's pool holds the key and value of the target's taps at t. A block's own follow
them for one pass, and the next round overwrites them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool

from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.core.weights import STREAMS
from specjax.drafters.block.layout import BlockLayout
from specjax.models.config import DecoderConfig
from specjax.models.decoder import KVCaches
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear, scaled
from specjax.models.layers.mlp import GatedMLP
from specjax.models.layers.norms import RMSNorm
from specjax.models.layers.rope import Angles
from specjax.models.target import Capacity, States
from specjax.ops.api import Heads, KVCache, Live

Finish = Callable[[States], States]


class Convolution(nnx.Module):
    """Mixes each row with those before it, around a sublayer, by weights that the row chooses."""

    def __init__(self, build: BuildContext, name: str, width: int, length: int, group: int) -> None:
        self.length, self.group = length, group
        self.base_kernel = nnx.data(build.weights.array(f"{name}.base_kernel", (2, length, width)))
        outputs = {f"{name}.kernel_projection": 2 * length * width // group}
        self.kernel_projection = Linear(build, outputs, width, ("kernels", "embed"))

    def __call__(self, x: States, live: Live) -> tuple[States, Finish]:
        changes = self.kernel_projection(x, live).reshape(*live.shape, 2, self.length, -1)
        kernels = self.base_kernel + changes.repeat(self.group, axis=-1)

        def convolve(side: int, rows: States) -> States:
            padded, size = jnp.pad(rows, ((0, 0), (self.length, 0), (0, 0))), rows.shape[1]
            earlier = (padded[:, self.length - back :][:, :size] for back in range(self.length))
            return sum(
                (kernels[:, :, side, back] * each for back, each in enumerate(earlier)),
                start=jnp.float32(0),
            )

        return convolve(0, x), lambda output: convolve(1, output)


def _unconvolved(x: States, live: Live) -> tuple[States, Finish]:
    return x, lambda output: output


class BlockAttention(nnx.Module):
    """Rows of the context have no queries, so those are a product of their own."""

    def __init__(
        self, build: BuildContext, index: int, config: DecoderConfig, layout: BlockLayout
    ) -> None:
        name, width, dim = f"layers.{index}.self_attn", config.hidden_size, config.head_dim
        wide, narrow = config.heads * dim, config.kv_heads * dim
        axis, bias = HeadAxis(config.kv_heads, dim), config.qkv_bias
        self.kernels, self.cache_dtype, self.dim = build.kernels, build.cache_dtype, dim
        self.window, self.turned = config.windows[index], layout.turned[index]
        self.kv_heads, self.value_scale = build.tp.share(narrow, axis) // dim, layout.value_scale

        self.q_proj = Linear(build, {f"{name}.q_proj": wide}, width, (axis, "embed"), bias)
        both = {f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
        self.kv_proj = Linear(build, both, width, (axis, "embed"), bias)
        self.o_proj = Linear(build, {f"{name}.o_proj": width}, wide, ("embed", axis), bias)
        self.q_norm, self.k_norm = (
            RMSNorm.of(build, f"{name}.{n}_norm", config, dim) for n in "qk"
        )
        sinks, by_head = {f"{name}.attention_sink_bias": config.heads}, HeadAxis(config.kv_heads, 1)
        self.sinks = nnx.data(build.weights.vector(sinks, by_head) if layout.sinks[index] else None)

    def init_kv_cache(self, capacity: Capacity) -> KVCache:
        geometry = capacity.pages, capacity.page_size, self.kv_heads, self.dim
        return self.kernels.init_kv_cache(*geometry, self.cache_dtype)

    def _turn(self, heads: Heads, angles: Angles, live: Live) -> Heads:
        every = range(heads.shape[2])
        return self.kernels.apply_rope(heads, *angles, live, every) if self.turned else heads

    def write(
        self, x: States, metadata: AttentionMetadata, angles: Angles, kv_cache: KVCache
    ) -> KVCache:
        both = self.kv_proj(x, metadata.live).reshape(*metadata.live.shape, -1, self.dim)
        keys, values = jnp.split(both, 2, axis=2)
        keys = self._turn(self.k_norm(keys, metadata.live), angles, metadata.live)
        return self.kernels.write(kv_cache, keys, values, metadata)

    def __call__(
        self, x: States, metadata: AttentionMetadata, angles: Angles, kv_cache: KVCache
    ) -> tuple[States, KVCache]:
        live, kv_cache = metadata.live, self.write(x, metadata, angles, kv_cache)
        queries = self.q_proj(x, live).reshape(*live.shape, -1, self.dim)
        queries = self._turn(self.q_norm(queries, live), angles, live)
        mixed = self.kernels.attend(
            queries, kv_cache, metadata, self.dim**-0.5, self.window, self.sinks
        )
        return self.o_proj(scaled(mixed.reshape(*live.shape, -1), self.value_scale), live), kv_cache


class BlockLayer(nnx.Module):
    def __init__(
        self, build: BuildContext, index: int, config: DecoderConfig, layout: BlockLayout
    ) -> None:
        name = f"layers.{index}"

        def convolution(of: str) -> Any:
            if layout.convolution is None:
                return _unconvolved
            return Convolution(build, f"{name}.{of}_conv", config.hidden_size, *layout.convolution)

        self.causal, self.window = layout.causal[index], config.windows[index]
        self.input_layernorm = RMSNorm.of(build, f"{name}.input_layernorm", config)
        self.self_attn = BlockAttention(build, index, config, layout)
        self.mlp_layernorm = RMSNorm.of(build, f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMLP(build, f"{name}.mlp", config)
        self.attention_conv, self.mlp_conv = convolution("attention"), convolution("mlp")

    def _mask(self, batch: int, rows: int) -> Bool[Array, "batch rows rows"]:
        """How far a row looks ahead. Attention itself limits how far it looks back."""
        reach = 1 if self.causal else self.window or rows
        ahead = np.arange(rows) - np.arange(rows)[:, None]
        return jnp.broadcast_to(ahead < reach, (batch, rows, rows))

    def __call__(
        self, x: States, metadata: AttentionMetadata, angles: Angles, kv_cache: KVCache
    ) -> tuple[States, KVCache]:
        live, metadata = metadata.live, metadata.replace(mask=self._mask(*metadata.live.shape))
        normed, finish = self.attention_conv(self.input_layernorm(x, live), live)
        attended, kv_cache = self.self_attn(normed, metadata, angles, kv_cache)
        x += finish(attended)
        normed, finish = self.mlp_conv(self.mlp_layernorm(x, live), live)
        return x + finish(self.mlp(normed, live)), kv_cache


class Backbone(nnx.Module):
    def __init__(
        self, build: BuildContext, config: DecoderConfig, layout: BlockLayout, tap_width: int
    ) -> None:
        joined, self.rope = len(layout.taps) * tap_width, config.rope
        self.fc = Linear(build, {"fc": config.hidden_size}, joined, ("embed", STREAMS))
        self.hidden_norm = RMSNorm.of(build, "hidden_norm", config)
        self.layers = nnx.List(
            BlockLayer(build, n, config, layout) for n in range(len(config.windows))
        )
        self.norm = RMSNorm.of(build, "norm", config)

    def empty_cache(self, capacity: Capacity) -> KVCaches:
        return tuple(layer.self_attn.init_kv_cache(capacity) for layer in self.layers)

    def remember(
        self, taps: tuple[States, ...], metadata: AttentionMetadata, cache: KVCaches
    ) -> tuple[States, KVCaches]:
        """Every layer reads the same fusion of the taps, which is returned too."""
        fused = self.hidden_norm(
            self.fc(jnp.concatenate(taps, axis=-1), metadata.live), metadata.live
        )
        angles, pairs = self.rope.angles(metadata), zip(self.layers, cache, strict=True)
        return fused, tuple(
            layer.self_attn.write(fused, metadata, angles, kv_cache) for layer, kv_cache in pairs
        )

    def __call__(
        self, x: States, metadata: AttentionMetadata, cache: KVCaches
    ) -> tuple[States, KVCaches]:
        angles, kv_caches = self.rope.angles(metadata), list(cache)
        for index, layer in enumerate(self.layers):
            x, kv_caches[index] = layer(x, metadata, angles, kv_caches[index])
        return self.norm(x, metadata.live), tuple(kv_caches)

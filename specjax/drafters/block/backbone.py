"""A small decoder that runs once over a block, and sees the context as the target's states.

Slot t of each layer's KV cache holds a key and a value made from the target's taps at position t.
The block's own keys and values follow them for one pass, and the next round overwrites those.
"""

from collections.abc import Callable
from dataclasses import replace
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
from specjax.models.layers.linear import Linear
from specjax.models.layers.mlp import GatedMLP
from specjax.models.layers.norms import RMSNorm
from specjax.models.target import Capacity, States
from specjax.ops.specs import (
    Angles,
    AttentionSpec,
    AttentionWeights,
    Extras,
    KVCache,
    KVCacheSpec,
    Live,
)

Finish = Callable[[States], States]


class Convolution(nnx.Module):
    """A dynamic causal convolution before a sublayer, and another after it.

    Each row computes its own filters for both, from the sublayer's input.
    """

    def __init__(self, build: BuildContext, name: str, width: int, length: int, group: int) -> None:
        self.length = length
        self.group = group
        self.base_kernel = nnx.data(build.weights.array(f"{name}.base_kernel", (2, length, width)))
        outputs = {f"{name}.kernel_projection": 2 * length * width // group}
        self.kernel_projection = Linear(build, outputs, width, ("kernels", "embed"))

    def __call__(self, x: States, live: Live) -> tuple[States, Finish]:
        """Returns the sublayer's convolved input, and the function that convolves its output."""
        changes = self.kernel_projection(x, live).reshape(*live.shape, 2, self.length, -1)
        kernels = self.base_kernel + changes.repeat(self.group, axis=-1)

        def convolve(side: int, rows: States) -> States:
            padded = jnp.pad(rows, ((0, 0), (self.length, 0), (0, 0)))
            size = rows.shape[1]
            earlier = (padded[:, self.length - back :][:, :size] for back in range(self.length))
            return sum(
                (kernels[:, :, side, back] * each for back, each in enumerate(earlier)),
                start=jnp.float32(0),
            )

        return convolve(0, x), lambda output: convolve(1, output)


def _unconvolved(x: States, live: Live) -> tuple[States, Finish]:
    return x, lambda output: output


class BlockAttention(nnx.Module):
    """The context has keys and values but no queries, so the queries have their own product."""

    def __init__(
        self, build: BuildContext, index: int, config: DecoderConfig, layout: BlockLayout
    ) -> None:
        name = f"layers.{index}.self_attn"
        width = config.hidden_size
        dim = config.head_dim
        q_size = config.heads * dim
        kv_size = config.kv_heads * dim
        axis = HeadAxis(config.kv_heads, dim)
        bias = config.qkv_bias

        self.kernels = build.kernels
        self.uses_rope = layout.turned[index]
        kv_heads = build.tp.share(kv_size, axis) // dim
        self.spec = AttentionSpec(
            heads=build.tp.share(q_size, axis) // dim,
            cache=KVCacheSpec(kv_heads, key_dim=dim, value_dim=dim, dtype=build.cache_dtype),
            scale=dim**-0.5,
            window=config.windows[index],
            projections="q",
            output_scale=layout.value_scale,
        )

        self.q_proj = Linear(build, {f"{name}.q_proj": q_size}, width, (axis, "embed"), bias)
        keys_and_values = {f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self.kv_proj = Linear(build, keys_and_values, width, (axis, "embed"), bias)
        self.o_proj = Linear(build, {f"{name}.o_proj": width}, q_size, ("embed", axis), bias)
        self.q_norm = RMSNorm.of(build, f"{name}.q_norm", config, dim)
        self.k_norm = RMSNorm.of(build, f"{name}.k_norm", config, dim)
        self.sinks: Any = nnx.data(None)
        if layout.sinks[index]:
            sinks = {f"{name}.attention_sink_bias": config.heads}
            self.sinks = build.weights.vector(sinks, HeadAxis(config.kv_heads, 1))
        pairs = len(config.rope.frequencies) if self.uses_rope else 0
        extras = Extras(pairs, (True, False, False), layout.sinks[index])
        self.kernels.fuses_attention(self.spec, extras)

    def init_kv_cache(self, capacity: Capacity) -> KVCache:
        return self.kernels.init_kv_cache(capacity.pages, capacity.page_size, self.spec.cache)

    def write(
        self, x: States, metadata: AttentionMetadata, angles: Angles, kv_cache: KVCache
    ) -> KVCache:
        """Caches the keys and values of `x`."""
        return self.kernels.cache_projections(
            self.kv_proj(x, metadata.live),
            kv_cache,
            metadata,
            replace(self.spec, heads=0, projections="qkv"),
            AttentionWeights(k_norm=self.k_norm.spec),
            angles if self.uses_rope else None,
        )

    def __call__(
        self, x: States, metadata: AttentionMetadata, angles: Angles, kv_cache: KVCache
    ) -> tuple[States, KVCache]:
        output, kv_cache = self.kernels.attention(
            self.q_proj(x, metadata.live),
            self.write(x, metadata, angles, kv_cache),
            metadata,
            self.spec,
            AttentionWeights(q_norm=self.q_norm.spec, sinks=self.sinks),
            angles if self.uses_rope else None,
        )
        return self.o_proj(output, metadata.live), kv_cache


class BlockLayer(nnx.Module):
    def __init__(
        self, build: BuildContext, index: int, config: DecoderConfig, layout: BlockLayout
    ) -> None:
        name = f"layers.{index}"

        def convolution(sublayer: str) -> Any:
            if layout.convolution is None:
                return _unconvolved
            length, group = layout.convolution
            return Convolution(build, f"{name}.{sublayer}_conv", config.hidden_size, length, group)

        self.causal = layout.causal[index]
        self.window = config.windows[index]
        self.input_layernorm = RMSNorm.of(build, f"{name}.input_layernorm", config)
        self.self_attn = BlockAttention(build, index, config, layout)
        self.mlp_layernorm = RMSNorm.of(build, f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMLP(build, f"{name}.mlp", config)
        self.attention_conv = convolution("attention")
        self.mlp_conv = convolution("mlp")

    def _mask(self, batch: int, rows: int) -> Bool[Array, "batch rows rows"]:
        """Limits how far a row sees ahead in its block. The window limits how far it sees back."""
        reach = rows if self.window is None else self.window
        if self.causal:
            reach = 1
        ahead = np.arange(rows) - np.arange(rows)[:, None]
        return jnp.broadcast_to(ahead < reach, (batch, rows, rows))

    def __call__(
        self, x: States, metadata: AttentionMetadata, angles: Angles, kv_cache: KVCache
    ) -> tuple[States, KVCache]:
        live = metadata.live
        metadata = metadata.replace(mask=self._mask(*metadata.live.shape), is_causal=False)
        normed, finish = self.attention_conv(self.input_layernorm(x, live), live)
        attended, kv_cache = self.self_attn(normed, metadata, angles, kv_cache)
        x += finish(attended)
        normed, finish = self.mlp_conv(self.mlp_layernorm(x, live), live)
        return x + finish(self.mlp(normed, live)), kv_cache


class Backbone(nnx.Module):
    def __init__(
        self, build: BuildContext, config: DecoderConfig, layout: BlockLayout, tap_width: int
    ) -> None:
        joined = len(layout.taps) * tap_width
        self.rope = config.rope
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
        """Fuses the taps, and caches them in every layer. Returns the fused states too."""
        fused = self.fc(jnp.concatenate(taps, axis=-1), metadata.live)
        fused = self.hidden_norm(fused, metadata.live)
        angles = self.rope.angles(metadata)
        pairs = zip(self.layers, cache, strict=True)
        return fused, tuple(
            layer.self_attn.write(fused, metadata, angles, kv_cache) for layer, kv_cache in pairs
        )

    def __call__(
        self, x: States, metadata: AttentionMetadata, cache: KVCaches
    ) -> tuple[States, KVCaches]:
        angles = self.rope.angles(metadata)
        kv_caches = list(cache)
        for index, layer in enumerate(self.layers):
            x, kv_caches[index] = layer(x, metadata, angles, kv_caches[index])
        return self.norm(x, metadata.live), tuple(kv_caches)

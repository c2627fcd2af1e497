"""Multi-head latent attention (DeepSeek-AI 2024, arXiv 2405.04434), in its absorbed form.

A token caches one vector: the rotated part of its key, and then its normed latent. Each head's
query is taken into the latent's space, and its output out of it. Prefill does the same. Expanding
the keys would be cheaper there, but rounds differently, so an answer would depend on its chunks.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import StoredTensor, Tensors
from specjax.core.packing import Metadata
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.core.weights import LATENT, Matrix
from specjax.models.config import DecoderConfig, Latent
from specjax.models.layers.attention import PagedAttention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import RMSNorm
from specjax.models.layers.rope import latent_score_gain
from specjax.models.target import States
from specjax.ops.specs import (
    Angles,
    AttentionSpec,
    AttentionWeights,
    Extras,
    KVCache,
    KVCacheSpec,
    Live,
    Norm,
    Rows,
)


class LatentAttention(PagedAttention):
    """Tensor parallelism cuts the query heads, and each device holds the whole cache."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        config: DecoderConfig,
        window: int | None,
        inputs: int = 0,
    ) -> None:
        """`inputs` is the width of the states that it reads, if that is not the model's."""
        assert config.latent
        latent = config.latent
        inputs = inputs or config.hidden_size
        heads = config.heads
        key_dim = config.head_dim + latent.rank
        query_dim = latent.plain_dim + config.head_dim

        self.kernels = build.kernels
        self.latent = latent
        self.spec = AttentionSpec(
            heads=build.tp.share(heads, HeadAxis(1, 1)),
            cache=KVCacheSpec(1, key_dim, value_dim=latent.rank, dtype=build.cache_dtype),
            scale=config.score_scale or query_dim**-0.5,
            window=window,
            projections="qk",
        )

        def norm(member: str, size: int) -> RMSNorm:
            return RMSNorm(build, f"{name}.{member}", size, latent.norm_epsilon)

        def by_head(member: str, outputs: int, inputs: int) -> Matrix:
            parts = {f"{name}.{member}.weight": heads * outputs}
            axes = (HeadAxis(1, outputs), LATENT)
            return nnx.data(build.weights.matrix(parts, inputs, axes, self.spec.heads))

        down = {f"{name}.kv_a_proj_with_mqa": key_dim}
        if latent.query_rank:
            down[f"{name}.q_a_proj"] = latent.query_rank
        self.down_proj = Linear(build, down, inputs, ("embed", "embed"), config.qkv_bias)
        self.kv_norm = norm("kv_a_layernorm", latent.rank)
        self.q_norm = nnx.data(
            norm("q_a_layernorm", latent.query_rank) if latent.query_rank else None
        )
        queries = {f"{name}.{'q_b_proj' if latent.query_rank else 'q_proj'}": heads * query_dim}
        query_axes = (HeadAxis(1, query_dim), "embed")
        self.q_proj = Linear(build, queries, latent.query_rank or inputs, query_axes)
        self.key_up = by_head("k_up_proj", latent.rank, latent.plain_dim)
        self.value_up = by_head("v_up_proj", latent.value_dim, latent.rank)
        outputs = {f"{name}.o_proj": config.hidden_size}
        output_axes = ("embed", HeadAxis(1, latent.value_dim))
        self.o_proj = Linear(
            build, outputs, heads * latent.value_dim, output_axes, config.output_bias
        )
        self.kernels.fuses_attention(self.spec, Extras(len(config.rope.frequencies)))

    def __call__(
        self,
        x: States,
        metadata: Metadata,
        angles: Angles | None,
        kv_cache: KVCache,
        residual: States | None = None,
        norm: Norm | None = None,
    ) -> tuple[States, KVCache]:
        """Called as `Attention` is."""
        live = metadata.live
        output, kv_cache = self.kernels.attention(
            self._project(x, norm, live), kv_cache, metadata, self.spec, AttentionWeights(), angles
        )
        output = output.reshape(*live.shape, self.spec.heads, self.latent.rank)
        output = self.kernels.linear_by_head(output, self.value_up, live)
        return self.o_proj(output.reshape(*live.shape, -1), live, residual), kv_cache

    def _project(self, x: States, norm: Norm | None, live: Live) -> Rows:
        """The queries and the one key, side by side, each with the part to rotate first."""
        bounds = [self.latent.rank, self.spec.cache.key_dim]
        latent, key_rotary, query_latent = jnp.split(self.down_proj(x, live, norm=norm), bounds, -1)
        if self.q_norm:
            queries = self.q_proj(query_latent, live, norm=self.q_norm.spec)
        else:
            queries = self.q_proj(x, live, norm=norm)
        queries = queries.reshape(*live.shape, self.spec.heads, -1)
        plain, rotary = jnp.split(queries, [self.latent.plain_dim], axis=-1)
        absorbed = self.kernels.linear_by_head(plain, self.key_up, live)
        queries = jnp.concatenate([self._half_split(rotary), absorbed], axis=-1)
        key = [self._half_split(key_rotary), self.kv_norm(latent, live)]
        return jnp.concatenate([queries.reshape(*live.shape, -1), *key], axis=-1)

    def _half_split(self, rotary: Array) -> Array:
        """Orders the channels as the kernels pair them: channel i with i + half."""
        if not self.latent.interleaved:
            return rotary
        return rotary.reshape(*rotary.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(rotary.shape)


def with_rotary_heads(hf_config: HFConfig) -> HFConfig:
    """The config for `read_decoder_config`, to which a head is the part that RoPE rotates."""
    return hf_config.with_values(
        head_dim=hf_config.integer("qk_rope_head_dim", 64, 2, 4096), num_key_value_heads=1
    )


def read_latent(hf_config: HFConfig, config: DecoderConfig, norm_epsilon: float) -> DecoderConfig:
    """Adds latent attention to a config that was read `with_rotary_heads`."""
    plain_dim, value_dim = _head_sizes(hf_config)
    latent = Latent(
        query_rank=hf_config.integer("q_lora_rank", 0, low=0),
        rank=hf_config.integer("kv_lora_rank", high=4096),
        plain_dim=plain_dim,
        value_dim=value_dim,
        norm_epsilon=norm_epsilon,
        interleaved=hf_config.flag("rope_interleave", True),
    )
    scale = latent_score_gain(hf_config) * (plain_dim + config.head_dim) ** -0.5
    return replace(config, latent=latent, score_scale=scale)


def _head_sizes(hf_config: HFConfig) -> tuple[int, int]:
    plain_dim = hf_config.integer("qk_nope_head_dim", 128, high=4096)
    return plain_dim, hf_config.integer("v_head_dim", 128, high=4096)


def split_up_projections(hf_config: HFConfig, stored: Tensors) -> Tensors:
    """Splits each `kv_b_proj` into its part for keys, transposed head by head, and for values."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        if not name.endswith(".kv_b_proj.weight") or len(tensor.shape) != 2:
            continue
        plain_dim, value_dim = _head_sizes(hf_config)
        if tensor.shape[0] % (plain_dim + value_dim):
            continue  # the loader will refuse it
        rows = np.arange(tensor.shape[0]).reshape(-1, plain_dim + value_dim)
        del tensors[name]
        keys = tensor.rows(rows[:, :plain_dim].ravel())
        tensors[name.replace("kv_b_proj", "k_up_proj")] = _transposed_by_head(keys, len(rows))
        tensors[name.replace("kv_b_proj", "v_up_proj")] = tensor.rows(rows[:, plain_dim:].ravel())
    return tensors


def _transposed_by_head(tensor: StoredTensor, heads: int) -> StoredTensor:
    rows, rank = tensor.shape
    shape = (heads * rank, rows // heads)

    def transpose(values: np.ndarray) -> np.ndarray:
        return values.reshape(heads, -1, rank).swapaxes(1, 2).reshape(shape)

    return tensor.mapped(shape, transpose)

"""DeepSeek-V3, R1 and Kimi K2: latent attention and grouped experts. Also V3.2 and GLM-5."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import (
    single_experts,
)
from specjax.checkpoints.tensors import Tensors
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import (
    read_decoder_config,
    read_grouped_experts,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.latent_attention import (
    read_latent,
    split_up_projections,
    with_rotary_heads,
)

_DEFAULTS = {
    "q_lora_rank": 1536,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_LATENT_NORM_EPSILON = 1e-6  # as in DeepSeek's code and transformers, whatever the config's is


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    hf_config = hf_config.with_defaults(**_DEFAULTS)
    config = read_decoder_config(with_rotary_heads(hf_config), default_context=4096)
    bias = hf_config.flag("attention_bias")
    config = replace(config, qkv_bias=bias, output_bias=bias)
    return read_grouped_experts(hf_config, read_latent(hf_config, config, _LATENT_NORM_EPSILON))


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return Decoder(build, _read_config(hf_config))


def build_sparse_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    """An indexer keeps the best `index_topk` positions, so a context that short needs none."""
    config = _read_config(hf_config)
    exact_length = min(config.rope.context_length, hf_config.integer("index_topk", 2048, low=2))
    return Decoder(build, replace(config, rope=replace(config.rope, context_length=exact_length)))


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    return hf_config, split_up_projections(hf_config, single_experts(stored))


def regroup_sparse(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    used = {name: tensor for name, tensor in stored.items() if ".self_attn.indexer." not in name}
    return regroup(hf_config, used)

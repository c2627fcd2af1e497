"""Phi-3 and Phi-4: Llama with fused projections, and RoPE on a part of each head if asked."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import (
    split_fused,
)
from specjax.checkpoints.tensors import Tensors
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import (
    read_decoder_config,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext

_DEFAULTS = {"sliding_window": None, "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    hf_config = hf_config.with_defaults(**_DEFAULTS)
    config = read_decoder_config(hf_config, default_context=4096, rotary_share=1)
    return replace(config, windows=(read_window(hf_config),) * len(config.windows))


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return Decoder(build, _read_config(hf_config))


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    config = _read_config(hf_config)
    kv_size = config.kv_heads * config.head_dim
    qkv = {"q_proj": config.heads * config.head_dim, "k_proj": kv_size, "v_proj": kv_size}
    gate_up = dict.fromkeys(["gate_proj", "up_proj"], config.intermediate_size)
    return hf_config, split_fused(split_fused(stored, "qkv_proj", qkv), "gate_up_proj", gate_up)

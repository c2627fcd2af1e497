"""Qwen3-MoE: Qwen3 with routed experts."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config_readers import (
    read_decoder_config,
    read_qwen_experts,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    config = read_decoder_config(hf_config, default_context=32768)
    bias = hf_config.flag("attention_bias")
    window = read_window(hf_config) if hf_config.flag("use_sliding_window") else None
    windows = (window,) * len(config.windows)
    config = replace(config, qk_norm=True, qkv_bias=bias, output_bias=bias, windows=windows)
    return Decoder(build, read_qwen_experts(hf_config.with_defaults(norm_topk_prob=False), config))

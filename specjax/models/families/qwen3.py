"""Qwen3: Llama with a norm on each query and key head."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config_readers import read_decoder_config, read_qwen_windows
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    config = read_decoder_config(hf_config, default_context=32768, default_head_dim=128)
    bias = hf_config.flag("attention_bias")
    windows = read_qwen_windows(hf_config)
    return Decoder(
        build, replace(config, qk_norm=True, qkv_bias=bias, output_bias=bias, windows=windows)
    )

"""Qwen3: Llama with a norm on each query and key head."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import read_decoder_config, read_qwen_windows
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build(settings: HFConfig, parts: BuildContext) -> Decoder:
    config = read_decoder_config(settings, default_context=32768, default_head_dim=128)
    bias, windows = settings.flag("attention_bias"), read_qwen_windows(settings)
    return Decoder(
        parts, replace(config, qk_norm=True, qkv_bias=bias, output_bias=bias, windows=windows)
    )

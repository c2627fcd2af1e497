"""Qwen2, Qwen2.5 and MiMo: Llama with biased queries, keys and values."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config_readers import read_decoder_config, read_qwen_windows
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    config = read_decoder_config(hf_config, default_context=32768)
    return Decoder(build, replace(config, qkv_bias=True, windows=read_qwen_windows(hf_config)))

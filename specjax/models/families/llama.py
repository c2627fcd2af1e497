"""Llama 1 to 3, SmolLM and others with their layout."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config_readers import read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    config = read_decoder_config(hf_config, default_context=2048)
    attention_bias = hf_config.flag("attention_bias")
    mlp_bias = hf_config.flag("mlp_bias")
    return Decoder(
        build,
        replace(config, qkv_bias=attention_bias, output_bias=attention_bias, mlp_bias=mlp_bias),
    )

"""Llama 1 to 3, SmolLM and others with their layout."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build(settings: HFConfig, parts: BuildContext) -> Decoder:
    config = read_decoder_config(settings, default_context=2048)
    attention_bias, mlp_bias = settings.flag("attention_bias"), settings.flag("mlp_bias")
    return Decoder(
        parts,
        replace(config, qkv_bias=attention_bias, output_bias=attention_bias, mlp_bias=mlp_bias),
    )

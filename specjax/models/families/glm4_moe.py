"""GLM-4.5: Llama's attention with RoPE on half of each head, and DeepSeek-V3's experts."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config_readers import (
    read_decoder_config,
    read_grouped_experts,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    config = replace(
        read_decoder_config(hf_config, default_context=131072, rotary_share=0.5),
        norm_epsilon=hf_config.number("rms_norm_eps", 1e-5),
        qkv_bias=hf_config.flag("attention_bias"),
        qk_norm=hf_config.flag("use_qk_norm"),
    )
    return Decoder(build, read_grouped_experts(hf_config, config))

"""Granite: Llama with four scalings. The dense models of 4.0 have other names for their MLP."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import (
    renamed,
    split_fused,
)
from specjax.checkpoints.tensors import Tensors
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import (
    read_decoder_config,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext

_SPELLINGS = {".shared_mlp.": ".mlp.", ".output_linear.": ".down_proj."}


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    return replace(
        read_decoder_config(hf_config, default_context=2048),
        qkv_bias=hf_config.flag("attention_bias"),
        output_bias=hf_config.flag("attention_bias"),
        mlp_bias=hf_config.flag("mlp_bias"),
        embed_scale=hf_config.number("embedding_multiplier", 1),
        residual_scale=hf_config.number("residual_multiplier", 1),
        score_scale=hf_config.number("attention_multiplier", 1),
        final_scale=1 / hf_config.number("logits_scaling", 1),
    )


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return Decoder(build, _read_config(hf_config))


def build_model_4(hf_config: HFConfig, build: BuildContext) -> Decoder:
    kinds = hf_config.listed("layer_types", "kinds of layer", lambda kind: isinstance(kind, str))
    if not kinds or set(kinds) - {"attention", "full_attention"}:
        hf_config.refuse(
            "layer_types", "all 'attention', as Granite's Mamba layers are not supported"
        )
    if hf_config.get("num_local_experts", 8):
        hf_config.refuse("num_local_experts", "0, as Granite's experts are not supported")
    config = replace(
        _read_config(hf_config), intermediate_size=_mlp_size(hf_config), mlp_bias=False
    )
    if hf_config.get("position_embedding_type") != "rope":
        config = replace(config, rope=config.rope.without_rotation())
    return Decoder(build, config)


def _mlp_size(hf_config: HFConfig) -> int:
    return hf_config.integer("shared_intermediate_size", 1024)


def regroup_4(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    gate_up = dict.fromkeys(["gate_proj", "up_proj"], _mlp_size(hf_config))
    return hf_config, split_fused(renamed(stored, _SPELLINGS), "input_linear", gate_up)

"""MiniCPM 1, 2 and 4: Llama with three scalings, and optionally FATReLU or experts."""

import math
from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import MAX_EXPERTS
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext
from specjax.ops.specs import SILU, Activation


def read_config(hf_config: HFConfig, depth: float) -> DecoderConfig:
    """What each attention and MLP adds is divided by the square root of `depth`."""
    config = read_decoder_config(hf_config, default_context=4096, activations=("silu", "fatrelu"))
    activation = SILU
    if hf_config.get("hidden_act") == "fatrelu":
        key = "hidden_act_param"
        activation = Activation("fatrelu", hf_config.number(key) if hf_config.get(key) else 0.0)
    experts = hf_config.integer("num_experts", 0, low=0, high=MAX_EXPERTS)
    return replace(
        config,
        tied_head=hf_config.flag("tie_word_embeddings", True),
        embed_scale=hf_config.number("scale_emb", 1),
        residual_scale=hf_config.number("scale_depth", 1) / math.sqrt(depth),
        final_scale=hf_config.number("dim_model_base", 1) / config.hidden_size,
        activation=activation,
        experts=experts,
        experts_per_token=hf_config.integer("num_experts_per_tok", high=experts) if experts else 0,
    )


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return Decoder(build, read_config(hf_config, hf_config.integer("num_hidden_layers")))

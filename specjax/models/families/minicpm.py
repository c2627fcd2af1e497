"""MiniCPM 1, 2 and 4: Llama with three scalings, and optionally FATReLU or experts."""

import math
from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import MAX_EXPERTS, DecoderConfig, read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def read_config(settings: HFConfig, depth: float) -> DecoderConfig:
    """Each branch is scaled down by the square root of `depth`."""
    config = read_decoder_config(settings, default_context=4096, activations=("silu", "fatrelu"))
    threshold = None
    if settings.get("hidden_act") == "fatrelu":
        threshold = settings.number("hidden_act_param") if settings.get("hidden_act_param") else 0.0
    experts = settings.integer("num_experts", 0, low=0, high=MAX_EXPERTS)
    return replace(
        config,
        tied_head=settings.flag("tie_word_embeddings", True),
        embed_scale=settings.number("scale_emb", 1),
        residual_scale=settings.number("scale_depth", 1) / math.sqrt(depth),
        final_scale=settings.number("dim_model_base", 1) / config.hidden_size,
        gate_threshold=threshold,
        experts=experts,
        experts_per_token=experts and settings.integer("num_experts_per_tok", high=experts),
    )


def build(settings: HFConfig, parts: BuildContext) -> Decoder:
    return Decoder(parts, read_config(settings, settings.integer("num_hidden_layers")))

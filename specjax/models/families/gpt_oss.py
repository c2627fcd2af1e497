"""gpt-oss: attention sinks, a window in every other layer, and biased, clamped experts."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import (
    MAX_EXPERTS,
    outputs_first,
    renamed,
    split_gate_and_up,
    unstack_experts,
)
from specjax.checkpoints.tensors import Tensors
from specjax.models.config import Routing
from specjax.models.config_readers import (
    find_layers,
    read_decoder_config,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext
from specjax.ops.specs import Activation

_DEFAULTS = {"sliding_window": 128, "rope_theta": 1.5e5, "rms_norm_eps": 1e-5, "head_dim": 64}


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    hf_config = hf_config.with_defaults(**_DEFAULTS).with_values(hidden_act=None)
    config = read_decoder_config(hf_config, default_context=131072)
    sliding = find_layers(hf_config, "sliding_attention", lambda index: index % 2 == 0)
    experts = hf_config.integer("num_local_experts", high=MAX_EXPERTS)
    config = replace(
        config,
        windows=tuple(read_window(hf_config) if slides else None for slides in sliding),
        qkv_bias=hf_config.flag("attention_bias", True),
        output_bias=hf_config.flag("attention_bias", True),
        sinks=True,
        activation=Activation(
            "clamped_swiglu",
            threshold=hf_config.number("swiglu_limit", 7),
            sharpness=hf_config.number("swiglu_alpha", 1.702),
        ),
        experts=experts,
        experts_per_token=hf_config.integer("num_experts_per_tok", 4, high=experts),
        routing=Routing(config.intermediate_size, biased=True),
    )
    return Decoder(build, config)


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    """Its experts have their inputs first in floats, and their outputs first in MXFP4."""
    tensors = unstack_experts(renamed(stored, {".mlp.router.": ".mlp.gate."}))
    tensors = outputs_first(tensors, hf_config.integer("hidden_size"))
    return hf_config, split_gate_and_up(tensors, interleaved=True)

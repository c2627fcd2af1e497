"""SmolLM3: Llama with no RoPE in some layers."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config_readers import (
    find_layers,
    read_decoder_config,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext

_DEFAULTS = {"sliding_window": None, "rope_theta": 2e6, "tie_word_embeddings": True}


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    hf_config = hf_config.with_defaults(**_DEFAULTS)
    config = read_decoder_config(hf_config, default_context=32768)
    has_rope = _find_rope_layers(hf_config, len(config.windows))
    window = read_window(hf_config) if hf_config.flag("use_sliding_window") else None
    sliding = find_layers(hf_config, "sliding_attention", lambda index: not has_rope[index])
    config = replace(
        config,
        ropes=tuple(config.rope if each else config.rope.without_rotation() for each in has_rope),
        windows=tuple(window if slides else None for slides in sliding),
        qkv_bias=hf_config.flag("attention_bias"),
        output_bias=hf_config.flag("attention_bias"),
        mlp_bias=hf_config.flag("mlp_bias"),
    )
    return Decoder(build, config)


def _find_rope_layers(hf_config: HFConfig, depth: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    flags = hf_config.listed("no_rope_layers", "0 or 1", (0, 1).__contains__)
    if not flags:
        period = hf_config.integer("no_rope_layer_interval", 4)
        return [(index + 1) % period > 0 for index in range(depth)]
    if len(flags) < depth:
        hf_config.refuse("no_rope_layers", f"a list with a 0 or 1 for each of the {depth} layers")
    return [bool(flag) for flag in flags[:depth]]

"""The geometry of Gemma 4 and its assistant, whose sliding and full layers differ."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import MAX_EXPERTS
from specjax.models.config import DecoderConfig, Routing
from specjax.models.config_readers import find_layers, read_decoder_config
from specjax.ops.specs import GELU_TANH

_USUAL_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def read_layers(hf_config: HFConfig) -> tuple[DecoderConfig, ...]:
    """A config for each layer. Its `windows` holds only that layer's window."""
    hf_config.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    if hf_config.get("use_bidirectional_attention") == "all":
        hf_config.refuse(
            "use_bidirectional_attention", "'vision' or null in a model that generates"
        )
    sliding = find_layers(hf_config, "sliding_attention", lambda index: (index + 1) % 6 > 0)
    sliding = (*sliding[:-1], False)  # transformers makes the last layer full attention
    return tuple(_read_layer(hf_config, index, slides) for index, slides in enumerate(sliding))


def _layer_hf_config(hf_config: HFConfig, index: int, slides: bool) -> HFConfig:
    """The config as one layer sees it.

    Newer configs list overrides by layer. Older ones have separate keys for full-attention layers.
    """
    kind = "sliding_attention" if slides else "full_attention"
    overrides = {
        "rope_parameters": hf_config.section("rope_parameters").get(kind, _USUAL_ROPE[kind])
    }
    if listed := hf_config.section("per_layer_config").values:
        key = next((key for key in listed if key.lstrip("0") == str(index).lstrip("0")), "")
        return hf_config.with_values(
            **hf_config.section("per_layer_config").section(key).values, **overrides
        )
    if slides:
        return hf_config.with_values(**overrides)
    overrides["head_dim"] = hf_config.integer("global_head_dim", 512)
    if hf_config.flag("attention_k_eq_v") and hf_config.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = hf_config.integer("num_global_key_value_heads")
    return hf_config.with_values(**overrides)


def _read_layer(hf_config: HFConfig, index: int, slides: bool) -> DecoderConfig:
    layer = _layer_hf_config(hf_config, index, slides).with_values(hidden_act=None)
    experts = (
        layer.integer("num_experts", high=MAX_EXPERTS) if layer.flag("enable_moe_block") else 0
    )
    cap = "final_logit_softcapping"
    return replace(
        read_decoder_config(layer, default_context=131072, default_head_dim=256),
        windows=(layer.integer("sliding_window", 512) if slides else None,),
        tied_head=layer.flag("tie_word_embeddings", True),
        qkv_bias=layer.flag("attention_bias"),
        output_bias=layer.flag("attention_bias"),
        qk_norm=True,
        value_norm=True,
        score_scale=1.0,
        activation=GELU_TANH,
        logit_cap=layer.number(cap) if layer.get(cap) else None,
        experts=experts,
        experts_per_token=layer.integer("top_k_experts", high=experts) if experts else 0,
        routing=Routing(layer.integer("moe_intermediate_size"), 0) if experts else None,
    )

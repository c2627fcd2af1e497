"""Gemma 2, and the text model of Gemma 3: four norms a layer, and windows in most layers."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import (
    find_layers,
    read_decoder_config,
    read_ropes_by_kind,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import PostNormLayer
from specjax.models.layers.embedding import embedding_scale
from specjax.models.layers.rope import one_rope
from specjax.ops.specs import GELU_TANH

# Gemma 3's published configs leave out whatever equals these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_DEFAULTS_2 = {"vocab_size": 256000, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_DEFAULTS_3 = {"vocab_size": 262208, "rope_theta": 1e6, "max_position_embeddings": 131072}


class Gemma(Decoder):
    def make_layer(self, build: BuildContext, index: int) -> PostNormLayer:
        config = self.config.of_layer(index)
        name = f"model.layers.{index}"
        return PostNormLayer(build, name, config, config.windows[index], norms_inputs=True)


def _read_config(hf_config: HFConfig, build: BuildContext, period: int) -> DecoderConfig:
    """Unless the config lists them, the last of each `period` layers has no window."""
    hf_config.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    if hf_config.flag("use_bidirectional_attention"):
        hf_config.refuse("use_bidirectional_attention", "false in a model that generates")
    config = read_decoder_config(hf_config.with_values(hidden_act=None), default_context=8192)
    sliding = find_layers(hf_config, "sliding_attention", lambda index: (index + 1) % period > 0)
    return replace(
        config,
        windows=tuple(read_window(hf_config) if slides else None for slides in sliding),
        qkv_bias=hf_config.flag("attention_bias"),
        output_bias=hf_config.flag("attention_bias"),
        norm_offset=1.0,
        activation=GELU_TANH,
        score_scale=hf_config.number("query_pre_attn_scalar", 256) ** -0.5,
        embed_scale=embedding_scale(config.hidden_size, build),
        logit_cap=_read_cap(hf_config, "final_logit_softcapping"),
    )


def _read_cap(hf_config: HFConfig, key: str) -> float | None:
    return hf_config.number(key) if hf_config.get(key) else None


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    hf_config = hf_config.with_defaults(**_DEFAULTS, **_DEFAULTS_2)
    config = _read_config(hf_config, build, period=2)
    return Gemma(build, replace(config, score_cap=_read_cap(hf_config, "attn_logit_softcapping")))


def build_model_3(hf_config: HFConfig, build: BuildContext) -> Decoder:
    hf_config = hf_config.with_defaults(**_DEFAULTS, **_DEFAULTS_3)
    period = hf_config.integer("sliding_window_pattern", 6)
    config = replace(_read_config(one_rope(hf_config), build, period), qk_norm=True)
    sliding_base = hf_config.number("rope_local_base_freq", 1e4)
    return Gemma(build, read_ropes_by_kind(hf_config, config, sliding_base))

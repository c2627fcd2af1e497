"""OLMo 2 and 3: norms follow attention and the MLP, and span all queries and all keys."""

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
from specjax.models.layers.rope import one_rope

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}


class Olmo(Decoder):
    def make_layer(self, build: BuildContext, index: int) -> PostNormLayer:
        config = self.config.of_layer(index)
        name = f"model.layers.{index}"
        return PostNormLayer(build, name, config, config.windows[index], norms_inputs=False)


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    bias = hf_config.flag("attention_bias")
    config = read_decoder_config(hf_config, default_context=2048)
    return replace(config, whole_qk_norm=True, qkv_bias=bias, output_bias=bias)


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return Olmo(build, _read_config(hf_config.with_defaults(**_DEFAULTS)))


def build_model_3(hf_config: HFConfig, build: BuildContext) -> Decoder:
    """Three layers in four have a window."""
    hf_config = hf_config.with_defaults(**_DEFAULTS, rope_theta=5e5)
    sliding = find_layers(hf_config, "sliding_attention", lambda index: (index + 1) % 4 > 0)
    windows = tuple(read_window(hf_config) if slides else None for slides in sliding)
    config = replace(_read_config(one_rope(hf_config)), windows=windows)
    return Olmo(build, read_ropes_by_kind(hf_config, config, hf_config.number("rope_theta", 5e5)))

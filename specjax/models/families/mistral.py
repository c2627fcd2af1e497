"""Mistral and Ministral: Llama with a sliding window, in all layers or in some."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import (
    read_decoder_config,
    read_layer_windows,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.rope import read_query_growth

_DEFAULTS_3 = {"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5}


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    config = read_decoder_config(hf_config, default_context=131072)
    windows = read_layer_windows(hf_config, read_window(hf_config), first_sliding=0)
    return replace(config, windows=windows)


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return Decoder(build, _read_config(hf_config))


def build_model_3(hf_config: HFConfig, build: BuildContext) -> Decoder:
    """Ministral 3 scales its queries by their position."""
    config = _read_config(hf_config.with_defaults(**_DEFAULTS_3))
    return Decoder(build, replace(config, query_growth=read_query_growth(hf_config)))

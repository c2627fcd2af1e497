"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import read_decoder_config, read_layer_windows, read_window
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    config = read_decoder_config(hf_config, default_context=131072)
    windows = read_layer_windows(hf_config, read_window(hf_config), first_sliding=0)
    return Decoder(build, replace(config, windows=windows))

"""Mixtral: Mistral with routed experts."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import (
    MAX_EXPERTS,
    renamed,
    single_experts,
)
from specjax.checkpoints.tensors import Tensors
from specjax.models.config import Routing
from specjax.models.config_readers import (
    read_decoder_config,
    read_window,
)
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext

_DEFAULTS = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_SPELLINGS = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    hf_config = hf_config.with_defaults(**_DEFAULTS)
    config = read_decoder_config(hf_config, default_context=131072)
    experts = hf_config.integer("num_local_experts", 8, high=MAX_EXPERTS)
    config = replace(
        config,
        windows=(read_window(hf_config),) * len(config.windows),
        experts=experts,
        experts_per_token=hf_config.integer("num_experts_per_tok", 2, high=experts),
        routing=Routing(config.intermediate_size),
    )
    return Decoder(build, config)


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    return hf_config, single_experts(renamed(stored, _SPELLINGS))

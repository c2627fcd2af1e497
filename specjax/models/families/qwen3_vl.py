"""The text model of Qwen3-VL. On text alone, its multimodal RoPE is the plain one."""

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import outputs_first, split_gate_and_up, unstack_experts
from specjax.checkpoints.tensors import Tensors
from specjax.models.decoder import Decoder
from specjax.models.families import qwen3, qwen3_moe
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    return qwen3.build_model(hf_config.with_defaults(rope_theta=5e5), build)


def build_moe_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    """Its router always normalises, whatever the config says."""
    hf_config = hf_config.with_defaults(rope_theta=5e5).with_values(norm_topk_prob=True)
    return qwen3_moe.build_model(hf_config, build)


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    """Its stacks of experts were published with their inputs first."""
    experts = outputs_first(unstack_experts(stored), hf_config.integer("hidden_size"))
    return hf_config, split_gate_and_up(experts)

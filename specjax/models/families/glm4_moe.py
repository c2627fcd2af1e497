"""GLM-4.5: Llama's attention with RoPE on half of each head, and DeepSeek-V3's experts."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import MAX_EXPERTS, Groups, Routing, read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build_model(hf_config: HFConfig, build: BuildContext) -> Decoder:
    experts = hf_config.integer("n_routed_experts", high=MAX_EXPERTS)
    expert_size = hf_config.integer("moe_intermediate_size")
    groups = hf_config.integer("n_group", 1)
    if experts % groups or experts < 2 * groups:
        hf_config.refuse("n_group", f"a divisor of the {experts} experts that leaves 2 in each")
    kept = hf_config.integer("topk_group", 1, high=groups)
    routing = Routing(
        expert_size=expert_size,
        shared_size=expert_size * hf_config.integer("n_shared_experts", 1, low=0),
        groups=Groups(
            count=groups,
            kept=kept,
            normalised=hf_config.flag("norm_topk_prob", True),
            scale=hf_config.number("routed_scaling_factor", 1),
        ),
    )
    config = replace(
        read_decoder_config(hf_config, default_context=131072, rotary_share=0.5),
        norm_epsilon=hf_config.number("rms_norm_eps", 1e-5),
        qkv_bias=hf_config.flag("attention_bias"),
        qk_norm=hf_config.flag("use_qk_norm"),
        experts=experts,
        experts_per_token=hf_config.integer(
            "num_experts_per_tok", 8, high=experts // groups * kept
        ),
        routing=routing,
        dense_layers=hf_config.integer("first_k_dense_replace", 1, low=0),
    )
    return Decoder(build, config)

"""GLM-4.5: Llama's attention with RoPE on half of each head, and DeepSeek-V3's experts."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import MAX_EXPERTS, Groups, Routing, read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext


def build(settings: HFConfig, parts: BuildContext) -> Decoder:
    experts = settings.integer("n_routed_experts", high=MAX_EXPERTS)
    groups, size = settings.integer("n_group", 1), settings.integer("moe_intermediate_size")
    if experts % groups or experts < 2 * groups:
        settings.refuse("n_group", f"a divisor of the {experts} experts that leaves 2 in each")
    kept = settings.integer("topk_group", 1, high=groups)
    mixing = settings.flag("norm_topk_prob", True), settings.number("routed_scaling_factor", 1)
    shared_size = size * settings.integer("n_shared_experts", 1, low=0)
    routing = Routing(size, shared_size, Groups(groups, kept, *mixing))
    config = replace(
        read_decoder_config(settings, default_context=131072, rotary_share=0.5),
        norm_epsilon=settings.number("rms_norm_eps", 1e-5),
        qkv_bias=settings.flag("attention_bias"),
        qk_norm=settings.flag("use_qk_norm"),
        experts=experts,
        experts_per_token=settings.integer("num_experts_per_tok", 8, high=experts // groups * kept),
        routing=routing,
        dense_layers=settings.integer("first_k_dense_replace", 1, low=0),
    )
    return Decoder(parts, config)

"""Reads the settings that several families spell alike in their config.json."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import MAX_EXPERTS
from specjax.models.config import DecoderConfig, Groups, Routing
from specjax.models.layers.rope import Rope, read_rope
from specjax.utils.errors import is_integer

MAX_LAYERS = 1024


def read_decoder_config(
    hf_config: HFConfig,
    default_context: int,
    default_head_dim: int | None = None,
    activations: tuple[str, ...] = ("silu", "swish"),
    rotary_share: float | None = None,
) -> DecoderConfig:
    """Reads Llama's keys. The other arguments are the family's defaults and choices."""
    hf_config.choice("hidden_act", activations, "silu")
    hidden_size = hf_config.integer("hidden_size")
    heads = hf_config.integer("num_attention_heads")
    kv_heads = hf_config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        hf_config.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = hf_config.integer("head_dim", default_head_dim or hidden_size // heads, 2, 4096)
    if head_dim % 2:
        hf_config.with_values(head_dim=head_dim).refuse("head_dim", "even")
    context = hf_config.integer("max_position_embeddings", default_context, low=2)
    return DecoderConfig(
        vocab_size=hf_config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=hf_config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=hf_config.number("rms_norm_eps", 1e-6),
        rope=read_rope(hf_config, head_dim, context, rotary_share),
        tied_head=hf_config.flag("tie_word_embeddings"),
        windows=(None,) * hf_config.integer("num_hidden_layers", high=MAX_LAYERS),
    )


def read_window(hf_config: HFConfig) -> int | None:
    """An absent `sliding_window` is transformers' default; a null one is no window."""
    if hf_config.values.get("sliding_window", 4096) is None:
        return None
    return hf_config.integer("sliding_window", 4096)


def read_layer_windows(
    hf_config: HFConfig, window: int | None, first_sliding: int
) -> tuple[int | None, ...]:
    """Follows `layer_types`; without it, the layers from `first_sliding` on have the window."""
    sliding = find_layers(hf_config, "sliding_attention", lambda layer: layer >= first_sliding)
    return tuple(window if slides else None for slides in sliding)


def find_layers(hf_config: HFConfig, kind: str, usually: Callable[[int], bool]) -> tuple[bool, ...]:
    """Whether each layer is of that `kind`, the other being full attention.

    Without `layer_types` in the config, `usually` decides by the layer's index.
    """
    layers = hf_config.integer("num_hidden_layers", high=MAX_LAYERS)
    kinds = hf_config.get("layer_types")
    if kinds is None:
        return tuple(map(usually, range(layers)))
    known = "full_attention", kind
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        hf_config.refuse("layer_types", f"a list of {layers} of {known[0]!r} or {known[1]!r}")
    return tuple(each == kind for each in kinds)


def read_qwen_windows(hf_config: HFConfig) -> tuple[int | None, ...]:
    window = read_window(hf_config) if hf_config.flag("use_sliding_window") else None
    return read_layer_windows(hf_config, window, hf_config.integer("max_window_layers", 28, low=0))


def read_ropes_by_kind(
    hf_config: HFConfig, config: DecoderConfig, sliding_base: float
) -> DecoderConfig:
    """Adds a RoPE for each layer, where `rope_scaling` applies to full attention alone."""
    by_kind = hf_config.section("rope_parameters")

    def read(**values: Any) -> Rope:
        return read_rope(hf_config.with_values(**values), config.head_dim, context)

    context = hf_config.integer("max_position_embeddings", low=2)
    full = read(rope_parameters=by_kind.get("full_attention"))
    sliding = read(
        rope_parameters=by_kind.get("sliding_attention"), rope_scaling=None, rope_theta=sliding_base
    )
    ropes = tuple(sliding if window else full for window in config.windows)
    return replace(config, rope=full, ropes=ropes)


def read_grouped_experts(hf_config: HFConfig, config: DecoderConfig) -> DecoderConfig:
    """Adds the experts of DeepSeek-V3 and GLM-4.5."""
    experts = hf_config.integer("n_routed_experts", high=MAX_EXPERTS)
    expert_size = hf_config.integer("moe_intermediate_size")
    hf_config.choice("scoring_func", ("sigmoid",), "sigmoid")
    hf_config.integer("moe_layer_freq", 1, high=1)
    groups = hf_config.integer("n_group", 1)
    if experts % groups or experts < 2 * groups:
        hf_config.refuse("n_group", f"a divisor of the {experts} experts that leaves 2 in each")
    kept = hf_config.integer("topk_group", 1, high=groups)
    routing = Routing(
        expert_size=expert_size,
        shared_size=expert_size * hf_config.integer("n_shared_experts", 1, low=0),
        groups=Groups(groups, kept, scale=hf_config.number("routed_scaling_factor", 1)),
        normalised=hf_config.flag("norm_topk_prob", True),
    )
    dense = list(range(hf_config.integer("first_k_dense_replace", 1, 0, MAX_LAYERS)))
    kinds = hf_config.listed(
        "mlp_layer_types", "'dense' or 'sparse'", ("dense", "sparse").__contains__
    )
    if kinds:
        dense = [index for index, kind in enumerate(kinds) if kind == "dense"]
    return replace(
        config,
        experts=experts,
        experts_per_token=hf_config.integer(
            "num_experts_per_tok", 8, high=experts // groups * kept
        ),
        routing=routing,
        dense_layers=tuple(dense),
    )


def read_qwen_experts(hf_config: HFConfig, config: DecoderConfig) -> DecoderConfig:
    """Adds the experts of Qwen's models, which may leave some layers dense."""
    key = "num_experts" if hf_config.get("num_experts") is not None else "num_local_experts"
    experts = hf_config.integer(key, 0, 0, MAX_EXPERTS)
    if not experts:
        return config
    listed = hf_config.listed("mlp_only_layers", "layer numbers", is_integer)
    step = hf_config.integer("decoder_sparse_step", 1)
    layers = range(len(config.windows))
    routing = Routing(
        expert_size=hf_config.integer("moe_intermediate_size"),
        shared_size=hf_config.integer("shared_expert_intermediate_size", 0, low=0),
        normalised=hf_config.flag("norm_topk_prob", True),
    )
    return replace(
        config,
        experts=experts,
        experts_per_token=hf_config.integer("num_experts_per_tok", 8, high=experts),
        routing=routing,
        dense_layers=tuple(index for index in layers if index in listed or (index + 1) % step),
    )

"""The geometry of a Llama-like decoder, and the settings that its families spell alike."""

from collections.abc import Callable
from dataclasses import dataclass

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import MAX_EXPERTS as MAX_EXPERTS
from specjax.models.layers.rope import Rope, read_rope
from specjax.ops.specs import GELU_TANH, SILU, Activation

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Groups:
    """DeepSeek-V3's grouped routing: experts are scored by sigmoids, within the best groups."""

    count: int
    kept: int  # how many groups a token may choose from
    normalised: bool  # whether the chosen experts' weights sum to 1, before `scale`
    scale: float


@dataclass(frozen=True)
class Routing:
    """Routed experts beside a shared one. Without `groups`, the shared one is gated, as in Qwen."""

    expert_size: int
    shared_size: int
    groups: Groups | None = None


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    tied_head: bool
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False  # a norm without weights on each value head
    norm_offset: float = 0.0  # added to the weights of each norm
    gated_attention: bool = False  # a sigmoid gate on each head's output
    score_scale: float | None = None  # None is 1 / sqrt(head_dim)
    gelu: bool = False  # whether GELU, in its tanh form, replaces SiLU
    logit_cap: float | None = None
    embed_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each attention and MLP adds
    final_scale: float = 1.0
    gate_threshold: float | None = None  # if set, FATReLU with this threshold replaces SiLU
    experts: int = 0
    experts_per_token: int = 0
    routing: Routing | None = None  # None is Mixtral's layout, with no shared expert
    dense_layers: int = 0  # how many of the first layers have no experts
    query_growth: tuple[float, int] | None = None  # Llama 4's beta and original context

    @property
    def activation(self) -> Activation:
        """The function on each MLP's gate."""
        if self.gelu:
            return GELU_TANH
        if self.gate_threshold is not None:
            return Activation("fatrelu", self.gate_threshold)
        return SILU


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

"""The geometry of a Llama-like decoder, and the ways in which families depart from it."""

from dataclasses import dataclass, replace

from specjax.models.layers.rope import Rope
from specjax.ops.specs import SILU, Activation


@dataclass(frozen=True)
class Groups:
    """DeepSeek-V3's grouped routing: experts are scored by sigmoids, within the best groups."""

    count: int
    kept: int  # how many groups a token may choose from
    scale: float  # multiplies the chosen experts' weights


@dataclass(frozen=True)
class Routing:
    """Routed experts beside a shared one. Without `groups`, the shared one is gated, as in Qwen."""

    expert_size: int
    shared_size: int = 0
    groups: Groups | None = None
    normalised: bool = True  # whether the chosen experts' weights sum to 1, before any scale
    biased: bool = False  # whether the router and the routed experts have biases


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. The config's `head_dim` is the part that RoPE rotates."""

    query_rank: int  # 0 if the queries are projected in one step
    rank: int  # of the cached latent
    plain_dim: int  # the rest of a query or key head
    value_dim: int
    norm_epsilon: float
    interleaved: bool  # whether RoPE pairs neighbouring channels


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
    ropes: tuple[Rope, ...] = ()  # for each layer, unless all have `rope`
    qk_norm: bool = False
    whole_qk_norm: bool = False  # OLMo's norms, over all query heads and over all key heads
    value_norm: bool = False  # a norm without weights on each value head
    norm_offset: float = 0.0  # added to the weights of each norm
    gated_attention: bool = False  # a sigmoid gate on each head's output
    score_scale: float | None = None  # None is 1 / sqrt(head_dim)
    score_cap: float | None = None
    sinks: bool = False
    latent: Latent | None = None
    activation: Activation = SILU  # of each MLP
    logit_cap: float | None = None
    embed_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each attention and MLP adds
    final_scale: float = 1.0
    experts: int = 0
    experts_per_token: int = 0
    routing: Routing | None = None  # None is MiniCPM's layout, with no shared expert
    dense_layers: tuple[int, ...] = ()  # those that have no experts
    query_growth: tuple[float, int] | None = None  # Llama 4's beta and original context

    def of_layer(self, index: int) -> "DecoderConfig":
        """The config as one layer sees it, with its own RoPE, and experts only if it has any."""
        rope = self.ropes[index] if self.ropes else self.rope
        experts = 0 if index in self.dense_layers else self.experts
        # Layers of one structure are traced once, so they must not differ in anything else.
        return replace(self, rope=rope, experts=experts)

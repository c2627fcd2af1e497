"""The decoder of Llama and its relatives: a `Target` whose cache is one pool per layer."""

from dataclasses import replace

import jax
from flax import nnx
from jaxtyping import Array, Int

from specjax.core.arrays import size_in_bytes
from specjax.core.platform import Live, Logits, Pool
from specjax.core.span import Span
from specjax.models.config import DecoderConfig
from specjax.models.experts import Experts
from specjax.models.layers import Attention, GatedMLP, Parts, RMSNorm, Table, scaled
from specjax.models.rope import Angles
from specjax.models.target import Capacity, Output, States

Pools = tuple[Pool, ...]


class DecoderLayer(nnx.Module):
    def __init__(
        self,
        parts: Parts,
        name: str,
        config: DecoderConfig,
        window: int | None,
        normed: bool = True,
    ) -> None:
        def norm(part: str) -> RMSNorm:
            return RMSNorm(parts, f"{name}.{part}", config.hidden_size, config.norm_epsilon)

        self.input_layernorm = nnx.data(norm("input_layernorm") if normed else None)
        self.self_attn = Attention(parts, f"{name}.self_attn", config, window)
        self.mlp_layernorm = norm("post_attention_layernorm")
        self.mlp = (Experts if config.experts else GatedMLP)(parts, f"{name}.mlp", config)

    def __call__(self, x: States, span: Span, angles: Angles, pool: Pool) -> tuple[States, Pool]:
        normed = self.input_layernorm(x, span.live) if self.input_layernorm else x
        x, pool = self.self_attn(normed, span, angles, pool, residual=x)
        return self.mlp(self.mlp_layernorm(x, span.live), span.live, residual=x), pool


# Layers that are alike are traced once.
_run_layer = jax.jit(DecoderLayer.__call__)


class Decoder(nnx.Module):
    def __init__(self, parts: Parts, config: DecoderConfig) -> None:
        self.kernels, self.config, self.rope = parts.kernels, config, config.rope
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.depth, self.context_length = len(config.windows), config.rope.context_length
        self.embed_scale, self.final_scale = config.embed_scale, config.final_scale

        def table(name: str) -> Table:
            return Table(parts, name, config.vocab_size, config.hidden_size)

        def layer(index: int) -> DecoderLayer:
            own = replace(config, experts=0) if index < config.dense_layers else config
            return DecoderLayer(parts, f"model.layers.{index}", own, config.windows[index])

        # The largest tensors are read first, while most memory is still free.
        self.embed_tokens = table("model.embed_tokens")
        self.lm_head = nnx.data(None if config.tied_head else table("lm_head"))
        self.layers = nnx.List(map(layer, range(self.depth)))
        self.norm = RMSNorm(parts, "model.norm", config.hidden_size, config.norm_epsilon)

    @property
    def bytes_per_pass(self) -> int:
        idle = sum(layer.mlp.idle_bytes for layer in self.layers if isinstance(layer.mlp, Experts))
        read = self.layers, self.norm, self._head
        return size_in_bytes(read) - idle

    @property
    def _head(self) -> Table:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def empty_cache(self, capacity: Capacity) -> Pools:
        return tuple(layer.self_attn.empty_pool(capacity) for layer in self.layers)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        return self.embed_tokens.embed(tokens)

    def __call__(self, x: States, span: Span, cache: Pools, taps: tuple[int, ...] = ()) -> Output:
        x, angles = scaled(x, self.embed_scale), self.rope.angles(span.row_positions)
        stream, pools = [x], []
        for layer, pool in zip(self.layers, cache, strict=True):
            x, pool = _run_layer(layer, x, span, angles, pool)
            stream.append(x)
            pools.append(pool)
        final = scaled(self.norm(x, span.live), self.final_scale)
        return Output(final, tuple(stream[tap] for tap in taps), tuple(pools))

    def logits(self, final: States, live: Live) -> Logits:
        return self._head(final, live)

    def commit(self, cache: Pools, span: Span, path: Int[Array, "batch path"]) -> Pools:
        if span.positions.shape[1] == 1:
            return cache
        keep = jax.jit(self.kernels.keep)
        return tuple(keep(pool, span, path) for pool in cache)

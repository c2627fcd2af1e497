"""The decoder of Llama and its relatives: a `Target` whose cache is one pool per layer."""

import jax
from flax import nnx
from jaxtyping import Array, Int

from specjax.core.platform import Live, Logits
from specjax.core.span import Span
from specjax.models.config import DecoderConfig
from specjax.models.layers import DecoderLayer, Linear, Parts, RMSNorm
from specjax.models.target import Capacity, Output, States

Pools = tuple[Array, ...]

# Layers that are alike are traced once.
_run_layer = jax.jit(DecoderLayer.__call__)


class Decoder(nnx.Module):
    def __init__(self, parts: Parts, config: DecoderConfig) -> None:
        self.kernels, self.rope = parts.kernels, config.rope
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.depth, self.context_length = len(config.windows), config.rope.context_length

        def table(name: str) -> Linear:
            return Linear(parts, {name: config.vocab_size}, config.hidden_size, ("vocab", "embed"))

        # The largest tensors are read first, while most memory is still free.
        self.embed_tokens = table("model.embed_tokens")
        self.lm_head = nnx.data(None if config.tied_head else table("lm_head"))
        self.layers = nnx.List(
            DecoderLayer(parts, f"model.layers.{index}", config, window)
            for index, window in enumerate(config.windows)
        )
        self.norm = RMSNorm(parts, "model.norm", config.hidden_size, config.norm_epsilon)

    @property
    def bytes_per_pass(self) -> int:
        read = self.layers, self.norm, self.embed_tokens if self.lm_head is None else self.lm_head
        return sum(array.nbytes for array in jax.tree.leaves(read))

    def empty_cache(self, capacity: Capacity) -> Pools:
        return tuple(layer.self_attn.empty_pool(capacity) for layer in self.layers)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        return self.kernels.embed(self.embed_tokens.weight, tokens)

    def __call__(self, x: States, span: Span, cache: Pools, taps: tuple[int, ...] = ()) -> Output:
        angles = self.rope.angles(span.row_positions)
        stream, pools = [x], []
        for layer, pool in zip(self.layers, cache, strict=True):
            x, pool = _run_layer(layer, x, span, angles, pool)
            stream.append(x)
            pools.append(pool)
        return Output(self.norm(x, span.live), tuple(stream[tap] for tap in taps), tuple(pools))

    def logits(self, final: States, live: Live) -> Logits:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head(final, live)

    def commit(self, cache: Pools, span: Span, path: Int[Array, "batch path"]) -> Pools:
        if span.positions.shape[1] == 1:
            return cache
        keep = jax.jit(self.kernels.keep)
        return tuple(keep(pool, span, path) for pool in cache)

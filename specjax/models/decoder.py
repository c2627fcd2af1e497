"""The decoder of Llama and its relatives: a `Target` with one KV cache for each layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from specjax.core.arrays import size_in_bytes
from specjax.core.packing import Metadata, groups_of
from specjax.models.config import DecoderConfig
from specjax.models.layers.attention import PagedAttention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer
from specjax.models.layers.embedding import Embedding, capped
from specjax.models.layers.experts import ExpertStack
from specjax.models.layers.norms import RMSNorm
from specjax.models.target import (
    Activations,
    Capacity,
    GroupPaths,
    ImageEmbeddings,
    Output,
    Path,
    States,
)
from specjax.ops.api import Logits
from specjax.ops.kernels import cast, scaled
from specjax.ops.specs import KVCache, Live
from specjax.utils.errors import OptionError

KVCaches = tuple[KVCache, ...]


@jax.jit
def run_layer(layer: Any, *arguments: Any) -> Any:
    """Calls a layer under `jit`, so that layers of one structure are traced only once."""
    return layer(*arguments)


class Decoder(nnx.Module):
    """A decoder-only transformer. A pass is `embed_inputs`, `run_layers` and `finish`.

    A family with other layers overrides `make_layer`, and one with another last norm `make_norm`.

    A stage of a pipeline is a `Decoder` whose other layers are None. Only the last stage has the
    embedding, the last norm and the head.
    """

    recurrent = False
    vision: Any = None

    def __init__(self, build: BuildContext, config: DecoderConfig) -> None:
        self.kernels = build.kernels
        self.config = config
        self.logit_cap = config.logit_cap
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.depth = len(config.windows)
        self.context_length = config.rope.context_length
        self.own_layers = build.stage_layers or range(self.depth)

        def embedding(name: str) -> Embedding | None:
            if not self.is_last_stage:
                return None
            return Embedding(build, name, config.vocab_size, config.hidden_size)

        # The largest tensors are read first, while most memory is still free.
        self.embed_tokens: Any = nnx.data(embedding("model.embed_tokens"))
        self.lm_head = nnx.data(None if config.tied_head else embedding("lm_head"))
        self.layers: Any = nnx.List(
            self.make_layer(build, index) if index in self.own_layers else None
            for index in range(self.depth)
        )
        self.norm: Any = nnx.data(self.make_norm(build) if self.is_last_stage else None)

    def make_layer(self, build: BuildContext, index: int) -> Any:
        config = self.config.of_layer(index)
        return DecoderLayer(build, f"model.layers.{index}", config, config.windows[index])

    def make_norm(self, build: BuildContext) -> Any:
        return RMSNorm.of(build, "model.norm", self.config)

    @property
    def is_last_stage(self) -> bool:
        return self.own_layers.stop == self.depth

    @property
    def last_cut(self) -> int:
        """The latest layer with which a pipeline's last stage may begin."""
        return self.depth - 1

    @property
    def bytes_per_pass(self) -> int:
        leaves = jax.tree.leaves(self.layers, is_leaf=lambda leaf: isinstance(leaf, ExpertStack))
        idle = sum(leaf.idle_bytes for leaf in leaves if isinstance(leaf, ExpertStack))
        return size_in_bytes((self.layers, self.norm, self.head)) - idle

    @property
    def rope_switches(self) -> tuple[int, ...]:
        ropes = self.config.ropes or [self.config.rope]
        return tuple({rope.long.after for rope in ropes if rope.long})

    @property
    def head(self) -> Embedding:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def empty_cache(self, capacity: Capacity) -> KVCaches:
        return tuple(layer and layer.self_attn.init_kv_cache(capacity) for layer in self.layers)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        return self.embed_tokens.embed(tokens)

    def __call__(
        self,
        tokens: Int[Array, "batch rows"],
        metadata: Metadata,
        cache: KVCaches,
        taps: tuple[int, ...] = (),
        image_embeddings: ImageEmbeddings | None = None,
    ) -> Output:
        if len(self.own_layers) < self.depth:
            raise OptionError(
                "In a pipeline, a drafter can use the target's embedding and head, but cannot run "
                "its layers. Leave pipeline_parallel out."
            )
        begun = self.begin_pass(tokens, metadata.live, image_embeddings)
        return self.end_pass(begun, metadata, cache, taps)

    def begin_pass(
        self, tokens: Int[Array, "batch rows"], live: Live, images: ImageEmbeddings | None
    ) -> Activations:
        """All of a pass that precedes the first layer."""
        x = self.embed_inputs(tokens, live, images)
        return self._for_sending(Activations(x, {}, self.layer_inputs(tokens, x, live)))

    def run_stage(
        self, received: Activations, metadata: Metadata, cache: KVCaches, taps: tuple[int, ...]
    ) -> tuple[Activations, KVCaches]:
        """Runs its own layers."""
        layers = self.own_layers
        x, earlier_taps, layer_inputs = received
        outputs, cache = self.run_layers(layers, x, metadata, cache, layer_inputs)
        entering = dict(zip(layers, [x, *outputs], strict=False))
        own_taps = {tap: entering[tap] for tap in taps if tap in layers}
        if isinstance(layer_inputs, tuple):
            layer_inputs = (None,) * layers.stop + layer_inputs[layers.stop :]
        activations = Activations(outputs[-1], earlier_taps | own_taps, layer_inputs)
        return activations if self.is_last_stage else self._for_sending(activations), cache

    def _for_sending(self, activations: Activations) -> Activations:
        """Fixes the types, since a host that only traces a stage does so on other kernels."""
        if len(self.own_layers) == self.depth:
            return activations
        stream, taps = jax.tree.map(self.kernels.as_activation, activations[:2])
        layer_inputs = jax.tree.map(lambda x: cast(x, jnp.float32), activations.layer_inputs)
        return Activations(stream, taps, layer_inputs)

    def end_pass(
        self, received: Activations, metadata: Metadata, cache: KVCaches, taps: tuple[int, ...]
    ) -> Output:
        """Runs its own layers, which must be the last ones, and the last norm."""
        (x, found, _), cache = self.run_stage(received, metadata, cache, taps)
        found = found | {self.depth: x}
        final = self.finish(x, metadata.live)
        return Output(final, tuple(cast(found[tap], jnp.float32) for tap in taps), cache)

    def embed_inputs(
        self, tokens: Int[Array, "batch rows"], live: Live, images: ImageEmbeddings | None = None
    ) -> States:
        """The residual stream that enters the first layer."""
        x = scaled(self.embed(tokens), self.config.embed_scale)
        if images is not None:
            x = jnp.where(images.where[..., None], images.states, x)
        return self.kernels.as_activation(x)

    def layer_inputs(self, tokens: Int[Array, "batch rows"], x: States, live: Live) -> Any:
        """What a family's layers read besides the residual stream, made from the embeddings.

        A tuple has an entry for each layer.
        """
        return None

    def run_layers(
        self,
        layers: range,
        x: States,
        metadata: Metadata,
        cache: KVCaches,
        layer_inputs: Any = None,
    ) -> tuple[list[States], KVCaches]:
        """Returns the residual stream after each of `layers`, and the whole cache."""
        ropes = self.config.ropes or [self.config.rope] * self.depth
        angles = {rope: rope.angles(metadata) for rope in dict.fromkeys(ropes) if rope.frequencies}
        kv_caches = list(cache)
        outputs = []
        for index in layers:
            layer = self.layers[index]
            own_angles = angles.get(ropes[index])
            x, kv_caches[index] = run_layer(layer, x, metadata, own_angles, kv_caches[index])
            outputs.append(x)
        return outputs, tuple(kv_caches)

    def finish(self, x: States, live: Live) -> States:
        """The states that the head reads, from the residual stream that leaves the last layer."""
        return scaled(cast(self.norm(x, live), jnp.float32), self.config.final_scale)

    def logits(self, final: States, live: Live) -> Logits:
        return capped(self.head(final, live), self.logit_cap)

    def commit(
        self, cache: KVCaches, metadata: Metadata, paths: Path | GroupPaths | None
    ) -> KVCaches:
        group_paths = paths if isinstance(paths, tuple) else (paths,)
        caches = list(cache)
        paged = []
        for index in self.own_layers:
            layer = self.layers[index]
            if not isinstance(layer.self_attn, PagedAttention):
                caches[index] = layer.self_attn.commit(cache[index], metadata, group_paths)
            elif layer.self_attn.owns_cache:
                paged.append(index)

        # The keys and values of each accepted path move to the slots after its prefix.
        kv_caches = [cache[index] for index in paged]
        for group, path in zip(groups_of(metadata), group_paths, strict=True):
            if kv_caches and path is not None and group.metadata.nodes > 1:
                kv_caches = self.kernels.compact_kv_caches(kv_caches, group.metadata, path)
        for index, kv_cache in zip(paged, kv_caches, strict=True):
            caches[index] = kv_cache
        return tuple(caches)

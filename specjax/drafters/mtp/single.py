"""MTP with one module, which runs again on its own output for each further draft."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jax.numpy as jnp
from flax import nnx

from specjax.core.attention_metadata import AttentionMetadata
from specjax.drafters.common.features import DraftStep, FeatureDrafter
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.protocol import Facts, Suspects
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import RMSNorm
from specjax.models.mtp_layouts import Names, Wiring
from specjax.models.target import States
from specjax.ops.api import KVCache, Live


class MtpModule(DecoderLayer):
    """A decoder layer whose input is a projection of a token's embedding and a hidden state."""

    def __init__(
        self,
        build: BuildContext,
        names: Names,
        config: DecoderConfig,
        wiring: Wiring,
        state_first: bool,
    ) -> None:
        self.wiring = wiring
        self.state_first = state_first
        self.rope = config.rope
        outputs = {names.projection: config.hidden_size}
        inputs = 2 * config.hidden_size
        self.projection = Linear(build, outputs, inputs, ("embed", "joined"))
        self.token_norm = RMSNorm.of(build, names.token_norm, config)
        self.state_norm = RMSNorm.of(build, names.state_norm, config)
        self.final_norm = RMSNorm.of(build, names.final_norm, config)
        super().__init__(build, names.block, config, window=None)

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, kv_cache: KVCache
    ) -> DraftStep:
        live = metadata.live
        if self.wiring.blank_first_token:
            embedded = jnp.where(metadata.row_positions[..., None] == 0, 0, embedded)
        token = self.token_norm(embedded, live)
        state = self.state_norm(feature, live)
        halves = [state, token] if self.state_first else [token, state]
        x = self.projection(jnp.concatenate(halves, axis=-1), live)
        x, kv_cache = self(x, metadata, self.rope.angles(metadata), kv_cache)
        final = self.final_norm(x, live)
        feedback = final if self.wiring.norm_output else x
        return DraftStep(final, feedback, kv_cache)


class Mtp(FeatureDrafter):
    name = "mtp"

    def __init__(
        self,
        modules: Sequence[MtpModule],
        vocabulary: Vocabulary,
        width: int,
        target_depth: int,
        steps: int,
    ) -> None:
        self.layers = nnx.List(modules)
        self.vocabulary = vocabulary
        self.wiring = modules[0].wiring
        self.width = width
        self.target_depth = target_depth
        self.steps = steps

    def taps(self) -> tuple[int, ...]:
        return () if self.wiring.reads_normed_state else (self.target_depth,)

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        return taps[0] if taps else final

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        new = self.layers[0].step(embedded, feature, metadata, cache[0])
        return new._replace(cache=(new.cache,))

    def describe(self) -> Facts:
        flags = ", ".join(f"{name}={value}" for name, value in asdict(self.wiring).items())
        tokens = self.vocabulary.tokens
        head = "the target's" if tokens is None else f"{len(tokens)} tokens"
        return super().describe() | {
            "modules": str(len(self.layers)),
            "wiring": flags,
            "head": head,
        }

    def suspects(self) -> Suspects:
        return {f"{n} the other way": {n: not value} for n, value in asdict(self.wiring).items()}

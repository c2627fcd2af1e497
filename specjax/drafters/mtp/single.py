"""One module, which is run again on its own output for each draft."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jax.numpy as jnp
from flax import nnx

from specjax.core.attention_metadata import AttentionMetadata
from specjax.drafters.common.features import DraftStep, FeatureDrafter
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.models.config import DecoderConfig
from specjax.models.decoder import DecoderLayer
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import RMSNorm
from specjax.models.mtp_layouts import Names, Wiring
from specjax.models.target import States
from specjax.ops.api import KVCache, Live


class MtpModule(DecoderLayer):
    def __init__(
        self,
        build: BuildContext,
        names: Names,
        config: DecoderConfig,
        wiring: Wiring,
        state_first: bool,
    ) -> None:
        self.wiring, self.state_first, self.rope = wiring, state_first, config.rope
        outputs, inputs = {names.projection: config.hidden_size}, 2 * config.hidden_size
        self.projection = Linear(build, outputs, inputs, ("embed", "joined"))
        self.token_norm, self.state_norm, self.final_norm = (
            RMSNorm.of(build, name, config)
            for name in (names.token_norm, names.state_norm, names.final_norm)
        )
        super().__init__(build, names.block, config, window=None)

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, kv_cache: KVCache
    ) -> DraftStep:
        live, positions = metadata.live, metadata.row_positions
        if self.wiring.blank_first_token:
            embedded = jnp.where(positions[..., None] == 0, 0, embedded)
        halves = self.token_norm(embedded, live), self.state_norm(feature, live)
        x = self.projection(jnp.concatenate(halves[:: -1 if self.state_first else 1], -1), live)
        x, kv_cache = self(x, metadata, self.rope.angles(metadata), kv_cache)
        final = self.final_norm(x, live)
        return DraftStep(final, final if self.wiring.norm_output else x, kv_cache)


class Mtp(FeatureDrafter):
    name = "mtp"

    def __init__(
        self,
        modules: Sequence[MtpModule],
        vocabulary: Vocabulary,
        width: int,
        depth: int,
        steps: int,
    ) -> None:
        """`depth` is the target's."""
        self.layers, self.vocabulary, self.wiring = nnx.List(modules), vocabulary, modules[0].wiring
        self.width, self.depth, self.steps = width, depth, steps

    def taps(self) -> tuple[int, ...]:
        return () if self.wiring.reads_normed_state else (self.depth,)

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        return taps[0] if taps else final

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        new = self.layers[0].step(embedded, feature, metadata, cache[0])
        return new._replace(cache=(new.cache,))

    def describe(self) -> dict[str, str]:
        flags = ", ".join(f"{name}={value}" for name, value in asdict(self.wiring).items())
        tokens = self.vocabulary.tokens
        head = "the target's" if tokens is None else f"{len(tokens)} tokens"
        return super().describe() | {
            "modules": str(len(self.layers)),
            "wiring": flags,
            "head": head,
        }

    def suspects(self) -> dict[str, dict[str, Any]]:
        return {f"{n} the other way": {n: not value} for n, value in asdict(self.wiring).items()}

"""EAGLE (Li et al. 2024, arXiv 2401.15077): a layer that predicts the target's next final state.

The forms of Llama, Mistral and MiniCPM differ only in their norms and scalings.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.attention_metadata import AttentionMetadata
from specjax.drafters.common.draft_files import Ambiguities, DraftFiles
from specjax.drafters.common.features import DraftStep, FeatureDrafter
from specjax.drafters.common.loader import DraftLoader
from specjax.drafters.eagle.dialects import may_be_eagle, read_eagle
from specjax.drafters.eagle.loading import EagleLoader
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.protocol import Drafter
from specjax.models.decoder import DecoderLayer
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear, scaled
from specjax.models.layers.norms import RMSNorm
from specjax.models.loading.build import outline
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.precision import Precision
from specjax.models.target import States
from specjax.ops.api import Live, Platform

NOISE, TOKEN_WEIGHT = 0.1, 0.1


class Eagle(FeatureDrafter):
    name = "eagle"

    def __init__(self, loader: DraftLoader, build: BuildContext) -> None:
        config, files = loader.config, loader.files
        mistral, minicpm = files.dialect == "Mistral", files.has("input_norm1.weight")
        self.width, self.embed_scale = config.hidden_size, config.embed_scale
        self.rope, self.final_scale = config.rope, config.final_scale

        def norm(name: str, present: bool) -> Any:
            return nnx.data(
                RMSNorm(build, name, self.width, config.norm_epsilon) if present else None
            )

        self.fc = Linear(
            build, {"fc": self.width}, 2 * self.width, ("embed", "joined"), files.has("fc.bias")
        )
        self.token_norm = norm("input_norm1", minicpm)
        self.feature_norm = norm("input_norm2", minicpm)
        self.layers = nnx.List(
            DecoderLayer(build, f"layers.{index}", config, window, index > 0 or mistral or minicpm)
            for index, window in enumerate(config.windows)
        )
        self.norm = norm("norm", mistral)
        self.vocabulary = loader.vocabulary(build)
        self.load_info = loader.load_info({"taps": "the target's final state"}, {})

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        return final

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        live, angles = metadata.live, self.rope.angles(metadata)
        if self.token_norm:
            embedded = self.token_norm(scaled(embedded, self.embed_scale), live)
            feature = self.feature_norm(feature, live)
        x, kv_caches = self.fc(jnp.concatenate([embedded, feature], axis=-1), live), list(cache)
        for index, layer in enumerate(self.layers):
            x, kv_caches[index] = layer(x, metadata, angles, kv_caches[index])
        x = self.norm(x, live) if self.norm else scaled(x, self.final_scale)
        return DraftStep(x, x, tuple(kv_caches))

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Regression on the next state. The noise prepares it for its own, inexact feedback."""
        feature, later = lesson.final, lesson.ahead(1)
        if lesson.key is not None:
            feature += jax.random.uniform(lesson.key, feature.shape, minval=-NOISE, maxval=NOISE)
        (teacher, tokens), empty = teacher.narrowed(lesson), ((),) * len(self.layers)
        state = self.step(
            teacher.embed(lesson.following), feature, lesson.attention_metadata(0), empty
        ).final
        error, logits = jnp.abs(state - later.final), teacher.logits(state)
        regression = later.mean(jnp.where(error < 1, error**2 / 2, error - 0.5).mean(axis=-1))
        loss = regression + TOKEN_WEIGHT * teacher.cross_entropy(logits, lesson, 1)
        return loss, tokens[logits.argmax(axis=-1)][..., None]


def load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    rope: Any = None,
    partial_rotary_factor: float | None = None,
) -> Drafter:
    loader = EagleLoader(read_eagle(draft), target, rope, partial_rotary_factor)
    return loader.load(Eagle, draft, platform, precision)


def ambiguities(draft: Checkpoint, target: Checkpoint, given: Mapping[str, Any]) -> Ambiguities:
    loader = EagleLoader(
        read_eagle(draft), target, given.get("rope"), given.get("partial_rotary_factor")
    )
    return loader.ambiguities()


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> dict[str, StoredTensor] | None:
    """Its config passes for that of a model of one layer, as wide as the target."""
    layers, width = (draft.config.get(key) for key in ("num_hidden_layers", "hidden_size"))
    stated = draft.config.get("is_eagle") is True
    fits = (layers, width) == (1, target.config.get("hidden_size")) and may_be_eagle(draft.config)
    if not stated and not fits:
        return None
    loader = EagleLoader(DraftFiles("original", draft.config, {}), target)
    return dummy_tensors(outline(partial(Eagle, loader))[1].shapes, draft.config)

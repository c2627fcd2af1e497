"""EAGLE (Li et al. 2024, arXiv 2401.15077): predicts the target's next final hidden state.

The variants for Llama, Mistral and MiniCPM differ only in their norms and scale factors.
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
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer
from specjax.models.layers.linear import Linear, scaled
from specjax.models.layers.norms import RMSNorm
from specjax.models.loading.build import build_abstract
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.precision import Precision
from specjax.models.target import States
from specjax.ops.api import Live, Platform

NOISE = 0.1  # the largest value of the uniform noise that training adds to features
TOKEN_WEIGHT = 0.1  # of the cross-entropy, against the regression loss


class Eagle(FeatureDrafter):
    name = "eagle"

    def __init__(self, loader: DraftLoader, build: BuildContext) -> None:
        config = loader.config
        files = loader.files
        mistral = files.dialect == "Mistral"
        minicpm = files.has("input_norm1.weight")
        self.width = config.hidden_size
        self.embed_scale = config.embed_scale
        self.final_scale = config.final_scale
        self.rope = config.rope

        def norm(name: str, present: bool) -> Any:
            return nnx.data(
                RMSNorm(build, name, self.width, config.norm_epsilon) if present else None
            )

        self.fc = Linear(
            build, {"fc": self.width}, 2 * self.width, ("embed", "joined"), files.has("fc.bias")
        )
        self.token_norm = norm("input_norm1", minicpm)
        self.feature_norm = norm("input_norm2", minicpm)
        layers = []
        for index, window in enumerate(config.windows):
            has_input_norm = index > 0 or mistral or minicpm
            layers.append(DecoderLayer(build, f"layers.{index}", config, window, has_input_norm))
        self.layers = nnx.List(layers)
        self.norm = norm("norm", mistral)
        self.vocabulary = loader.vocabulary(build)
        self.load_info = loader.load_info({"taps": "the target's final state"}, {})

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        return final

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        live = metadata.live
        angles = self.rope.angles(metadata)
        if self.token_norm:
            embedded = self.token_norm(scaled(embedded, self.embed_scale), live)
            feature = self.feature_norm(feature, live)
        x = self.fc(jnp.concatenate([embedded, feature], axis=-1), live)
        kv_caches = list(cache)
        for index, layer in enumerate(self.layers):
            x, kv_caches[index] = layer(x, metadata, angles, kv_caches[index])
        x = self.norm(x, live) if self.norm else scaled(x, self.final_scale)
        return DraftStep(final=x, feedback=x, cache=tuple(kv_caches))

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Regresses the target's next hidden state, with a small cross-entropy on the token.

        Noise on the input prepares the drafter for reading its own, inexact feedback.
        """
        feature = lesson.final
        if lesson.key is not None:
            feature += jax.random.uniform(lesson.key, feature.shape, minval=-NOISE, maxval=NOISE)
        teacher, tokens = teacher.narrowed(lesson)
        empty_cache = ((),) * len(self.layers)
        embedded = teacher.embed(lesson.following)
        predicted = self.step(embedded, feature, lesson.attention_metadata(0), empty_cache).final

        later = lesson.ahead(1)
        error = jnp.abs(predicted - later.final)
        logits = teacher.logits(predicted)
        smooth_l1 = jnp.where(error < 1, error**2 / 2, error - 0.5)
        regression = later.mean(smooth_l1.mean(axis=-1))
        loss = regression + TOKEN_WEIGHT * teacher.cross_entropy(logits, lesson, 1)
        return loss, tokens[logits.argmax(axis=-1)][..., None]


def load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    rope: str | float | None = None,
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
    """An EAGLE config looks like that of a one-layer language model as wide as the target."""
    config = draft.config
    looks_like_eagle = (
        config.get("num_hidden_layers") == 1
        and config.get("hidden_size") == target.config.get("hidden_size")
        and may_be_eagle(config)
    )
    if config.get("is_eagle") is not True and not looks_like_eagle:
        return None
    loader = EagleLoader(DraftFiles("original", draft.config, {}), target)
    _, specs = build_abstract(partial(Eagle, loader))
    return dummy_tensors(specs.shapes, config)

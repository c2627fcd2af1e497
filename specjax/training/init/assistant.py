"""Prepares Gemma 4's assistant for fine-tuning.

The assistant attends to the target's KV cache, which the corpus does not hold. So the corpus taps
the layers that own that cache, and each step computes their keys and values again.
"""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.quantization.scheme import read_scheme
from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.core.arrays import MASKED
from specjax.drafters.common.features import STEP_DECAY
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.mtp import gemma4_assistant
from specjax.drafters.mtp.gemma4_assistant import OFFSET_KEY, Assistant, CentroidHead
from specjax.drafters.protocol import Drafter
from specjax.models.families.gemma4 import Gemma4
from specjax.models.layers.attention import Attention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.norms import RMSNorm
from specjax.models.loading.build import build_abstract, check_tensors
from specjax.models.loading.load import abstract_model
from specjax.models.target import States
from specjax.ops.api import Logits
from specjax.ops.specs import KVCache
from specjax.training import trainable
from specjax.training.init.common import FINE_TUNING_RATE, Student
from specjax.utils.errors import CheckpointError, check_integer, show

_TARGET = "target."  # before the names of the target's tensors, which the assistant's also have


class _Lender(nnx.Module):
    """The attention of a target's layer whose KV cache the assistant reads."""

    def __init__(self, build: BuildContext, model: Gemma4, index: int) -> None:
        config = model.configs[index]
        name = f"{_TARGET}model.layers.{index}"
        projections = model.layers[index].self_attn.spec.projections
        self.rope = config.rope
        self.norm = RMSNorm.of(build, f"{name}.input_layernorm", config)
        self.self_attn = Attention(
            build, f"{name}.self_attn", config, config.windows[0], projections=projections
        )

    def kv_cache(self, tap: States, lesson: Lesson) -> KVCache:
        metadata = lesson.attention_metadata(0)
        angles = self.rope.angles(metadata)
        _, cache = self.self_attn(tap, metadata, angles, (), norm=self.norm.spec)
        return cache


class _AssistantInTraining(Drafter):
    def __init__(
        self, draft: Checkpoint, target: Checkpoint, offset: int, steps: int, build: BuildContext
    ) -> None:
        self.assistant = Assistant(draft, target, offset, build)
        self.steps = steps
        model: Any = abstract_model(target.config)[0]
        self.lenders = nnx.List(_Lender(build, model, index) for index in self.taps())
        name = f"{self.assistant.head_name}.weight"
        self.head_rows = nnx.data(build.weights.array(name, draft.tensors[name].shape))

    def taps(self) -> tuple[int, ...]:
        return tuple(sorted({layer for layer in self.assistant.kv_layers if layer is not None}))

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Drafts from every row at once. Each step keeps the row's position, as in decoding."""
        assistant = self.assistant
        metadata = lesson.attention_metadata(0)
        target_cache = {
            index: lender.kv_cache(tap, lesson)
            for index, lender, tap in zip(self.taps(), self.lenders, lesson.taps, strict=True)
        }
        teacher, tokens = teacher.narrowed(lesson)
        own_head = teacher.replace(head=self.head_rows[tokens].astype(teacher.head.dtype))
        own_head = own_head.replace(logit_cap=None)
        is_banned = jnp.isin(tokens, np.array(assistant.banned, np.int32))

        feature = lesson.final
        loss = jnp.float32(0)
        guesses = []
        for step in range(self.steps):
            embedded = teacher.embed(lesson.ahead(step).following) * assistant.embed_scale
            joined = jnp.concatenate([embedded, feature], axis=-1)
            final = assistant.run_layers(joined, metadata, target_cache)
            feature = assistant.after(final, metadata.live)
            logits = own_head.logits(final)
            step_loss = teacher.cross_entropy(logits, lesson, step + 1)
            if isinstance(assistant.head, CentroidHead):
                scores = assistant.head.centroids(final, metadata.live)
                clusters = _cluster_of_each_token(assistant.head)[tokens]
                step_loss += _cluster_loss(scores, clusters, lesson, teacher, step + 1)
                least_kept = jax.lax.top_k(scores, assistant.head.kept)[0][..., -1:]
                logits = jnp.where(scores[..., clusters] >= least_kept, logits, MASKED)
            loss += STEP_DECAY**step * step_loss
            guesses.append(tokens[jnp.where(is_banned, MASKED, logits).argmax(axis=-1)])
        return loss, jnp.stack(guesses, axis=-1)


def _cluster_of_each_token(head: CentroidHead) -> Array:
    return jnp.argsort(jnp.ravel(head.clusters)) // head.clusters.shape[1]


def _cluster_loss(
    scores: Logits, clusters: Array, lesson: Lesson, teacher: Teacher, ahead: int
) -> Array:
    """The centroids learn in which cluster the target's token lies, or they would fall behind."""
    later = lesson.ahead(ahead)
    target = jax.nn.softmax(teacher.logits(later.final))
    return later.mean(-(target * jax.nn.log_softmax(scores)[..., clusters]).sum(axis=-1))


def assistant_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    start: str | os.PathLike[str] | None = None,
    draft_steps: int = 3,
    position_offset: int = 0,
) -> Student:
    """Returns a copy of the assistant `start`, or of the target's own. Its LM head is frozen."""
    draft = _source(target, start)
    offset = check_integer("position_offset", position_offset, 0, 1)
    steps = check_integer("draft_steps", draft_steps, 1, 16)
    tensors = gemma4_assistant.used_tensors(draft)
    abstract, specs = build_abstract(partial(Assistant, draft, target, offset))
    check_tensors(draft, tensors, specs)

    head_name = f"{abstract.head_name}.weight"
    trained = [name for name in tensors if name != head_name]
    constants = {name: draft.tensors[name].read() for name in draft.tensors.keys() - set(trained)}
    construct = partial(_AssistantInTraining, draft, target, offset, steps)
    borrowed = [name for name in build_abstract(construct)[1].shapes if name.startswith(_TARGET)]
    frozen = {
        name: target.tensors[name.removeprefix(_TARGET)].read().astype(np.float32)
        for name in borrowed
    }
    has_generation_config = (draft.folder / "generation_config.json").exists()
    return Student(
        config={**HFConfig.read(draft.folder / "config.json").values, OFFSET_KEY: offset},
        weights={name: tensors[name].read().astype(np.float32) for name in trained},
        assemble=partial(trainable.assemble, construct),
        constants=constants,
        dtype=FLOAT_TYPES[tensors[head_name].dtype],
        learning_rate=FINE_TUNING_RATE,
        frozen=frozen | {head_name: constants[head_name]},
        generation_config=draft.generation_config.values if has_generation_config else None,
    )


def _source(target: Checkpoint, start: str | os.PathLike[str] | None) -> Checkpoint:
    draft = gemma4_assistant.find(target, has_weights=True) if start is None else Checkpoint(start)
    if draft is None or not gemma4_assistant.is_assistant(draft):
        raise CheckpointError(
            "The method 'assistant' fine-tunes an assistant of Gemma 4, but found none at "
            f"{show(start or f'{target.name}-assistant')}. Name one as start, in method_options."
        )
    if read_scheme(draft.config):
        raise CheckpointError(f"{show(draft.name)} is quantised. Start from one that is not.")
    return draft

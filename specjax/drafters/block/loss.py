"""The blocks that a lesson is cut into, their answers, and the loss that every head shares."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import NO_TOKEN, take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.drafters.block.layout import BlockLayout
from specjax.drafters.lesson import Guesses, Lesson, Teacher

MOST_ANCHORS = 512
Scores = Float[Array, "blocks drafts tokens"]
ByDraft = Float[Array, "blocks drafts"]


@dataclass(frozen=True)
class LossRecipe:
    anchors: int | None  # in each sequence
    distil: bool  # whether it learns the target's distribution, or only the text's tokens
    l1_weight: float
    dpace: bool


def mean(values: ByDraft, weights: Array) -> Float[Array, ""]:
    return jnp.where(weights > 0, weights * values, 0).sum() / jnp.maximum(weights.sum(), 1e-6)


@dataclass(frozen=True)
class AnchorBatch:
    """Each block counts as a sequence of its own. Scores cover only `tokens`."""

    recipe: LossRecipe
    rows: Int[Array, "batch anchors"]  # of the lesson: the last of each block's context
    metadata: AttentionMetadata  # see ops/reference/anchored
    previous: Int[Array, "blocks drafts"]  # the true token before each draft, from the anchor on
    labels: Int[Array, "blocks drafts"]
    scored: Bool[Array, "blocks drafts"]
    tokens: Int[Array, "tokens"]
    target_logits: Scores

    def distance(self, logits: Scores) -> ByDraft:
        """L1, from the target's distribution."""
        return jnp.abs(jax.nn.softmax(logits) - jax.nn.softmax(self.target_logits)).sum(axis=-1)

    def fit(self, logits: Scores) -> tuple[Float[Array, ""], ByDraft]:
        """The loss, and its weights: a later draft counts only if all before it are accepted."""
        recipe, is_label = self.recipe, self.tokens == self.labels[..., None]
        wanted = jax.nn.softmax(self.target_logits) if recipe.distil else is_label
        totals = jax.nn.logsumexp(logits, axis=-1)
        losses = (totals - (wanted * logits).sum(axis=-1)) * (recipe.distil | is_label.any(axis=-1))
        if recipe.l1_weight:
            losses += recipe.l1_weight * (self.distance(logits) - losses)

        drafts = self.labels.shape[1]
        weights = jnp.exp(-jnp.arange(drafts) / (7 if drafts > 8 else 4))
        if recipe.dpace:
            chances = jnp.where(is_label, jnp.exp(logits - totals[..., None]), 0).sum(axis=-1)
            survival = jax.lax.stop_gradient(0.5 * chances + 0.5).cumprod(axis=1)
            weights = jax.lax.cumsum(survival * self.scored, axis=1, reverse=True)
        weights = weights * self.scored
        return mean(losses, weights), weights

    def by_row(self, guesses: Int[Array, "blocks drafts"], lesson: Lesson) -> Guesses:
        blank = jnp.full((*lesson.tokens.shape, guesses.shape[1]), NO_TOKEN)
        places = jnp.arange(len(self.rows))[:, None], self.rows
        return blank.at[places].set(guesses.reshape(*self.rows.shape, -1))


def draw_anchors(
    lesson: Lesson,
    teacher: Teacher,
    tokens: Int[Array, "tokens"],
    layout: BlockLayout,
    recipe: LossRecipe,
) -> AnchorBatch:
    """Anchors are drawn evenly, without replacement, where the model wrote the next token."""
    length, size = lesson.tokens.shape[1], layout.block_size
    count = min(recipe.anchors or min(max(length // size, 1), MOST_ANCHORS), length)
    key = jax.random.key(0) if lesson.key is None else lesson.key
    eligible = lesson.ahead(1).scored
    _, rows = jax.lax.top_k(jax.random.uniform(key, eligible.shape) + eligible, count)

    def along(values: Array) -> Array:
        """At each chosen row and those after it."""
        found = take(values, rows[..., None] + jnp.arange(layout.drafts + 1))
        return found.reshape(-1, *found.shape[2:])

    positions, following = along(lesson.positions), along(lesson.following)
    in_text = positions == positions[:, :1] + jnp.arange(layout.drafts + 1)
    scored = (along(lesson.scored) & in_text)[:, 1:] & along(eligible)[:, :1]
    first_rows, anchored_at = rows.reshape(-1, 1) - positions[:, :1], positions[:, 0] + 1
    metadata = AttentionMetadata.causal(
        first_rows, anchored_at, jnp.full_like(anchored_at, size), size
    )
    target_logits = teacher.logits(along(lesson.final)[:, 1:])
    return AnchorBatch(
        recipe, rows, metadata, following[:, :-1], following[:, 1:], scored, tokens, target_logits
    )

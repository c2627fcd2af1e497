"""Cuts a training batch into blocks, and defines the loss that all heads share."""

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
    anchors: int | None  # how many blocks each sequence gets
    distil: bool  # whether the labels are the target's distribution, or only the text's tokens
    l1_weight: float  # the share of the loss that is the L1 distance; the rest is cross-entropy
    dpace: bool  # whether positions are weighted by the drafter's confidence, or by a fixed decay


def mean(values: ByDraft, weights: Array) -> Float[Array, ""]:
    return jnp.where(weights > 0, weights * values, 0).sum() / jnp.maximum(weights.sum(), 1e-6)


@dataclass(frozen=True)
class AnchorBatch:
    """Blocks at sampled anchors, with their labels.

    To the kernels, each block is a sequence of its own. Logits cover only `tokens`.
    """

    recipe: LossRecipe
    rows: Int[Array, "batch anchors"]  # the lesson's row just before each anchor
    metadata: AttentionMetadata  # as ops/training/anchored.py reads it
    previous: Int[Array, "blocks drafts"]  # the true token before each draft, from the anchor on
    labels: Int[Array, "blocks drafts"]
    scored: Bool[Array, "blocks drafts"]
    tokens: Int[Array, "tokens"]
    target_logits: Scores

    def distance(self, logits: Scores) -> ByDraft:
        """Returns the L1 distance between the draft's and the target's distributions."""
        return jnp.abs(jax.nn.softmax(logits) - jax.nn.softmax(self.target_logits)).sum(axis=-1)

    def fit(self, logits: Scores) -> tuple[Float[Array, ""], ByDraft]:
        """Returns the loss, and the weight that it gives each draft.

        Later positions weigh less, since a draft is of use only if all before it are accepted.
        """
        recipe = self.recipe
        is_label = self.tokens == self.labels[..., None]
        target = jax.nn.softmax(self.target_logits) if recipe.distil else is_label
        log_totals = jax.nn.logsumexp(logits, axis=-1)
        losses = log_totals - (target * logits).sum(axis=-1)
        if not recipe.distil:
            losses *= is_label.any(axis=-1)  # a reduced vocabulary may lack the label
        if recipe.l1_weight:
            losses += recipe.l1_weight * (self.distance(logits) - losses)

        if recipe.dpace:
            probs = jnp.exp(logits - log_totals[..., None])
            label_probs = jnp.where(is_label, probs, 0).sum(axis=-1)
            survival = jax.lax.stop_gradient(0.5 * label_probs + 0.5).cumprod(axis=1)
            weights = jax.lax.cumsum(survival * self.scored, axis=1, reverse=True)
        else:
            drafts = self.labels.shape[1]
            decay_length = 7 if drafts > 8 else 4
            weights = jnp.exp(-jnp.arange(drafts) / decay_length)
        weights = weights * self.scored
        return mean(losses, weights), weights

    def by_row(self, guesses: Int[Array, "blocks drafts"], lesson: Lesson) -> Guesses:
        """Puts each block's drafts at its row of the lesson. Other rows get `NO_TOKEN`."""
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
    """Samples anchors uniformly and without replacement, among those followed by a scored token."""
    length = lesson.tokens.shape[1]
    size = layout.block_size
    default_count = min(max(length // size, 1), MOST_ANCHORS)
    count = min(recipe.anchors or default_count, length)
    key = jax.random.key(0) if lesson.key is None else lesson.key
    eligible = lesson.ahead(1).scored
    # Adding 1 ranks every eligible row above all others.
    _, rows = jax.lax.top_k(jax.random.uniform(key, eligible.shape) + eligible, count)

    def along(values: Array) -> Array:
        """Gathers `values` for each block: at the row before its anchor, and the next rows."""
        found = take(values, rows[..., None] + jnp.arange(layout.drafts + 1))
        return found.reshape(-1, *found.shape[2:])

    positions = along(lesson.positions)
    following = along(lesson.following)
    in_text = positions == positions[:, :1] + jnp.arange(layout.drafts + 1)
    scored = (along(lesson.scored) & in_text)[:, 1:] & along(eligible)[:, :1]
    text_starts = rows.reshape(-1, 1) - positions[:, :1]
    anchor_positions = positions[:, 0] + 1
    counts = jnp.full_like(anchor_positions, size)
    return AnchorBatch(
        recipe=recipe,
        rows=rows,
        metadata=AttentionMetadata.causal(text_starts, anchor_positions, counts, size),
        previous=following[:, :-1],
        labels=following[:, 1:],
        scored=scored,
        tokens=tokens,
        target_logits=teacher.logits(along(lesson.final)[:, 1:]),
    )

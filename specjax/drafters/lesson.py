"""The arguments of a drafter's loss: a training batch, and the target's frozen tables."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from specjax.core.attention_metadata import AttentionMetadata
from specjax.models.layers.embedding import capped
from specjax.models.target import States
from specjax.ops.api import Live, Logits
from specjax.ops.training.unrolled import product

NO_TEXT = -1
SAMPLED_TOKENS = 4096
# For row t, the chain that would be drafted after the token at t + 1. `NO_TOKEN` is no draft.
Guesses = Int[Array, "batch rows depth"]


class Lesson(struct.PyTreeNode):
    """A training batch of packed texts. A row is one token, with the target's hidden states.

    In the field's terms, `following` is the labels, `scored` the loss mask and `texts` the segment
    ids.
    """

    tokens: Int[Array, "batch rows"]
    following: Int[Array, "batch rows"]
    scored: Bool[Array, "batch rows"]  # whether the following token is part of an answer
    positions: Int[Array, "batch rows"]
    texts: Int[Array, "batch rows"]  # the number of each row's text, or `NO_TEXT`
    final: States
    taps: tuple[States, ...]
    key: Array | None = None  # a random key, or None on held-out text

    def ahead(self, steps: int) -> "Lesson":
        """Replaces each row by the one `steps` later. Rows past their text's end are not scored."""
        later = jax.tree.map(lambda rows: jnp.roll(rows, -steps, axis=1), self.replace(key=None))
        same_text = (later.texts == self.texts) & (later.positions == self.positions + steps)
        return later.replace(scored=later.scored & same_text, key=self.key)

    def mean(self, values: Float[Array, "batch rows"]) -> Float[Array, ""]:
        """Averages `values` over the scored rows."""
        return jnp.where(self.scored, values, 0).sum() / jnp.maximum(self.scored.sum(), 1)

    def attention_metadata(self, step: int) -> AttentionMetadata:
        """Describes the pass that drafts `step` tokens beyond each row.

        The kernels of ops/training/unrolled.py read it. Their KV cache has no pages.
        """
        batch, length = self.texts.shape
        rows = jnp.arange(length)
        zeros = jnp.zeros(batch, jnp.int32)
        same_text = self.texts[:, :, None] == self.texts[:, None]
        return AttentionMetadata(
            page_table=zeros[:, None],
            prefix_lengths=zeros,
            positions=self.positions + step,
            mask=same_text & (rows[:, None] >= rows),
            live=self.texts != NO_TEXT,
        )


class Teacher(struct.PyTreeNode):
    """The target's frozen embedding and LM head, which a loss uses in place of the target.

    Unlike the target's kernels, its methods can be differentiated.
    """

    embedding: Float[Array, "vocab embed"]
    head: Float[Array, "tokens embed"]
    counts: Float[Array, "vocab"]  # of each token in the corpus
    logit_cap: float | None = struct.field(pytree_node=False, default=None)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        return self.embedding[tokens].astype(jnp.float32)

    def logits(self, final: States, live: Live | None = None) -> Logits:
        return capped(product(final, self.head, self.head.dtype), self.logit_cap)

    def narrowed(
        self, lesson: Lesson, tokens: Int[ArrayLike, "tokens"] | None = None
    ) -> tuple["Teacher", Int[Array, "tokens"]]:
        """Returns a teacher whose head scores only `tokens`, and the token of each column.

        In training the head is cut further, as in a sampled softmax: to the lesson's own tokens,
        and others that are sampled by frequency. The drafter's and the target's distributions are
        narrowed alike, so the loss is still least where they are equal.
        """
        kept = jnp.arange(len(self.head)) if tokens is None else jnp.asarray(tokens)
        if lesson.key is not None and len(kept) > SAMPLED_TOKENS:
            log_weights = jnp.log1p(self.counts).at[lesson.following].add(100)[kept]
            noise = jax.random.gumbel(jax.random.fold_in(lesson.key, 1), kept.shape)
            _, sampled = jax.lax.top_k(log_weights + noise, SAMPLED_TOKENS)
            kept = kept[sampled]
        return self.replace(head=self.head[kept]), kept

    def cross_entropy(self, logits: Logits, lesson: Lesson, ahead: int) -> Float[Array, ""]:
        """Returns the mean cross-entropy with the target's distribution `ahead` rows later."""
        # The shift follows the softmax, so that the compiler shares one softmax between depths.
        target = jnp.roll(jax.nn.softmax(self.logits(lesson.final)), -ahead, axis=1)
        losses = jax.nn.logsumexp(logits, axis=-1) - (target * logits).sum(axis=-1)
        return lesson.ahead(ahead).mean(losses)

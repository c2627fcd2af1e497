"""What a drafter's loss is given."""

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
# After row t, the drafts that would follow the token at t + 1; `NO_TOKEN` if it made none.
Guesses = Int[Array, "batch rows depth"]


class Lesson(struct.PyTreeNode):
    """Texts packed side by side. A row is a token that the target read, with its states."""

    tokens: Int[Array, "batch rows"]
    following: Int[Array, "batch rows"]
    scored: Bool[Array, "batch rows"]  # whether the following token is the model's to write
    positions: Int[Array, "batch rows"]
    texts: Int[Array, "batch rows"]  # the number of each row's text, or `NO_TEXT`
    final: States
    taps: tuple[States, ...]
    key: Array | None = None  # for noise; there is none on held-out text

    def ahead(self, steps: int) -> "Lesson":
        """Each row gives way to the one `steps` later. Past its text's end, it is not scored."""
        later = jax.tree.map(lambda rows: jnp.roll(rows, -steps, axis=1), self.replace(key=None))
        inside = (later.texts == self.texts) & (later.positions == self.positions + steps)
        return later.replace(scored=later.scored & inside, key=self.key)

    def mean(self, values: Float[Array, "batch rows"]) -> Float[Array, ""]:
        """Over the scored rows."""
        return jnp.where(self.scored, values, 0).sum() / jnp.maximum(self.scored.sum(), 1)

    def attention_metadata(self, step: int) -> AttentionMetadata:
        """For the pass that drafts `step` tokens beyond each row (see ops/reference/unrolled)."""
        rows, unpaged = jnp.arange(self.texts.shape[1]), jnp.zeros(len(self.texts), jnp.int32)
        mask = (self.texts[:, :, None] == self.texts[:, None]) & (rows[:, None] >= rows)
        return AttentionMetadata(
            unpaged[:, None], unpaged, self.positions + step, mask, self.texts != NO_TEXT
        )


class Teacher(struct.PyTreeNode):
    """The target's embedding and head, frozen. It is lent as the target is, and has gradients."""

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
        """With only the head's rows for `tokens`, and the token of each row.

        In training it keeps a sample: the lesson's own tokens, and others by their frequency. Both
        distributions are narrowed alike, so the loss is still least where they are equal.
        """
        kept = jnp.arange(len(self.head)) if tokens is None else jnp.asarray(tokens)
        if lesson.key is not None and len(kept) > SAMPLED_TOKENS:
            weights = jnp.log1p(self.counts).at[lesson.following].add(100)[kept]
            drawn = weights + jax.random.gumbel(jax.random.fold_in(lesson.key, 1), kept.shape)
            kept = kept[jax.lax.top_k(drawn, SAMPLED_TOKENS)[1]]
        return self.replace(head=self.head[kept]), kept

    def cross_entropy(self, logits: Logits, lesson: Lesson, ahead: int) -> Float[Array, ""]:
        """Against the target's distribution `ahead` rows later, where that is scored."""
        # Shifted last, so that the compiler shares the softmax between all depths.
        wanted = jnp.roll(jax.nn.softmax(self.logits(lesson.final)), -ahead, axis=1)
        losses = jax.nn.logsumexp(logits, axis=-1) - (wanted * logits).sum(axis=-1)
        return lesson.ahead(ahead).mean(losses)

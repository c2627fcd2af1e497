"""A drafter of your own: Medusa's heads (Cai et al. 2024, arXiv 2401.10774).

Head k predicts the k-th token after the root from the target's last hidden state. From this folder:

    specjax train --model MODEL --method medusa:Medusa --out trained --max-minutes 10
    specjax bench --model MODEL --drafters medusa:Medusa@trained
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

import specjax
from specjax.drafters import (
    DraftContext,
    Lesson,
    Observation,
    Proposal,
    Teacher,
    Tree,
    grow,
)


class Medusa(specjax.Drafter):
    lookahead = 0  # only the latest hidden state is needed, so prefix caching stays on

    def __init__(self, width: int, heads: int) -> None:
        # With zero weights, each head starts out with the target's own prediction.
        self.heads = nnx.List(
            nnx.Linear(width, width, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
            for _ in range(heads)
        )

    @classmethod
    def for_target(cls, target: Any, heads: int = 3) -> Self:
        return cls(target.hidden_size, heads)

    def ahead(self, state: jax.Array, depth: int) -> jax.Array:
        """Applies the head for `depth`. The last head serves all greater depths."""
        return state + jax.nn.silu(self.heads[min(depth, len(self.heads) - 1)](state))

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[jax.Array, jax.Array]:
        logits = [teacher.logits(self.ahead(lesson.final, k)) for k in range(len(self.heads))]
        losses = [teacher.cross_entropy(each, lesson, k + 1) for k, each in enumerate(logits)]
        return sum(losses), jnp.stack([each.argmax(axis=-1) for each in logits], axis=-1)

    def default_shapes(self) -> tuple[Any, ...]:
        return tuple(self.dynamic_shape(specjax.DynamicTree(nodes)) for nodes in (3, 7))

    def init_state(self, capacity: Any) -> jax.Array:
        return jnp.zeros((capacity.seats, self.heads[0].in_features))

    def observe(self, states: jax.Array, seen: Observation, context: DraftContext) -> jax.Array:
        """Keeps the target's latest hidden state for each sequence, at its seat."""
        seats = context.sequences.seats
        earlier = jnp.where(jnp.reshape(seen.begins, (-1, 1)), 0, states[seats])
        latest = seen.final[jnp.arange(len(seats)), seen.count - 1]
        return states.at[seats].set(jnp.where(seen.count[:, None] > 0, latest, earlier))

    def propose(self, states: jax.Array, context: DraftContext) -> tuple[Proposal, jax.Array]:
        state = states[context.sequences.seats][:, None]

        def next_logits(depth: int, tree: Tree, level: range) -> tuple[int, jax.Array]:
            logits = context.target.logits(self.ahead(state, depth), tree.live[:, :1])
            return depth + 1, logits.repeat(len(level), axis=1)

        _, proposal = grow(context, next_logits, 0)
        return proposal, states

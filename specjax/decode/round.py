"""The two steps that an engine compiles. Neither asks which drafter, target or platform it has."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.arrays import take
from specjax.core.platform import Logits, Sampler
from specjax.core.sequences import Sequences
from specjax.core.shape import TreeShape
from specjax.core.span import Span
from specjax.decode import guard
from specjax.decode.acceptance import Rule, match
from specjax.drafters.protocol import DraftContext, Drafter, Observation
from specjax.models.target import Capacity, Target


class Models(NamedTuple):
    target: Target
    drafter: Drafter


class State(NamedTuple):
    """What outlives a step. It is donated, and updated in place."""

    cache: Any
    drafter: Any


class Outcome(NamedTuple):
    tokens: Int[Array, "batch path"]  # the accepted drafts, the target's own token, then filler
    accepted: Int[Array, "batch"]
    drafted: Int[Array, "batch"]
    path: Int[Array, "batch path"]  # the node whose logits gave each token
    logits: Logits


@dataclass(frozen=True)
class Method:
    """The static choices of an engine."""

    shape: TreeShape
    rule: Rule
    sampler: Sampler

    def lend(self, target: Target, cache: Any, sequences: Sequences) -> DraftContext:
        return DraftContext(sequences, self.shape, target, cache, self.sampler, self.rule is match)


def initial_state(models: Models, capacity: Capacity) -> State:
    return State(models.target.empty_cache(capacity), models.drafter.init_state(capacity))


def prefill(
    method: Method,
    rows: int,
    models: Models,
    state: State,
    sequences: Sequences,
    start: Int[Array, "batch"],
) -> State:
    """Caches up to `rows` tokens from `start`. The last token is left to be the first root."""
    target, drafter = models
    tokens = sequences.read(start, rows)
    count = jnp.minimum(sequences.root_positions - start, rows)
    span = Span.causal(sequences.page_table, start, count, rows)
    final, taps, cache = target(target.embed(tokens), span, state.cache, drafter.taps())
    seen, context = (
        Observation(tokens, start, count, final, taps),
        method.lend(target, cache, sequences),
    )
    return State(cache, guard.observe(drafter, state.drafter, seen, context))


def decode_round(
    method: Method, models: Models, state: State, sequences: Sequences
) -> tuple[State, Sequences, Outcome]:
    """Proposes a tree, runs the target on it once, accepts a path and commits it."""
    target, drafter = models
    proposal, drafter_state = guard.propose(
        drafter, state.drafter, method.lend(target, state.cache, sequences)
    )
    tree = proposal.tree

    span = tree.span(sequences)
    final, taps, cache = target(target.embed(tree.tokens), span, state.cache, drafter.taps())
    logits = target.logits(final, span.live)
    node, token = method.rule(logits, proposal, sequences, method.sampler)

    path, accepted = tree.path_to(node, method.shape.depth + 1), take(tree.depths, node)
    cache = target.commit(cache, span, path)
    kept, final, taps = jax.tree.map(lambda rows: take(rows, path), (tree.tokens, final, taps))
    count = (accepted + 1) * sequences.active
    is_draft = jnp.arange(path.shape[1]) < accepted[:, None]
    emitted = jnp.where(is_draft, jnp.roll(kept, -1, axis=1), token[:, None])
    seen = Observation(kept, sequences.root_positions, count, final, taps)
    sequences = sequences.extend(emitted, count)

    drafter_state = guard.observe(
        drafter, drafter_state, seen, method.lend(target, cache, sequences)
    )
    outcome = Outcome(emitted, accepted, tree.count - 1, path, logits)
    return State(cache, drafter_state), sequences, outcome

"""The steps that an engine compiles. None asks which drafter, target or platform it has."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape
from specjax.decode import trimming
from specjax.decode.acceptance import AcceptResult, Rule, match
from specjax.decode.suspension import HiddenStateBuffer
from specjax.drafters import guard
from specjax.drafters.protocol import (
    Checked,
    DraftContext,
    Drafter,
    Observation,
    Proposal,
)
from specjax.models.target import Capacity, ImageEmbeddings, States, Target
from specjax.ops.api import Logits, Sampler


class Models(NamedTuple):
    target: Target
    drafter: Drafter


class State(NamedTuple):
    """What outlives a step. It is donated, and updated in place."""

    cache: Any
    drafter: Any
    record: trimming.Record
    backlog: Any  # the state of the drafter's stand-in


class RoundOutput(NamedTuple):
    tokens: Int[Array, "batch path"]  # the accepted drafts, the target's own token, then filler
    accepted: Int[Array, "batch"]
    drafted: Int[Array, "batch"]
    path: Int[Array, "batch path"]  # the node whose logits gave each token
    logits: Logits


class Scored(NamedTuple):
    """A tree that the target has read."""

    tree: Tree
    metadata: AttentionMetadata
    final: States
    taps: tuple[States, ...]
    logits: Logits


@dataclass(frozen=True)
class RoundConfig:
    """The static choices of a round."""

    shape: Shape
    rule: Rule
    sampler: Sampler
    trims: bool = False

    def draft_context(self, models: Models, state: State, sequences: Sequences) -> DraftContext:
        lent = sequences, self.shape, models.target, state.cache, self.sampler
        least_chance = trimming.LEAST_CHANCE * self.trims
        return DraftContext(*lent, shares_noise=self.rule is match, least_chance=least_chance)


def initial_state(models: Models, capacity: Capacity) -> State:
    target, drafter = models
    own, backlog = (
        each.init_state(capacity) for each in (drafter, HiddenStateBuffer(drafter, target))
    )
    return State(target.empty_cache(capacity), own, trimming.Record.empty(), backlog)


def prefill(
    method: RoundConfig,
    rows: int,
    models: Models,
    state: State,
    sequences: Sequences,
    start: Int[Array, "batch"],
    begins: Bool[Array, "batch"],
    pictured: ImageEmbeddings | None = None,
) -> State:
    """Caches up to `rows` tokens from `start`. The last token is left to be the first root."""
    target, drafter = models
    tokens = sequences.read(start, rows)
    count = jnp.minimum(sequences.root_positions - start, rows)
    metadata = sequences.attention_metadata(start, count, rows)
    final, taps, cache = target(tokens, metadata, state.cache, drafter.taps(), pictured)
    cache = target.commit(cache, metadata, None)
    seen = Observation(tokens, start, count, final, taps, checked=None, begins=begins)
    return observe(method, models, state._replace(cache=cache), sequences, seen)


def decode_round(
    method: RoundConfig,
    models: Models,
    state: State,
    sequences: Sequences,
    costs: trimming.Costs | None,
) -> tuple[State, Sequences, RoundOutput]:
    state, proposal = propose(method, models, state, sequences)
    state, sequences, outcome, seen = verify(method, models, state, sequences, proposal, costs)
    return observe(method, models, state, sequences, seen), sequences, outcome


def propose(
    method: RoundConfig, models: Models, state: State, sequences: Sequences
) -> tuple[State, Proposal]:
    context = method.draft_context(models, state, sequences)
    proposal, drafter_state = guard.propose(models.drafter, state.drafter, context)
    if method.rule is match:
        proposal = proposal._replace(probabilities=None)
    return state._replace(drafter=drafter_state), proposal


def verify(
    method: RoundConfig,
    models: Models,
    state: State,
    sequences: Sequences,
    proposal: Proposal,
    costs: trimming.Costs | None,
) -> tuple[State, Sequences, RoundOutput, Observation]:
    """Runs the target on the tree once, accepts a path and commits it. `costs` trims the tree."""
    record = state.record
    tree = proposal.tree if costs is None else trimming.trim(proposal, record, costs, sequences)
    state, scored = score(models, state, sequences, tree)
    checked = Proposal(tree, proposal.probabilities)
    verdict = method.rule(scored.logits, checked, sequences, method.sampler)
    state, longer, outcome, seen = commit(method, models, state, sequences, scored, verdict)
    if costs is not None:
        record = trimming.learn(record, proposal, sequences, outcome.tokens, seen.count)
    return state._replace(record=record), longer, outcome, seen


def score(models: Models, state: State, sequences: Sequences, tree: Tree) -> tuple[State, Scored]:
    target, metadata = models.target, tree.attention_metadata(sequences)
    final, taps, cache = target(tree.tokens, metadata, state.cache, models.drafter.taps())
    logits = target.logits(final, metadata.live)
    return state._replace(cache=cache), Scored(tree, metadata, final, taps, logits)


def commit(
    method: RoundConfig,
    models: Models,
    state: State,
    sequences: Sequences,
    scored: Scored,
    verdict: AcceptResult,
) -> tuple[State, Sequences, RoundOutput, Observation]:
    (tree, metadata, final, taps, logits), (node, token) = scored, verdict
    path, accepted = tree.path_to(node, method.shape.depth + 1), take(tree.depths, node)
    cache = models.target.commit(state.cache, metadata, path)
    kept, final, taps = jax.tree.map(lambda rows: take(rows, path), (tree.tokens, final, taps))
    count = (accepted + 1) * sequences.active
    is_draft = jnp.arange(path.shape[1]) < accepted[:, None]
    emitted = jnp.where(is_draft, jnp.roll(kept, -1, axis=1), token[:, None])

    seen = Observation(
        kept, sequences.root_positions, count, final, taps, Checked(tree, logits, path)
    )
    outcome = RoundOutput(emitted, accepted, tree.count - 1, path, logits)
    return state._replace(cache=cache), sequences.extend(emitted, count), outcome, seen


def observe(
    method: RoundConfig, models: Models, state: State, sequences: Sequences, seen: Observation
) -> State:
    context = method.draft_context(models, state, sequences)
    return state._replace(drafter=guard.observe(models.drafter, state.drafter, seen, context))


def resume(
    method: RoundConfig,
    models: Models,
    state: State,
    sequences: Sequences,
    missed: Int[Array, "batch"],
) -> State:
    """Shows the drafter the latest of the tokens that it `missed` while it was suspended."""
    seen = HiddenStateBuffer(models.drafter, models.target).recall(state.backlog, sequences, missed)
    return observe(method, models, state, sequences, seen)

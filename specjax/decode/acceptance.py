"""Acceptance rules. Each emits tokens with exactly the target's distribution."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import (
    MASKED,
    NO_TOKEN,
    all_finite,
    any_true,
    first_true,
    take,
    to_probabilities,
)
from specjax.core.noise import Stream, make_keys, uniform
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.drafters.protocol import Proposal
from specjax.ops.api import Logits, Sampler

Distribution = Float[Array, "batch vocab"]


class AcceptResult(NamedTuple):
    node: Int[Array, "batch"]  # the last accepted node; 0 if no draft was accepted
    token: Int[Array, "batch"]  # the target's token after it; NO_TOKEN if its logits are not finite


Rule = Callable[[Logits, Proposal, Sequences, Sampler], AcceptResult]


def match(
    logits: Logits, proposal: Proposal, sequences: Sequences, sampler: Sampler
) -> AcceptResult:
    """Samples the target at each node, and descends while the sample is a child.

    The noise depends on the position alone, so the tokens are those of plain decoding.
    """
    tree = proposal.tree
    nodes = jnp.arange(tree.size)
    positions = sequences.lengths[:, None] + tree.depths
    keys = make_keys(sequences.sampling.seed, Stream.TARGET, positions)
    samples = sampler.sample(logits, tree, sequences, keys)

    hit = tree.live & (nodes > 0) & (tree.tokens == take(samples, tree.parents))
    elder_sibling = (tree.parents[:, :, None] == tree.parents[:, None]) & (nodes < nodes[:, None])
    first_hit = hit & ~any_true(elder_sibling & hit[:, None])
    reached = ~any_true(tree.ancestors & (~first_hit & (nodes > 0))[:, None])
    node = jnp.max(jnp.where(reached, nodes, 0), axis=-1)
    return AcceptResult(node, take(samples, node))


def rejection(
    logits: Logits, proposal: Proposal, sequences: Sequences, sampler: Sampler
) -> AcceptResult:
    """Rejection sampling (Leviathan et al. 2023), applied to a node's children in turn."""
    tree = proposal.tree
    drafts = proposal.probabilities
    if drafts is None:  # for drafts that were not sampled, the two rules are the same
        return match(logits, proposal, sequences, sampler)
    targets = _target_probabilities(logits, tree, sequences, sampler)
    finite = all_finite(logits)
    uniforms = _uniforms(sequences, tree.size)
    # The last accepted node, and what is left of its target and draft distributions.
    Walk = tuple[Array, Distribution, Distribution]

    def test_child(child: Array, walk: Walk) -> Walk:
        node, target, draft = walk
        token = tree.tokens[:, child]
        is_token = jnp.arange(target.shape[-1]) == token[:, None]
        # Once the draft distribution is used up, a further child is a fixed choice.
        drawn_from = jnp.where(take(draft, token)[:, None] > 0, draft, is_token)
        tested = tree.live[:, child] & (tree.parents[:, child] == node) & take(finite, node)
        accepted = tested & (uniforms[:, child] * take(drawn_from, token) < take(target, token))

        def choose(if_accepted: Array, if_rejected: Array, otherwise: Array) -> Array:
            kept = jnp.where(tested[:, None], if_rejected, otherwise)
            return jnp.where(accepted[:, None], if_accepted, kept)

        return (
            jnp.where(accepted, child, node),
            choose(targets[:, child], _normalise(target - drawn_from, target), target),
            choose(drafts[:, child], _normalise(draft * ~is_token, 0 * draft), draft),
        )

    start = jnp.zeros_like(tree.count), targets[:, 0], drafts[:, 0]
    node, residual, _ = jax.lax.fori_loop(
        1, tree.size, test_child, start, unroll=sampler.unrolls_loops
    )
    token = _draw(residual, sequences, sampler)
    return AcceptResult(node, jnp.where(take(finite, node), token, NO_TOKEN))


def block(
    logits: Logits, proposal: Proposal, sequences: Sequences, sampler: Sampler
) -> AcceptResult:
    """Block verification of a chain (Sun et al. 2024, arXiv 2403.10444)."""
    tree = proposal.tree
    drafts = proposal.probabilities
    if drafts is None:  # drafts that were not sampled gain nothing from this rule
        return match(logits, proposal, sequences, sampler)
    nodes = jnp.arange(tree.size)
    finite = all_finite(logits)
    chain = tree.cut_at(tree.parents != nodes - 1)
    last = jnp.minimum(chain.count - 1, first_true(~finite))
    targets = _target_probabilities(logits, tree, sequences, sampler)
    drafts = jnp.where((nodes < last[:, None])[..., None], drafts, 0)

    survival = [jnp.ones(len(last))]
    for parent in range(tree.size - 1):
        token = tree.tokens[:, parent + 1]
        mass = survival[-1] * take(targets[:, parent], token)
        drawn = take(drafts[:, parent], token)
        survival.append(jnp.where(mass < drawn, mass / drawn, mass > 0))
    weights = jnp.stack(survival, axis=1)

    # The last node has no draft to subtract, so its probability of passing is its weight.
    residuals = jnp.maximum(weights[..., None] * targets - drafts, 0)
    spare = residuals.sum(axis=-1)
    passed = _uniforms(sequences, tree.size) * (spare + (1 - weights)) <= spare
    node = jnp.max(jnp.where(passed & (nodes <= last[:, None]), nodes, 0), axis=-1)
    token = _draw(_normalise(take(residuals, node), take(targets, node)), sequences, sampler)
    return AcceptResult(node, jnp.where(take(finite, node), token, NO_TOKEN))


RULES: dict[str, Rule] = {"match": match, "rejection": rejection, "block": block}


def _target_probabilities(
    logits: Logits, tree: Tree, sequences: Sequences, sampler: Sampler
) -> Logits:
    return to_probabilities(sampler.score(logits, tree, sequences), sequences.sampling.temperature)


def _uniforms(sequences: Sequences, count: int) -> Float[Array, "batch count"]:
    """The noise is fresh in each round, since no two rounds of a sequence start at one length."""
    keys = make_keys(sequences.sampling.seed, Stream.ACCEPT, sequences.lengths[:, None])
    return uniform(keys[:, 0], count)


def _normalise(weights: Distribution, if_empty: Distribution) -> Distribution:
    weights = jnp.maximum(weights, 0)
    total = weights.sum(axis=-1, keepdims=True)
    return jnp.where(total > 0, weights / total, if_empty)


def _draw(
    distribution: Distribution, sequences: Sequences, sampler: Sampler
) -> Int[Array, "batch"]:
    keys = make_keys(sequences.sampling.seed, Stream.CORRECT, sequences.lengths[:, None])
    scores = jnp.where(distribution > 0, jnp.log(distribution), MASKED)
    live = sequences.active[:, None]
    temperature = sequences.sampling.temperature
    return sampler.pick(scores[:, None], live, temperature, keys, 1).tokens[:, 0, 0]

"""The built-in rules. Each emits tokens with exactly the target's distribution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.core.arrays import any_true, take
from specjax.core.noise import Stream, make_keys
from specjax.rules.protocol import AcceptResult, Distribution, Rule, RuleContext


class Match(Rule):
    """Samples the target at each node, and descends while the sample is a child.

    The noise depends on the position alone, so the tokens are those of plain decoding.
    """

    name = "match"
    lossless = True
    reproduces_plain = True

    def accept(self, context: RuleContext) -> AcceptResult:
        tree = context.tree
        sequences = context.sequences
        nodes = jnp.arange(tree.size)
        positions = sequences.lengths[:, None] + tree.depths
        keys = make_keys(sequences.sampling.seed, Stream.TARGET, positions)
        samples = context.sampler.sample(context.logits, tree, sequences, keys)

        hit = tree.live & (nodes > 0) & (tree.tokens == take(samples, tree.parents))
        is_sibling = tree.parents[:, :, None] == tree.parents[:, None]
        elder_sibling = is_sibling & (nodes < nodes[:, None])
        first_hit = hit & ~any_true(elder_sibling & hit[:, None])
        reached = ~any_true(tree.ancestors & (~first_hit & (nodes > 0))[:, None])
        node = jnp.max(jnp.where(reached, nodes, 0), axis=-1)
        return AcceptResult(node, take(samples, node))


class Rejection(Rule):
    """Rejection sampling (Leviathan et al. 2023), applied to a node's children in turn."""

    name = "rejection"
    lossless = True
    reads_probabilities = True
    needs_every_rank = True

    def accept(self, context: RuleContext) -> AcceptResult:
        tree = context.tree
        drafts = context.draft_probabilities
        if drafts is None:  # for drafts that were not sampled, the two rules are the same
            return Match().accept(context)
        targets = context.target_probabilities
        uniforms = context.uniforms()
        # The last accepted node, and what is left of its target and draft distributions.
        Walk = tuple[Array, Distribution, Distribution]

        def test_child(child: Array, walk: Walk) -> Walk:
            node, target, draft = walk
            token = tree.tokens[:, child]
            is_token = jnp.arange(target.shape[-1]) == token[:, None]
            # Once the draft distribution is used up, a further child is a fixed choice.
            drawn_from = jnp.where(take(draft, token)[:, None] > 0, draft, is_token)
            tested = tree.live[:, child] & (tree.parents[:, child] == node)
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
            1, tree.size, test_child, start, unroll=context.sampler.unrolls_loops
        )
        return AcceptResult(node, context.draw(residual))


class Block(Rule):
    """Block verification of a chain (Sun et al. 2024, arXiv 2403.10444)."""

    name = "block"
    lossless = True
    reads_probabilities = True
    chains_only = True

    def accept(self, context: RuleContext) -> AcceptResult:
        tree = context.tree
        drafts = context.draft_probabilities
        if drafts is None:  # drafts that were not sampled gain nothing from this rule
            return Match().accept(context)
        nodes = jnp.arange(tree.size)
        last = tree.count - 1
        targets = context.target_probabilities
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
        passed = context.uniforms() * (spare + (1 - weights)) <= spare
        node = jnp.max(jnp.where(passed & (nodes <= last[:, None]), nodes, 0), axis=-1)
        residual = _normalise(take(residuals, node), take(targets, node))
        return AcceptResult(node, context.draw(residual))


def _normalise(weights: Distribution, if_empty: Distribution) -> Distribution:
    weights = jnp.maximum(weights, 0)
    total = weights.sum(axis=-1, keepdims=True)
    return jnp.where(total > 0, weights / total, if_empty)

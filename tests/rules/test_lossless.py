"""The rules on distributions small enough to work out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core.arrays import NO_TOKEN
from specjax.ops.cpu import sampler
from specjax.rules import RuleContext, guard
from specjax.rules.registry import RULES
from tests.support.passes import make_sequences, make_tree
from tests.support.sampling import fit

TRIALS = 20_000
TARGET, DRAFT = (0.5, 0.3, 0.2), (0.2, 0.2, 0.6)
RANDOM = np.random.default_rng


@pytest.fixture(scope="module")
def sequences():
    return make_sequences([[0]] * TRIALS, context=4, temperature=1)


def verify(rule, sequences, parents, drafts, target, draft=None):
    """Each trial's accepted count and first token, when no distribution depends on the context."""

    def everywhere(chances):
        return jnp.broadcast_to(jnp.array(chances), (TRIALS, len(parents), len(chances)))

    tokens = np.pad(np.broadcast_to(drafts, (TRIALS, len(parents) - 1)), ((0, 0), (1, 0)))
    tree = make_tree(tokens, parents, TRIALS)

    @jax.jit
    def run(tree, logits, sequences, drafts):
        return guard.accept(RULES[rule], RuleContext(tree, logits, sequences, sampler, drafts))

    node, token = run(tree, jnp.log(everywhere(target)), sequences, draft and everywhere(draft))
    first_node = tree.path_to(node, 2)[:, 1]
    trials = np.arange(TRIALS)
    return np.asarray(tree.depths)[trials, node], np.where(node, tokens[trials, first_node], token)


def test_rejection_accepts_the_overlap_and_corrects_from_the_residual(sequences):
    drafts = RANDOM(0).choice(3, (TRIALS, 1), p=DRAFT)
    accepted, first = verify("rejection", sequences, (0, 0), drafts, TARGET, DRAFT)
    assert fit(accepted, (0.4, 0.6)) > 1e-3
    assert fit(first[accepted == 0], (0.75, 0.25, 0)) > 1e-3
    assert fit(first, TARGET) > 1e-3


def test_rejection_tries_children_drawn_without_replacement(sequences):
    drafts = np.argsort(-np.log(DRAFT) - RANDOM(0).gumbel(size=(TRIALS, 3)))[:, :2]
    accepted, first = verify("rejection", sequences, (0, 0, 0), drafts, TARGET, DRAFT)
    assert fit(accepted, (0.1, 0.9)) > 1e-3
    assert fit(first, TARGET) > 1e-3


@pytest.mark.parametrize("rule", ["match", "rejection"])
def test_fixed_children_are_accepted_with_their_target_mass(rule, sequences):
    accepted, first = verify(rule, sequences, (0, 0, 0, 0), (2, 0, 2), TARGET)
    assert fit(accepted, (0.3, 0.7)) > 1e-3
    assert fit(first, TARGET) > 1e-3


@pytest.mark.parametrize(("rule", "mean"), [("rejection", 10 / 9), ("block", 11 / 9)])
def test_block_verification_accepts_more(rule, mean, sequences):
    target, draft = (1 / 3, 2 / 3), (2 / 3, 1 / 3)
    drafts = RANDOM(0).choice(2, (TRIALS, 2), p=draft)
    accepted, first = verify(rule, sequences, (0, 0, 1), drafts, target, draft)
    assert accepted.mean() == pytest.approx(mean, abs=0.02)
    assert fit(first, target) > 1e-3


@pytest.mark.parametrize("rule", RULES)
def test_logits_that_are_not_finite_accept_nothing(rule, sequences):
    accepted, first = verify(rule, sequences, (0, 0, 1), (0, 0), (np.nan, 0.5, 0.5), DRAFT)
    assert set(zip(accepted, first, strict=True)) == {(0, NO_TOKEN)}

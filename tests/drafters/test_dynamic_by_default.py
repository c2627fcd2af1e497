"""A user's drafter that defines only `propose`, when a dynamic tree is asked for."""

import jax.numpy as jnp
import pytest

import specjax
from specjax.drafters import grow
from tests.support.checkpoints import VOCAB
from tests.support.drafters import Fills

pytestmark = pytest.mark.usefixtures("few_programs")


class Grows(specjax.Drafter):
    def propose(self, state, context):
        def next_logits(carry, tree, level):
            distances = jnp.arange(VOCAB) - 1 - tree.tokens[:, level.start :, None]
            return carry, -1.0 * (distances % VOCAB)

        return grow(context, next_logits, None)[1], state


class ReadsParents(Fills):
    def propose(self, state, context):
        assert context.shape.parents
        return super().propose(state, context)


def first_round(tiny, drafter):
    engine = specjax.Engine(tiny, drafter=drafter, tree="dynamic:4", max_num_seqs=1)
    return engine.generate([1, 20], max_new_tokens=1, trace=True).trace[0]


def test_one_that_grows_gets_its_likeliest_nodes(tiny):
    traced = first_round(tiny, Grows())
    # The best child has the probability 0.632, and the second 0.233.
    assert sorted(traced.confidences[1:]) == pytest.approx([0.233, 0.253, 0.4, 0.632], abs=1e-3)
    assert sorted(traced.tokens[1:]) == [21, 22, 22, 23]


@pytest.mark.parametrize("drafter", [Fills(), ReadsParents()], ids=lambda each: each.name)
def test_one_that_fills_static_shapes_is_told_so(tiny, drafter):
    with pytest.raises(specjax.SpecjaxError, match="Give a static tree"):
        first_round(tiny, drafter)


def test_joined_with_another_it_drafts_a_chain(tiny):
    traced = first_round(tiny, [ReadsParents(), "ngram"])
    assert (traced.tokens[1:], traced.parents[1:]) == ([7] * 4, [0, 1, 2, 3])

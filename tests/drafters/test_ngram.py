import functools

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.core.tree_shape import TreeShape
from specjax.drafters import DraftContext
from specjax.drafters.ngram import NgramDrafter
from specjax.engine.policy.tree_notation import parse_tree
from tests.support.passes import make_sequences

CHAIN = TreeShape.chain(4)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _propose(sequences, shape, shortest, longest):
    context = DraftContext(sequences, shape, None, None, None, True)
    return NgramDrafter(shortest, longest).propose(None, context)[0].tree


def drafts(history, shape=CHAIN, shortest=2, longest=5):
    tree = _propose(make_sequences([history]), shape, shortest, longest)
    return tree.tokens[0, 1 : int(tree.count[0])].tolist()


def next_by_search(history, text, shortest, longest):
    for size in range(min(longest, len(text)), shortest - 1, -1):
        for place in range(len(history) - 1, size - 1, -1):
            if history[place - size : place] == text[-size:]:
                return history[place]
    return None


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([1, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2, 8]),  # the latest match, continued past its end
        ([5, 1, 2, 7, 1, 2, 8, 5, 1, 2], [7, 1, 2, 8]),  # the longest before the latest
        ([4, 4, 4], [4, 4, 4, 4]),
        ([1, 2, 3, 2], []),
        ([0], []),  # padding is zeros, and must not match
        ([0, 0], []),
    ],
)
def test_examples(history, expected):
    assert drafts(history) == expected


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=50), st.sampled_from([(1, 3), (2, 5), (3, 3)])
)
def test_the_first_draft_is_that_of_a_plain_search(history, bounds):
    expected = next_by_search(history, history, *bounds)
    assert drafts(history, CHAIN, *bounds)[:1] == ([] if expected is None else [expected])


def test_siblings_follow_other_matches():
    history = [1, 2, 7, 5, 1, 2, 8, 6, 1, 2, 8, 6, 9, 1, 2]
    assert drafts(history, parse_tree({0: [1, 2], 1: [3], 2: [4]})) == [8, 7, 6, 5]

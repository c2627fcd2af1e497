"""Tree growth and merging, against exhaustive search on a bigram model."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core.tree_shape import GrownShape
from specjax.drafters import DraftContext, Proposal
from specjax.drafters.composite import _unite
from specjax.drafters.growth.best_first import grow_best_first
from specjax.drafters.growth.levels import grow_by_levels
from specjax.engine.policy.tree_notation import parse_tree
from specjax.ops.api import Picks
from tests.support.drafters import paths_of
from tests.support.passes import make_sequences, make_tree

VOCAB = 5
BIGRAMS = np.random.default_rng(3).dirichlet([0.4] * VOCAB, VOCAB).astype(np.float32)


def best_first(context):
    def expand(note, token):
        tokens = jnp.broadcast_to(jnp.arange(VOCAB), (len(token), VOCAB))
        return note, Picks(tokens, jnp.array(BIGRAMS)[token])

    return grow_best_first(context, expand, ())


def by_levels(context):
    def expand(carry, tree, level, fanout):
        chances, tokens = jax.lax.top_k(jnp.array(BIGRAMS)[tree.tokens[:, level.start :]], fanout)
        return carry, Picks(tokens, chances)

    return grow_by_levels(context, expand, None)[1]


def rows_of(proposal):
    tree = proposal.tree
    arrays = map(np.asarray, (tree.tokens, tree.parents, tree.count, proposal.confidences))
    return [paths_of(*row) for row in zip(*arrays, strict=True)]


def grow(method, shape):
    sequences = make_sequences([[root] for root in range(VOCAB)])
    return rows_of(jax.jit(lambda s: method(DraftContext(s, shape, *[None] * 4)))(sequences))


def chance(root, path):
    return np.prod([BIGRAMS[pair] for pair in itertools.pairwise((root, *path))])


@pytest.mark.parametrize("method", [best_first, by_levels])
@pytest.mark.parametrize(("nodes", "depth"), [(5, 5), (5, 2), (9, 1)])
def test_a_dynamic_tree_has_the_likeliest_paths(method, nodes, depth):
    paths = [p for n in range(depth) for p in itertools.product(range(VOCAB), repeat=n + 1)]
    for root, found in enumerate(grow(method, GrownShape(nodes + 1, depth, width=VOCAB))):
        expected = sorted(paths, key=lambda path: -chance(root, path))[:nodes]
        assert list(found) == expected
        assert list(found.values()) == pytest.approx([chance(root, p) for p in expected], 1e-5)


def test_a_level_that_would_not_pay_is_padding():
    """Each child has its sequence's own probability, so the levels' totals fall at its own rate."""
    each_child = jnp.array([0.45, 0.2, 0.1])
    live_by_level = []

    def expand(carry, tree, level, fanout):
        live_by_level.append(tree.live[:, level.start :].all(axis=1))
        shape = (len(each_child), len(level), fanout)
        chances = jnp.broadcast_to(each_child[:, None, None], shape)
        return carry, Picks(jnp.broadcast_to(jnp.arange(fanout), shape), chances)

    shape = GrownShape(16, depth=4, width=2)
    context = DraftContext(make_sequences([[0]] * 3), shape, *[None] * 4, least_chance=0.04)
    proposal = grow_by_levels(context, expand, None)[1]
    assert np.sum(live_by_level, axis=0).tolist() == [3, 2, 1]
    assert [max(map(len, paths)) for paths in rows_of(proposal)] == [3, 2, 1]


@pytest.mark.parametrize("method", [best_first, by_levels])
def test_a_static_tree_takes_the_ranks_it_names(method):
    shape = parse_tree([(0,), (2,), (0, 1), (2, 0), (2, 1), (2, 1, 0)])
    for root, found in enumerate(grow(method, shape)):
        tokens = {(): (root,)}
        for path in shape.paths[1:]:
            above = tokens[path[:-1]]
            tokens[path] = (*above, np.argsort(-BIGRAMS[above[-1]])[path[-1]])
        assert list(found) == [tokens[path][1:] for path in shape.paths[1:]]


def test_merged_trees_share_their_common_paths():
    learned = make_tree([9, 1, 2, 3, 3], [0, 0, 0, 1, 2]), [1, 0.5, 0.2, 0.3, 0.01]
    lookup = make_tree([9, 2, 3, 4], [0, 0, 1, 2]), [1, 0.75, 0.5, 0.4]
    proposals = [Proposal(tree, None, jnp.array([said])) for tree, said in (learned, lookup)]
    union = {(2,): 0.8, (2, 3): 0.505, (1,): 0.5, (2, 3, 4): 0.4, (1, 3): 0.3}
    for size in (4, 12):
        (found,) = rows_of(jax.jit(_unite, static_argnums=1)(proposals, size))
        assert found == pytest.approx(dict(list(union.items())[: size - 1]))

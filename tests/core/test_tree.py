import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

from tests.support.passes import lineage, make_tree

NODES = 11
PARENTS = st.tuples(*(st.integers(0, max(node - 1, 0)) for node in range(NODES)))


@jax.jit
def describe(tree, node):
    return tree.ancestors[0], tree.depths[0], tree.path_to(node, NODES)[0]


@given(PARENTS, st.integers(0, NODES - 1))
def test_ancestors_depths_and_paths_follow_the_parents(parents, node):
    ancestors, depths, path = describe(make_tree(0, parents), jnp.array([node]))
    lines = [lineage(parents, each) for each in range(NODES)]
    assert ancestors.tolist() == [[other in line for other in range(NODES)] for line in lines]
    assert depths.tolist() == [len(line) - 1 for line in lines]
    assert path.tolist() == lines[node] + [0] * (NODES - len(lines[node]))


def test_the_deepest_chain_reaches_its_root():
    assert make_tree(0, [0, *range(128)]).depths.tolist() == [list(range(129))]

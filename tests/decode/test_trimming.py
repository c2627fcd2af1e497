import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode.trimming import Calibration, learn, trim
from specjax.drafters import Proposal
from tests.support.passes import make_sequences, make_tree

TREE = make_tree([9, 1, 2, 3, 4], [0, 0, 0, 2, 3], batch=2)
CONFIDENCES = jnp.array([[1, 0.1, 0.8, 0.6, 0.3], [1, 0.5, 0.2, 0.05, 0.0]])
PROPOSAL, SEQUENCES = Proposal(TREE, None, CONFIDENCES), make_sequences([[9], [9]])


def kept(costs, record=None, proposal=PROPOSAL):
    costs = jnp.array(costs, jnp.float32)
    tree = jax.jit(trim)(proposal, record or Calibration.empty(), costs, SEQUENCES)
    return [row[1:count].tolist() for row, count in zip(tree.tokens, tree.count, strict=True)]


@pytest.mark.parametrize(
    ("costs", "drafts"),
    [
        ([1] * 9, [[2, 3, 4, 1], [1, 2, 3]]),
        ([1, 1, 1, 1, 2, 2, 2, 2, 2], [[2, 3], [1]]),
        (1 + 0.25 * np.arange(9), [[2, 3], []]),  # payoffs of 2, 2.24, 2.27, 2.23 ...
        (2 + np.arange(9), [[], []]),
    ],
)
def test_the_batchs_likeliest_nodes_are_kept_while_they_pay(costs, drafts):
    assert kept(costs) == drafts


def test_trimmed_nodes_are_judged_if_their_parent_was_right():
    emitted, count = jnp.array([[2, 7, 4], [1, 3, 4]]), jnp.array([2, 1])
    record = learn(Calibration.empty(), Proposal(TREE), SEQUENCES, emitted, count)
    assert (record.expected[:6] / 0.5).tolist() == [0, 2, 2, 1, 0, 0]
    assert record.hits[:6].tolist() == [0, 1, 1, 0, 0, 0]


def test_a_boastful_drafter_is_found_out_and_can_win_trust_back():
    costs, record, step = 1 + 0.1 * np.arange(9), Calibration.empty(), jax.jit(learn)
    for token, drafts in ((7, [[], []]), (1, [[1], [1]])):
        for _ in range(100):
            record = step(record, PROPOSAL, SEQUENCES, jnp.full((2, 3), token), jnp.ones(2, int))
        assert kept(costs, record) == drafts

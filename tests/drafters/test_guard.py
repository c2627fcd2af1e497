import jax.numpy as jnp
import pytest

from specjax import Engine, SpecjaxError
from specjax.drafters import Proposal
from specjax.drafters.ngram import NgramDrafter


def tree_of(context):
    return context.tree(jnp.zeros((1, context.shape.size - 1), int))


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        ("propose", lambda _, state, c: Proposal(tree_of(c)), r"\(Proposal\(tree\), state\)"),
        ("propose", lambda _, state, c: (tree_of(c), state), r"\(Proposal\(tree\), state\)"),
        ("propose", lambda _, state, c: (Proposal(c.tree(jnp.ones((1, 99)))), state), "of shape"),
        (
            "propose",
            lambda _, state, c: (Proposal(tree_of(c)), None),
            "propose must return a state",
        ),
        ("observe", lambda _, state, seen, c: None, "observe must return a state"),
        ("observe", lambda _, state, seen, c: state / 2, r"int32\[3\].*float32\[3\]"),
        ("default_shapes", lambda _: 4, "must return TreeShapes"),
    ],
)
def test_a_mistake_in_a_drafter_is_named(tiny, method, mistake, message):
    methods = {"init_state": lambda _, capacity: jnp.arange(3), method: mistake}
    with pytest.raises(SpecjaxError, match=message):
        Engine(tiny, drafter=type("Mine", (NgramDrafter,), methods)(), acceptance="block").generate(
            "Hi"
        )

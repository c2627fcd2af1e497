"""What a drafter does before its first step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import Teacher
from specjax.drafters.block.dflash import DFlashHead
from specjax.drafters.registry import BLOCK_HEADS
from specjax.models.loading.load import stored_tables
from specjax.training.batches import make_lesson
from specjax.training.corpus import Text, state_names
from specjax.training.init.copying import start_as_induction_head
from specjax.training.methods import read_method
from specjax.training.presets import cpu_preset
from tests.support.checkpoints import VOCAB
from tests.support.passes import random_text


@pytest.mark.parametrize("head", BLOCK_HEADS[1:], ids=lambda head: head.name)
@pytest.mark.parametrize(
    "has_preset", [True, pytest.param(False, marks=[pytest.mark.long, pytest.mark.soak])]
)
def test_a_new_head_chooses_as_its_backbone(tiny, head, has_preset, monkeypatch):
    target, tokens = Checkpoint(tiny), np.array(random_text(49))
    options = (cpu_preset(head.name, target) if has_preset else {}) | {"taps": [1]}
    student = read_method(head.name, options, target)[1](np.ones(VOCAB), 0)
    names = state_names([1])
    states = {
        name: np.random.default_rng(0).standard_normal((48, 72), np.float32) for name in names
    }
    lesson = make_lesson([[Text(0, tokens, tokens >= 0, states)]], names, (1, 48))
    teacher = Teacher(*(jnp.asarray(each.read()) for each in stored_tables(target)), np.ones(VOCAB))

    def guesses():
        drafter = student.assemble(jax.device_put(student.weights), np.float32)
        return np.asarray(jax.jit(lambda *given: drafter.loss(*given)[1])(lesson, teacher))

    with_head = guesses()
    monkeypatch.setattr(head, "loss", DFlashHead.loss)
    assert len(np.unique(with_head)) > 2
    np.testing.assert_array_equal(with_head, guesses())


def test_an_induction_head_attends_to_what_followed_its_token_before():
    random, width, head_dim = np.random.default_rng(0), 256, 64
    embedding = random.standard_normal((400, width), np.float32)
    embedding /= np.sqrt((embedding**2).mean(axis=1, keepdims=True))
    shapes = {
        "fc": (width, width),
        "q_proj": (head_dim, 2 * width),
        "k_proj": (head_dim, 2 * width),
    }
    weights = {name: random.normal(0, 0.7 / size[1] ** 0.5, size) for name, size in shapes.items()}
    start_as_induction_head(weights, 1e7 ** -np.linspace(0, 1, head_dim // 2), embedding)

    # Slot t holds token t + 1 beside the feature of token t. The tokens 0 to 49 come twice.
    tokens = np.tile(np.arange(50), 2)
    features = embedding[tokens[:-1]] @ weights["fc"].T
    features /= np.sqrt((features**2).mean(axis=1, keepdims=True))
    slots = np.hstack([embedding[tokens[1:]], features])
    scores = (slots[49:98] @ weights["q_proj"].T) @ (slots[:49] @ weights["k_proj"].T).T
    assert (tokens[1:][scores.argmax(axis=1)] == tokens[51:]).mean() > 0.8

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.drafters import Teacher
from specjax.drafters.lesson import SAMPLED_TOKENS
from specjax.ops.specs import AttentionSpec, KVCacheSpec
from specjax.ops.training import unrolled
from specjax.training.batches import make_lesson
from specjax.training.corpus import Text
from specjax.training.init.copying import start_as_copier


def lesson_of(*lengths):
    texts = [
        Text(0, tokens, tokens >= 0, {"final": np.zeros((length, 1), np.float32)})
        for length in lengths
        for tokens in [9000 + np.arange(length + 1)]
    ]
    return make_lesson([texts], ["final"], (1, sum(lengths)))


def test_training_samples_the_head_and_held_out_text_gets_all_of_it():
    head, allowed = jnp.arange(20000.0)[:, None], np.arange(0, 20000, 2)
    teacher, lesson = Teacher(head, head, 1e6 * (head[:, 0] < 100)), lesson_of(50)
    assert teacher.narrowed(lesson, allowed)[1].tolist() == allowed.tolist()

    samples = []
    for seed in range(2):
        narrow, tokens = teacher.narrowed(lesson.replace(key=jax.random.key(seed)), allowed)
        assert narrow.head[:, 0].tolist() == tokens.tolist()
        samples.append(found := set(tokens.tolist()))
        assert len(found) == SAMPLED_TOKENS
        assert {*range(0, 100, 2), *range(9002, 9051, 2)} < found < set(allowed)
    assert samples[0] != samples[1]


@pytest.mark.parametrize("window", [None, 7])
def test_attention_in_blocks_is_attention_in_one(window, monkeypatch):
    random, metadata = np.random.default_rng(0), lesson_of(9, 21).attention_metadata(1)
    queries = random.normal(size=(1, 30, 4, 8))
    kv_cache = tuple(map(tuple, random.normal(size=(2, 2, 1, 30, 2, 8))))

    def attend():
        spec = AttentionSpec(4, KVCacheSpec(2, 8, 8, "float32"), 0.3, window)
        return jax.jit(lambda *given: unrolled.UNROLLED.attend(*given, spec))(
            queries, kv_cache, metadata
        )

    whole = attend()
    monkeypatch.setattr(unrolled, "_LEAST_BLOCK", 1)
    np.testing.assert_allclose(attend(), whole, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 5, 2), (64, 72, 100)])
def test_a_products_gradients(dtype, rows, inputs, outputs):
    """Small integers are exact in either type."""
    random = np.random.default_rng(0)
    shapes = (2, rows, inputs), (outputs, inputs), (2, rows, outputs)
    x, matrix, dy = (np.float32(random.integers(-4, 5, shape)) for shape in shapes)
    gradient = jax.grad(lambda x, m, dy: (unrolled.product(x, m, dtype) * dy).sum(), (0, 1))
    by_x, by_matrix = jax.jit(gradient)(x, matrix, dy)
    np.testing.assert_array_equal(by_x, dy @ matrix)
    np.testing.assert_array_equal(by_matrix, np.einsum("bro,bri->oi", dy, x))


@pytest.mark.parametrize(("heads", "key_value_heads"), [(6, 6), (12, 4)])
def test_a_new_layer_votes_for_the_token_that_it_attends_to(heads, key_value_heads):
    random = np.random.default_rng(0)
    embedding = random.normal(size=(40, 64))
    head = embedding[:, ::-1]  # so that the two tables cannot stand in for each other
    values, output = np.zeros((key_value_heads * 16, 128)), np.zeros((64, heads * 16))
    start_as_copier({"v_proj": values, "o_proj": output}, 16, embedding, head)

    read = np.concatenate([embedding, random.normal(size=(40, 64))], axis=1) @ values.T
    by_head = read.reshape(40, -1, 16).repeat(heads // key_value_heads, axis=1)
    logits = by_head.reshape(40, -1) @ output.T @ head.T
    assert logits.argmax(axis=1).tolist() == list(range(40))

import jax.numpy as jnp
import numpy as np
import pytest

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.attention_metadata import AttentionMetadata
from specjax.models.loading.load import abstract_model
from tests.support.checkpoints import write_checkpoint
from tests.support.passes import PLATFORMS, Model, lineage, make_tree, random_text, run_pass

PRECISIONS = {name: {"dtype": name} for name in ("float32", "bfloat16", "float16")}
PRECISIONS["int8"] = {"dtype": "bfloat16", "quantize": "int8"}
TEXT = random_text(75)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has every feature: biases, norms on heads, and layers with and without a window."""
    window = {"use_sliding_window": True, "sliding_window": 35, "max_window_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("all"), "Qwen3", attention_bias=True, **window)


def logits_in_tree(model, prefix, parents):
    """The logits along the last node's path, on which the tree holds the rest of the text."""
    path = lineage(parents, len(parents) - 1)
    start = jnp.array([prefix])
    tokens = np.array(random_text(len(parents), seed=1))
    tokens[path] = TEXT[prefix : prefix + len(path)]
    cache, table = model.empty(1, 128)
    tree = make_tree(tokens, parents)
    metadata = AttentionMetadata.causal(table, 0 * start, start, len(TEXT))
    cache = run_pass(model.target, jnp.array([TEXT]), metadata, cache)[1].cache
    metadata = AttentionMetadata(table, start, prefix + tree.depths, tree.ancestors, tree.live)
    return np.asarray(run_pass(model.target, tree.tokens, metadata, cache)[0])[0, path]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.optimized
def test_logits_are_bitwise_equal_in_any_chunk_batch_or_tree(folder, precision):
    model = Model(folder, **PRECISIONS[precision])
    one_by_one = model.logits(TEXT, chunk=1)
    np.testing.assert_array_equal(model.logits(TEXT), one_by_one)
    batch = model.read([random_text(75, seed=1), TEXT, random_text(75, seed=2)], chunk=7)[0]
    np.testing.assert_array_equal(batch[1], one_by_one)
    for prefix in (0, 29, 62):
        found = logits_in_tree(model, prefix, (0, 0, 0, 0, 1, 3, 3, 4, 6, 6, 9))
        np.testing.assert_array_equal(found, one_by_one[prefix : prefix + 5])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_fewer_bits_stay_near_float32(folder, platform):
    exact = Model(folder).logits(TEXT)
    for name, tolerance in {
        "float32": 1e-5,
        "float16": 4e-3,
        "bfloat16": 0.03,
        "int8": 0.06,
    }.items():
        error = Model(folder, platform, **PRECISIONS[name]).logits(TEXT) - exact
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(exact), name


def test_a_model_can_be_built_without_weights(folder):
    checkpoint = Checkpoint(folder)
    _, specs = abstract_model(checkpoint.config)
    assert specs.shapes == {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    assert specs.axes["model.layers.0.mlp.down_proj.weight"] == ("embed", "mlp")

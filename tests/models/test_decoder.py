import numpy as np
import pytest

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.loading.load import abstract_model
from tests.support.checkpoints import write_checkpoint
from tests.support.passes import PLATFORMS, Model, check_equal_bits, random_text

PRECISIONS = {name: {"dtype": name} for name in ("float32", "bfloat16", "float16")}
PRECISIONS |= {name: {"dtype": "bfloat16", "quantize": name} for name in ("int8", "fp8", "int4")}
TEXT = random_text(75)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has every feature: biases, norms on heads, and layers with and without a window."""
    window = {"use_sliding_window": True, "sliding_window": 35, "max_window_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("all"), "Qwen3", attention_bias=True, **window)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.optimized
def test_logits_are_bitwise_equal_in_any_chunk_batch_or_tree(folder, precision):
    check_equal_bits(Model(folder, **PRECISIONS[precision]))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_fewer_bits_stay_near_float32(folder, platform):
    exact = Model(folder).logits(TEXT)
    for name, tolerance in {
        "float32": 1e-5,
        "float16": 4e-3,
        "bfloat16": 0.03,
        "int8": 0.06,
        "fp8": 0.15,
        "int4": 0.4,
    }.items():
        error = Model(folder, platform, **PRECISIONS[name]).logits(TEXT) - exact
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(exact), name


def test_a_model_can_be_built_without_weights(folder):
    checkpoint = Checkpoint(folder)
    _, specs = abstract_model(checkpoint.config)
    assert specs.shapes == {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    assert specs.axes["model.layers.0.mlp.down_proj.weight"] == ("embed", "mlp")

"""Quantised checkpoints give the logits of their dequantised weights, and stay small."""

import logging

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.quantization.tensor import spec_of
from specjax.core.arrays import size_in_bytes
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.parallel.tensor_parallel import HeadAxis, TensorParallel
from specjax.core.quantized import FP8, INT4, QuantizedMatrix
from specjax.models.loading.load import with_dummy_weights
from specjax.models.loading.matrix_formats import column_format
from specjax.ops.quantizers import quantize
from tests.support.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.support.eagles import draft_once
from tests.support.families import write_family
from tests.support.passes import PLATFORMS, Model, random_text, run_pass
from tests.support.quantized import (
    BLOCK_FP8,
    CODINGS,
    GPTQ,
    SIZES,
    as_block_fp8,
    as_gptq,
    quantize_folder,
)

TEXT = random_text(20)
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def floats(tmp_path):
    return write_checkpoint(tmp_path / "floats", **SIZES)


@pytest.fixture
def gptq(floats, tmp_path):
    return quantize_folder(floats, tmp_path / "gptq", GPTQ, as_gptq)


def layer_bytes(model):
    return size_in_bytes(model.target.layers)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_gptq_stays_in_four_bits(floats, gptq, platform):
    expected, found = Model(floats, platform), Model(gptq, platform)
    np.testing.assert_allclose(found.logits(TEXT), expected.logits(TEXT), atol=1e-4)
    assert layer_bytes(found) < 0.2 * layer_bytes(expected)


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_fp8_blocks_in_experts_and_in_an_mtp_module(name, tmp_path):
    floats = write_family(tmp_path / "floats", name, mtp=True, hidden_size=144)
    folder = quantize_folder(floats, tmp_path / "fp8", BLOCK_FP8, as_block_fp8)
    assert Model(folder).target.layers[1].mlp.stack.gate_up.quant.codes == "e4m3"
    found, expected = (draft_once(each, "auto", TEXT) for each in (folder, floats))
    assert found.keys() == expected.keys()
    for path, probabilities in expected.items():
        np.testing.assert_allclose(found[path], probabilities, atol=1e-5)


def test_stacked_fp8_experts_with_their_inputs_first_stay_quantised(tmp_path):
    sizes = {"hidden_size": 144, "moe_intermediate_size": 80, "num_hidden_layers": 1}
    folder = write_family(tmp_path, "qwen3-vl-moe", **sizes)
    stacks = {}

    def stack_and_round(tensors):
        prefix = "model.layers.0.mlp.experts"
        for fused, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            experts = []
            for expert in range(5):
                names = [f"{prefix}.{expert}.{part}_proj.weight" for part in parts]
                members, weights = as_block_fp8(np.vstack([tensors[name] for name in names]).T)
                tensors |= dict(zip(names, np.split(weights.T.copy(), len(names)), strict=True))
                experts.append(members)
            stacks[f"{prefix}.{fused}"] = np.array([each["weight"] for each in experts], order="C")
            stacks[f"{prefix}.{fused}_scale_inv"] = np.array(
                [e["weight_scale_inv"] for e in experts]
            )

    def swap_in_stacks(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors |= stacks

    edit_tensors(folder, stack_and_round)
    expected = Model(folder).logits(TEXT)
    edit_tensors(folder, swap_in_stacks)
    edit_json(folder / "config.json", quantization_config=BLOCK_FP8)
    model = Model(folder)
    assert model.target.layers[0].mlp.stack.down.quant.codes == "e4m3"
    np.testing.assert_allclose(model.logits(TEXT), expected, atol=1e-4)


def test_groups_out_of_order_are_held_as_floats(floats, gptq, caplog):
    order = np.random.default_rng(0).permutation(SIZES["intermediate_size"])

    def shuffle_groups(tensors):
        tensors[f"{DOWN}.g_idx"] = tensors[f"{DOWN}.g_idx"][order]
        scales = np.float32(tensors[f"{DOWN}.scales"]).T
        shuffle_groups.gains = scales[:, order // 64] / scales.repeat(64, axis=1)
        tensors[f"{DOWN}.qzeros"][:] = 0x77777777

    edit_tensors(gptq, lambda tensors: tensors[f"{DOWN}.qzeros"].fill(0x77777777))
    in_order = Checkpoint(gptq).tensors[f"{DOWN}.weight"].read()
    edit_tensors(gptq, shuffle_groups)
    with caplog.at_level(logging.WARNING, "specjax"):
        found = Checkpoint(gptq).tensors[f"{DOWN}.weight"].read()
    np.testing.assert_allclose(found, in_order * shuffle_groups.gains, rtol=1e-5)
    assert "1 modules" in caplog.text
    assert Model(gptq).target.layers[0].mlp.down_proj.weight.quant is None


def test_a_float_among_fused_modules_is_reported(floats, gptq, caplog):
    name = "model.layers.0.mlp.up_proj"

    def expand(tensors):
        for member in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{name}.{member}"]
        tensors[f"{name}.weight"] = Checkpoint(floats).tensors[f"{name}.weight"].read()

    edit_tensors(gptq, expand)
    with caplog.at_level(logging.WARNING, "specjax"):
        np.testing.assert_allclose(Model(gptq).logits(TEXT), Model(floats).logits(TEXT), atol=1e-4)
    assert "gate_proj.weight' will be held as floats" in caplog.text


def test_dummy_weights_follow_modelopts_list_of_modules(floats):
    listed = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, DOWN: {"quant_algo": "FP8"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    edit_json(floats / "config.json", quantization_config=config)
    tensors = with_dummy_weights(Checkpoint(floats)).tensors
    names = (f"model.layers.0.{n}_proj.weight" for n in ("mlp.up", "mlp.down", "self_attn.o"))
    assert [spec_of(tensors[name]) for name in names] == [CODINGS["nvfp4"], FP8, None]


def test_the_second_format_of_gptq_stores_its_zero_points_as_they_are(gptq):
    expected = Checkpoint(gptq).tensors[f"{DOWN}.weight"].read()
    edit_tensors(gptq, lambda t: t.update({f"{DOWN}.qzeros": t[f"{DOWN}.qzeros"] + 0x11111111}))
    edit_json(gptq / "config.json", quantization_config=GPTQ | {"checkpoint_format": "gptq_v2"})
    np.testing.assert_array_equal(Checkpoint(gptq).tensors[f"{DOWN}.weight"].read(), expected)


@pytest.mark.parametrize(("asked", "held"), [("int8", "e4m3"), ("fp8", "e4m3"), ("int4", "int4")])
def test_quantize_only_ever_makes_a_matrix_smaller(floats, tmp_path, asked, held):
    folder = quantize_folder(floats, tmp_path / "fp8", BLOCK_FP8, as_block_fp8)
    target = Model(folder, quantize=asked).target
    assert target.layers[0].mlp.down_proj.weight.quant.codes == held
    assert target.head.weight.quant.codes == "int8"


@pytest.mark.parametrize(("spec", "error"), [(FP8, 0.03), (INT4, 0.08)], ids=["fp8", "int4"])
def test_the_error_of_quantising_at_load(spec, error):
    """Q4_0's is 0.086 on such weights, with larger scales. Rows and groups differ in size."""
    random = np.random.default_rng(0)
    sizes = np.exp(2 * random.normal(size=(300, 1))) * np.repeat([1, 30, 0.1, 1], 32)[:100]
    weights = random.normal(size=(300, 100))
    found = quantize(np.float32(weights * sizes), spec).dequantize() / sizes
    assert np.linalg.norm(found - weights) < error * np.linalg.norm(weights)


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.parametrize(
    ("inputs", "axis", "degree"), [(2880, "mlp", 8), (384, HeadAxis(2, 64), 4), (96, "mlp", 2)]
)
def test_shards_of_the_inputs_add_up_to_the_matrix(name, inputs, axis, degree):
    matrix = QuantizedMatrix.random(CODINGS[name], 3, inputs)
    shards = TensorParallel(degree, degree).cut(inputs, axis)
    spec = column_format(matrix.spec, shards)
    assert spec.group_size == min(matrix.spec.group_size, 16 if inputs == 96 else 64)
    total = np.zeros(matrix.shape, np.float32)
    for places, owned in zip(*shards, strict=True):
        np.add.at(total.T, places, matrix.columns(places, owned, spec).dequantize().T)
    np.testing.assert_array_equal(total, matrix.dequantize())


@pytest.mark.parametrize("name", ["smollm3", "mixtral"])
def test_xla_holds_no_float_copy_of_the_weights(name, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    folder = write_family(tmp_path, name, **sizes, no_rope_layers=None)
    model = Model(folder, "reference", quantize="int4")
    cache, table = model.empty(1, 8)
    metadata = AttentionMetadata.causal(table, jnp.zeros(1, int), jnp.ones(1, int), 1)
    program = run_pass.lower(model.target, jnp.zeros((1, 1), int), metadata, cache).compile()
    largest_in_floats = 4 * 512 * 256
    assert program.memory_analysis().temp_size_in_bytes < 2 * largest_in_floats


def compressed(**weights):
    group = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 64} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.usefixtures("no_compilation")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' .* not supported"),
        (GPTQ | {"bits": 3}, "'bits' must be 4 or 8, but it is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"group_size": 32}, "no group size in the config makes . groups"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "'GEMV'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "'W4A16_AWQ'"),
        (compressed(num_bits=2), "'num_bits' must be 4 or 8"),
        (compressed() | {"format": "marlin-24"}, "'marlin-24'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "no rotation"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (BLOCK_FP8 | {"weight_block_size": [128]}, "two sizes"),
        (None, "has type I32, but belongs to no quantised module"),
    ],
    ids=str,
)
def test_a_format_without_a_reader_is_refused_by_name(gptq, config, message):
    edit_json(gptq / "config.json", quantization_config=config)
    with pytest.raises(SpecjaxError, match=message):
        Engine(gptq)


@pytest.mark.usefixtures("no_compilation")
@pytest.mark.parametrize(
    ("member", "values", "message"),
    [
        ("pre_quant_scale", np.ones(3, "f"), "down_proj' has 'pre_quant_scale'"),
        ("weight_scale", np.ones(3, "f"), "'weight_scale' is no part of its format"),
        ("scales", None, "it needs 'scales'"),
        ("scales", np.ones((5, 7), "f"), "its shapes are not those of GPTQ"),
        ("g_idx", np.full(320, 5, np.int32), "a group that does not exist"),
        ("scales", np.full((5, 192), np.inf, "f"), "a scale that is not finite"),
        ("bias", np.ones(192, "f"), "unknown tensors: .*bias"),
    ],
)
def test_a_module_with_a_wrong_tensor_is_refused(gptq, member, values, message):
    name = f"{DOWN}.{member}"
    edit_tensors(gptq, lambda t: t.pop(name) if values is None else t.update({name: values}))
    with pytest.raises(SpecjaxError, match=message):
        Engine(gptq)


def test_a_nan_in_fp8_is_refused(floats, tmp_path):
    edit_tensors(floats, lambda tensors: tensors[f"{DOWN}.weight"][3:4, 5:6].fill(np.nan))
    folder = quantize_folder(floats, tmp_path / "fp8", BLOCK_FP8, as_block_fp8)
    with pytest.raises(SpecjaxError, match="holds a NaN"):
        Model(folder)

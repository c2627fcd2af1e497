"""Each format, written by its own tool and read back by that tool or by transformers."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from specjax import Engine
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.quantization.tensor import spec_of
from specjax.core.quantized import INT8
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.families import write_by_transformers
from tests.support.passes import Model, one_bucket, random_text
from tests.support.quantized import BLOCK_FP8, SIZES, as_block_fp8, auto_round, quantize_folder

pytestmark = pytest.mark.torch
TEXT = random_text(20)


def theirs(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **options).eval()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def check(folder, floats, weights, codes, generates=False, rounded_to=None):
    """`weights` are the tool's own, by module. They replace those of the model in `floats`."""
    import torch

    tensors = Checkpoint(folder).tensors
    model = theirs(floats).requires_grad_(False)
    for name, module in projections(model).items():
        tensor = tensors[f"{name}.weight"]
        assert getattr(spec_of(tensor), "codes", None) == codes
        found = tensor.read()
        expected = weights[name].detach().float().numpy()
        np.testing.assert_allclose(np.float32(found.astype(rounded_to or "f")), expected, rtol=3e-7)
        assert np.linalg.norm(found - module.weight.numpy()) < 0.15 * np.linalg.norm(found)
        module.weight.copy_(torch.tensor(found if rounded_to else expected))

    expected = model(torch.tensor([TEXT])).logits[0].numpy()
    # The CPU kernels multiply plain int8 by inputs in int16, so its weights are checked on XLA.
    platform = "reference" if spec_of(tensor) == INT8 else "cpu"
    np.testing.assert_allclose(Model(folder, platform).logits(TEXT), expected, atol=3e-4)
    if generates:
        answer = model.generate(torch.tensor([TEXT]), max_new_tokens=20)[0, len(TEXT) :].tolist()
        engine = Engine(folder, drafter=None, dtype="float32", platform=one_bucket("cpu"))
        assert engine.generate(TEXT, max_new_tokens=20).token_ids == answer


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("floats"), **SIZES)


def compress(floats, folder, preset, changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = theirs(floats).requires_grad_(False)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in projections(model).values():
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        height, width = args.block_structure or (len(module.weight) // rows, args.group_size)
        blocks = [part.split(width or 999, dim=1) for part in module.weight.split(height)]
        low, high = (
            module.weight.new_tensor([[extreme(block) for block in row] for row in blocks])
            for extreme in (lambda block: block.min(), lambda block: block.max())
        )
        assert low.shape == (rows, columns)
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = generate_gparam(low.min(), high.max())
            module.weight_global_scale.copy_(global_scale)
        scales, zeros = calculate_qparams(low, high, args, global_scale)
        module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zeros.reshape(module.weight_zero_point.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight for name, module in projections(model).items()}


@pytest.mark.parametrize(
    ("preset", "changes", "codes"),
    [
        ("FP8", {}, "e4m3"),
        ("FP8_DYNAMIC", {}, "e4m3"),
        ("FP8_BLOCK", {}, "e4m3"),
        ("MXFP8A16", {}, "e4m3"),
        ("W8A8", {}, "int8"),
        ("W8A8", {"symmetric": False}, "int8"),
        ("W8A16", {"strategy": "channel", "group_size": None}, "int8"),
        ("W8A16", {"strategy": "group", "group_size": 32, "symmetric": False}, "int8"),
        ("W4A16", {"group_size": 64}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "int4"),
        ("NVFP4", {}, "e2m1"),
        ("MXFP4A16", {}, "e2m1"),
    ],
    ids=str,
)
def test_compressed_tensors(floats, tmp_path, preset, changes, codes):
    weights = compress(floats, tmp_path, preset, changes)
    is_rounded = {str(weight.dtype) for weight in weights.values()} == {"torch.bfloat16"}
    generates = preset in ("FP8_BLOCK", "W4A16")
    check(tmp_path, floats, weights, codes, generates, "bfloat16" if is_rounded else None)


@pytest.mark.slow
def test_auto_round(floats, tmp_path):
    """It runs in a process of its own, since importing it patches transformers."""
    import torch

    cases = [("auto_gptq", 4, True), ("auto_gptq", 4, False), ("auto_gptq", 8, True)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for number, (layout, bits, symmetric) in enumerate([*cases, ("auto_awq", 4, False)]):
            options = (floats, tmp_path / str(number), layout, bits, symmetric)
            folder, weights, dtype = pool.submit(auto_round, *options).result()
            weights = {name: torch.tensor(values) for name, values in weights.items()}
            check(folder, floats, weights, f"int{bits}", bits == 4 and not symmetric, dtype)


@pytest.mark.parametrize(
    ("recipe", "codes"),
    [
        ("FP8_DEFAULT_CFG", "e4m3"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "e4m3"),
        ("NVFP4_DEFAULT_CFG", "e2m1"),
    ],
)
def test_modelopt(floats, tmp_path, recipe, codes):
    import torch
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    model = theirs(floats)
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.tensor([TEXT])))
    shapes = {name: module.weight.shape for name, module in projections(model).items()}
    export_hf_checkpoint(model, export_dir=tmp_path)
    stored = load_file(tmp_path / "model.safetensors")

    def dequantize(name):
        scale = stored[f"{name}.weight_scale"]
        if codes == "e4m3":
            tensor = FP8QTensor(shapes[name], torch.float32, stored[f"{name}.weight"])
            return tensor.dequantize(torch.float32, scale=scale.reshape(-1, 1))
        tensor = NVFP4QTensor(shapes[name], torch.float32, stored[f"{name}.weight"])
        second = stored[f"{name}.weight_scale_2"]
        return tensor.dequantize(
            torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16}
        )

    weights = {name: dequantize(name) for name in shapes}
    check(tmp_path, floats, weights, codes, generates=codes == "e2m1")

    # Older exports name no method, or state the format only in a file of their own.
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]["quant_method"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, floats, weights, codes)
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, floats, weights, codes)


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_modelopts_stacks_of_experts(tmp_path, recipe):
    """They have their inputs first. The second is square, so a wrong guess would keep its shape."""
    import torch
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16}
    write_by_transformers(tmp_path / "floats", "gpt-oss", **sizes)
    model = theirs(tmp_path / "floats")
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.tensor([TEXT])))
    export_hf_checkpoint(model, export_dir=tmp_path / "quantised")
    floats, found = (Model(tmp_path / name, "reference") for name in ("floats", "quantised"))
    for member in ("gate_up", "down"):
        expected, stack = (getattr(m.target.layers[0].mlp.stack, member) for m in (floats, found))
        assert stack.quant
        error = np.linalg.norm(stack.unpack() - expected.unpack())
        assert error < 0.15 * np.linalg.norm(expected.unpack())


def test_fp8_blocks_as_transformers_reads_them(tmp_path):
    """transformers derives a block's size from the shapes, so these have no partial block."""
    from transformers import FineGrainedFP8Config

    sizes = SIZES | {
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 8,
        "head_dim": 64,
    }
    floats = write_checkpoint(tmp_path / "floats", **sizes)
    folder = quantize_folder(floats, tmp_path / "fp8", BLOCK_FP8, as_block_fp8)
    model = theirs(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    check(folder, floats, {name: each.weight for name, each in projections(model).items()}, "e4m3")


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = write_by_transformers(tmp_path, "gpt-oss", hidden_size=96, intermediate_size=96)
    tensors = load_file(tmp_path / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, stack in model.state_dict().items():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})

    expected = model(torch.tensor([TEXT])).logits[0].numpy()
    for platform in ("cpu", "reference"):
        ours = Model(tmp_path, platform)
        assert ours.target.layers[0].mlp.stack.gate_up.quant.codes == "e2m1"
        np.testing.assert_allclose(ours.logits(TEXT), expected, atol=3e-4)

"""The ways in which quantised matrices are held, and two in which they are stored."""

import re
import shutil

import ml_dtypes
import numpy as np

from specjax.core.quantized import FP8, INT4, QuantSpec
from tests.support.checkpoints import edit_json, edit_tensors

CODINGS = {
    "fp8": FP8,
    "fp8 blocks": QuantSpec("e4m3", 128, "float32"),
    "int8 groups": QuantSpec("int8", 32, "bfloat16", has_zeros=True),
    "int4": INT4,
    "symmetric int4": QuantSpec("int4", 32, "bfloat16"),
    "gptq": QuantSpec("int4", 64, "float16", has_zeros=True),
    "mxfp4": QuantSpec("e2m1", 32, "float8_e8m0fnu"),
    "nvfp4": QuantSpec("e2m1", 16, "float8_e4m3fn"),
}

# Sizes that every tool takes. Blocks of 128 are partial in both directions.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 32, "num_hidden_layers": 1}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def packed(values, axis):
    """Eight values of four bits in each int32, along an axis."""
    values = np.moveaxis(np.uint32(values), axis, -1)
    shifted = values.reshape(*values.shape[:-1], -1, 8) << np.arange(0, 32, 4, dtype=np.uint32)
    return np.moveaxis(shifted.sum(axis=-1, dtype=np.uint32), -1, axis).view(np.int32).copy()


def as_gptq(weight):
    """A module's tensors, and the weights that they stand for."""
    groups = weight.reshape(len(weight), -1, 64)
    scales = np.float16((groups.max(axis=-1) - groups.min(axis=-1)) / 15)[..., None]
    zeros = np.round(-groups.min(axis=-1, keepdims=True) / scales)
    codes = np.clip(np.round(groups / scales) + zeros, 0, 15)
    tensors = {
        "qweight": packed(codes.reshape(weight.shape).T, axis=0),
        "qzeros": packed(zeros[..., 0].T - 1, axis=1),
        "scales": scales[..., 0].T.copy(),
        "g_idx": np.arange(weight.shape[1], dtype=np.int32) // 64,
        "bias": np.zeros(len(weight), np.float16),
    }
    return tensors, ((codes - zeros) * scales).reshape(weight.shape)


def as_block_fp8(weight):
    blocks = [-(-size // 128) for size in weight.shape]
    scales = np.float32(np.random.default_rng(0).uniform(0.002, 0.004, blocks))
    by_weight = scales.repeat(128, 0).repeat(128, 1)[: weight.shape[0], : weight.shape[1]]
    codes = np.clip(weight / by_weight, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, np.float32(codes) * by_weight


def quantize_folder(floats, folder, config, convert):
    """Writes a quantised copy of a checkpoint, and rounds the original's weights to the copy's."""
    shutil.copytree(floats, folder)
    rounded = {}

    def replace(tensors):
        for name in [name for name in tensors if re.search(r"_proj\w*\.weight$", name)]:
            members, rounded[name] = convert(tensors.pop(name))
            tensors |= {name.replace("weight", member): each for member, each in members.items()}

    edit_tensors(folder, replace)
    edit_tensors(floats, lambda t: t.update({n: np.float32(w) for n, w in rounded.items()}))
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def auto_round(floats, folder, layout, bits, symmetric):
    """Returns the folder that it wrote, the rounded weights and the type that they had."""
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(floats)
    options = {"iters": 0, "disable_opt_rtn": True, "group_size": 64, "device_map": "cpu"}
    tool = AutoRound(
        model, AutoTokenizer.from_pretrained(floats), bits=bits, sym=symmetric, **options
    )
    tool.quantize()
    weights = {n: m.weight.detach() for n, m in tool.model.named_modules() if n.endswith("_proj")}
    dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    weights = {name: weight.float().numpy().copy() for name, weight in weights.items()}
    tool.save_quantized(str(folder), format=layout)
    return next(folder.rglob("config.json")).parent, weights, dtype

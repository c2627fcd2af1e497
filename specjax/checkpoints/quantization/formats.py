"""A reader for each layout in which tools store a quantised matrix.

Packed values fill a word from its lowest bits, so its bytes give the low nibble first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from specjax.checkpoints.quantization.scheme import MXFP4, NVFP4, Scheme
from specjax.checkpoints.quantization.tensor import QuantizedTensor
from specjax.checkpoints.tensors import BYTE_FLOAT_TYPES, FLOAT_TYPES, StoredTensor, Tensors
from specjax.core.quantized import GROUP_UNIT, Codes, QuantizedMatrix, QuantSpec
from specjax.utils.errors import CheckpointError, show

# The members of a module that some reader takes.
MEMBERS = {
    *("weight", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_zero_point"),
    *("weight_packed", "weight_shape", "weight_global_scale", "weight_g_idx"),
    *("qweight", "qzeros", "scales", "g_idx"),
}
_SCALE_TYPES = {**FLOAT_TYPES, **BYTE_FLOAT_TYPES, "U8": "float8_e8m0fnu"}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # in which outputs 0 to 7 of a word lie
_SIGN = 0x80

Read = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Module:
    model: str
    name: str
    members: Tensors
    scheme: Scheme
    dtype: str  # of the model's floats

    def refuse(self, reason: str) -> NoReturn:
        found = ", ".join(f"{n} {t.dtype} {list(t.shape)}" for n, t in self.members.items())
        raise CheckpointError(
            f"In {show(self.model)}, the quantised module {show(self.name)} cannot be read: "
            f"{reason}. It has {found}."
        )

    def only(self, *members: str) -> None:
        if unread := self.members.keys() - set(members):
            self.refuse(f"{min(unread)!r} is no part of its format")

    def take(self, member: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        tensor = self.members.get(member)
        if tensor is None or tensor.dtype not in dtypes or 0 in tensor.shape:
            self.refuse(f"it needs {member!r}, of type {' or '.join(dtypes)}")
        if shape is not None and tensor.shape != shape:
            self.refuse(f"{member!r} should have the shape {list(shape)}")
        return tensor

    def matrix(self, member: str, *dtypes: str) -> StoredTensor:
        tensor = self.take(member, *dtypes)
        if len(tensor.shape) != 2:
            self.refuse(f"{member!r} should be a matrix")
        return tensor

    def scalar(self, member: str) -> StoredTensor:
        tensor = self.take(member, *FLOAT_TYPES)
        if math.prod(tensor.shape) != 1:
            self.refuse(f"{member!r} should be one number")
        return tensor

    def group_size(self, inputs: int, groups: int) -> int:
        """It comes from the config, since the shapes cannot tell if the last group is partial."""
        if groups == 1:
            return inputs
        fitting = [size for size in self.scheme.group_sizes if math.ceil(inputs / size) == groups]
        if not fitting:
            self.refuse(f"no group size in the config makes {groups} groups of {inputs} inputs")
        return min(fitting, key=lambda size: inputs % size)


@dataclass(frozen=True)
class _Parts:
    """How to read each array of a `QuantizedMatrix`. The scales and zeros are [outputs, groups]."""

    shape: tuple[int, int]
    codes: Codes
    read_codes: Read
    read_row_scales: Read | None = None  # one for each output, or one for all
    group_size: int = 0
    group_scales: StoredTensor | None = None
    read_zeros: Read | None = None
    group_index: StoredTensor | None = None  # the group of each input


def read_module(module: Module) -> StoredTensor:
    """Reads no weight yet. The result is a tensor of floats if the kernels cannot take it."""
    members = module.members
    codes = members.get("weight_packed") or members.get("weight")
    if "qweight" in members:
        return _assemble(module, _awq(module) if module.scheme.method == "awq" else _gptq(module))
    if codes is not None and codes.dtype == "I32":
        return _assemble(module, _packed_integers(module))
    if codes is not None and codes.dtype == "U8":
        return _assemble(module, _four_bit_floats(module))

    tensor = _assemble(module, _bytes(module))
    if not isinstance(tensor, QuantizedTensor):
        return tensor

    def transpose() -> StoredTensor:
        turned = {name: member.transposed() for name, member in members.items()}
        blocks = tuple(block[::-1] for block in module.scheme.blocks)
        return read_module(
            replace(module, members=turned, scheme=replace(module.scheme, blocks=blocks))
        )

    return replace(tensor, transpose=transpose)


def _assemble(module: Module, parts: _Parts) -> StoredTensor:
    outputs, inputs = parts.shape
    scale_type = _SCALE_TYPES[parts.group_scales.dtype] if parts.group_scales else ""
    spec = QuantSpec(parts.codes, parts.group_size, scale_type, parts.read_zeros is not None)
    spec = spec.for_inputs(inputs)

    def read() -> QuantizedMatrix:
        row_scales = np.ones(outputs, np.float32)
        if parts.read_row_scales:
            row_scales *= parts.read_row_scales().astype(np.float32).ravel()
        scales = parts.group_scales.read().view(scale_type) if parts.group_scales else None
        zeros = parts.read_zeros().view(np.int8) if parts.read_zeros else None
        matrix = QuantizedMatrix(spec, parts.read_codes(), row_scales, scales, zeros)
        if _has_nan(matrix):  # the kernels decode bits, and would make it a number
            module.refuse("it holds a NaN, or a scale that is not finite")
        return matrix

    groups = None if parts.group_index is None else _unsorted_groups(module, parts)
    if groups is not None:
        return StoredTensor(parts.shape, module.dtype, lambda: _by_index(read(), groups))
    if spec.group_size % GROUP_UNIT:
        return StoredTensor(parts.shape, module.dtype, lambda: read().dequantize())
    return QuantizedTensor.of((outputs, inputs), module.dtype, spec, read)


def _has_nan(matrix: QuantizedMatrix) -> bool:
    if matrix.spec.codes == "e4m3" and (matrix.codes | _SIGN).max() == 0xFF:
        return True
    scales = matrix.group_scales
    return not all(
        np.isfinite(each).all() for each in (matrix.row_scales, scales) if each is not None
    )


def _unsorted_groups(module: Module, parts: _Parts) -> np.ndarray | None:
    assert parts.group_index
    assert parts.group_scales
    groups = parts.group_index.read()
    if np.array_equal(groups, np.arange(len(groups)) // parts.group_size):
        return None
    if groups.min() < 0 or groups.max() >= parts.group_scales.shape[1]:
        module.refuse("its index names a group that does not exist")
    return groups


def _by_index(matrix: QuantizedMatrix, groups: np.ndarray) -> np.ndarray:
    """The weights of a matrix whose inputs each name their group."""
    assert matrix.group_scales is not None
    zeros = None if matrix.zeros is None else matrix.zeros[:, groups]
    spec = replace(matrix.spec, group_size=1)
    by_input = replace(matrix, spec=spec, group_scales=matrix.group_scales[:, groups], zeros=zeros)
    return by_input.dequantize()


def _group_index(module: Module, member: str, inputs: int) -> StoredTensor | None:
    if member not in module.members:
        return None
    return module.take(member, "I32", "I64", shape=(inputs,))


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks the last axis into a byte for each value."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    pairs = packed.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _unsigned(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks values that have an offset. Those of 8 bits lose it, and are then signed."""
    values = _unpacked(words, bits)
    return values ^ _SIGN if bits == 8 else values


def _bytes(module: Module) -> _Parts:
    """FP8 or int8, with a scale for the tensor, each output, each group or each block."""
    weight = module.matrix("weight", "F8_E4M3", "I8")
    # Despite its name, `weight_scale_inv` multiplies too.
    member = "weight_scale_inv" if "weight_scale_inv" in module.members else "weight_scale"
    module.only("weight", member, "weight_zero_point")
    scales = module.take(member, *_SCALE_TYPES)
    outputs, inputs = weight.shape
    codes: Codes = "int8" if weight.dtype == "I8" else "e4m3"
    parts = _Parts((outputs, inputs), codes, lambda: weight.read().view(np.uint8))
    zeros = _byte_zero_points(module, weight, scales)
    if zeros is None and scales.shape in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
        scale_type = _SCALE_TYPES[scales.dtype]
        return replace(parts, read_row_scales=lambda: scales.read().view(scale_type))

    grid, (rows, size) = _grid(module, scales.shape)
    block_of_row = np.arange(outputs) // rows
    parts = replace(parts, group_size=size, group_scales=scales.reshaped(*grid).rows(block_of_row))
    if zeros is None:
        return parts
    return replace(parts, read_zeros=zeros.reshaped(*grid).rows(block_of_row).read)


def _byte_zero_points(
    module: Module, weight: StoredTensor, scales: StoredTensor
) -> StoredTensor | None:
    """None if there are none, or if all are 0, as some symmetric formats store them."""
    if "weight_zero_point" not in module.members:
        return None
    zeros = module.take("weight_zero_point", weight.dtype, shape=scales.shape)
    if not np.atleast_1d(zeros.read()).view(np.uint8).any():
        return None
    if weight.dtype != "I8":
        module.refuse("only integers can have zero points")
    return zeros


def _grid(module: Module, stored: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The scales' shape as a matrix, and the outputs and inputs that share one of them.

    Blocks at the edges may be partial.
    """
    outputs, inputs = module.members["weight"].shape
    if math.prod(stored) == 1:
        return (1, 1), (outputs, inputs)
    is_modelopts = len(stored) == 4 and stored[1::2] == (1, 1)
    grid = stored[::2] if is_modelopts else stored
    for rows, columns in module.scheme.blocks:
        if grid == (math.ceil(outputs / rows), math.ceil(inputs / columns)):
            return grid, (rows, columns)
    if len(grid) != 2 or grid[0] != outputs:
        module.refuse("its scales fit no block size in the config")
    return grid, (1, module.group_size(inputs, grid[1]))


def _packed_integers(module: Module) -> _Parts:
    """The `pack-quantized` format of compressed-tensors."""
    module.only(
        "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"
    )
    packed = module.matrix("weight_packed", "I32")
    outputs, inputs = map(int, module.take("weight_shape", "I64", "I32", shape=(2,)).read())
    widths = [b for b in (4, 8) if packed.shape == (outputs, math.ceil(inputs * b / 32))]
    if not widths:
        module.refuse(f"it does not hold {outputs} by {inputs} values of 4 or 8 bits")
    bits = widths[0]
    scales = module.take("weight_scale", *FLOAT_TYPES)
    if math.prod(scales.shape) == 1:
        scales = scales.reshaped(1, 1).rows(np.zeros(outputs, int))
    if len(scales.shape) != 2 or scales.shape[0] != outputs:
        module.refuse("it should have a row of scales for each output")
    groups = scales.shape[1]

    def read_codes() -> np.ndarray:
        return _unsigned(packed.read(), bits)[:, :inputs]

    parts = _Parts((outputs, inputs), "int4" if bits == 4 else "int8", read_codes)
    if bits == 8 and groups == 1 and "weight_zero_point" not in module.members:
        return replace(parts, read_row_scales=scales.read)
    parts = replace(
        parts,
        group_size=module.group_size(inputs, groups),
        group_scales=scales,
        group_index=_group_index(module, "weight_g_idx", inputs),
    )
    if "weight_zero_point" not in module.members:
        return parts
    zeros = module.take("weight_zero_point", "I32", shape=(math.ceil(outputs * bits / 32), groups))
    return replace(parts, read_zeros=lambda: _unsigned(zeros.read().T, bits)[:, :outputs].T)


def _gptq(module: Module) -> _Parts:
    module.only("qweight", "qzeros", "scales", "g_idx")
    scales = module.matrix("scales", *FLOAT_TYPES)
    zeros = module.matrix("qzeros", "I32")
    packed = module.matrix("qweight", "I32")
    groups, outputs = scales.shape
    widths = [bits for bits in (4, 8) if zeros.shape == (groups, outputs * bits / 32)]
    if not widths or packed.shape[1] != outputs:
        module.refuse("its shapes are not those of GPTQ with 4 or 8 bits")
    bits = widths[0]
    inputs = packed.shape[0] * 32 // bits

    def read_zeros() -> np.ndarray:
        words = zeros.read().view(np.uint32)
        if module.scheme.zeros_less_one:
            # The ones are added to whole words, which undoes the borrow from a zero point of 0.
            words = words + np.uint32(0x11111111 if bits == 4 else 0x01010101)
        return _unsigned(words, bits).T

    return _Parts(
        (outputs, inputs),
        "int4" if bits == 4 else "int8",
        lambda: _unsigned(packed.read().T, bits),
        group_size=module.group_size(inputs, groups),
        group_scales=scales.transposed(),
        read_zeros=read_zeros,
        group_index=_group_index(module, "g_idx", inputs),
    )


def _awq(module: Module) -> _Parts:
    module.only("qweight", "qzeros", "scales")
    packed = module.matrix("qweight", "I32")
    inputs, words = packed.shape
    groups = module.matrix("scales", *FLOAT_TYPES).shape[0]
    scales = module.take("scales", *FLOAT_TYPES, shape=(groups, 8 * words))
    zeros = module.take("qzeros", "I32", shape=(groups, words))

    def by_output(tensor: StoredTensor) -> np.ndarray:
        by_word = np.ascontiguousarray(tensor.read().view(np.uint32).T)
        values = np.empty((words, 8, tensor.shape[0]), np.uint8)
        for output, place in enumerate(_AWQ_NIBBLES):
            values[:, output] = by_word >> 4 * place & 15
        return values.reshape(8 * words, -1)

    return _Parts(
        (8 * words, inputs),
        "int4",
        lambda: by_output(packed),
        group_size=module.group_size(inputs, groups),
        group_scales=scales.transposed(),
        read_zeros=lambda: by_output(zeros),
    )


def _four_bit_floats(module: Module) -> _Parts:
    """MXFP4, or NVFP4, which has a second scale for the whole tensor."""
    member = "weight_packed" if "weight_packed" in module.members else "weight"
    packed = module.matrix(member, "U8")
    outputs = packed.shape[0]
    inputs = 2 * packed.shape[1]
    is_nvfp4 = module.take("weight_scale", "U8", *BYTE_FLOAT_TYPES).dtype == "F8_E4M3"
    spec = NVFP4 if is_nvfp4 else MXFP4
    scales = module.take("weight_scale", *_SCALE_TYPES, shape=(outputs, spec.groups(inputs)))
    parts = _Parts(
        (outputs, inputs),
        "e2m1",
        lambda: _unpacked(packed.read(), 4),
        group_size=spec.group_size,
        group_scales=scales,
    )
    if not is_nvfp4:
        module.only(member, "weight_scale")
        return parts
    if "weight_scale_2" in module.members:  # ModelOpt's multiplies
        module.only(member, "weight_scale", "weight_scale_2")
        return replace(parts, read_row_scales=module.scalar("weight_scale_2").read)
    module.only(member, "weight_scale", "weight_global_scale")
    divisor = module.scalar("weight_global_scale")
    return replace(parts, read_row_scales=lambda: _reciprocal(divisor.read()))


def _reciprocal(value: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):  # a scale that is not finite is refused by its module's name
        return 1 / value.astype(np.float32)

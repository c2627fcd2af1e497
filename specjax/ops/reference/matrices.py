"""Weight matrices as XLA and the Pallas kernels hold them: a row for each output."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.quantized import (
    NIBBLE_BLOCK,
    Groups,
    code_values,
    scale_values,
    scaled_weights,
)
from specjax.core.arrays import AnyArray, library_of
from specjax.core.quantized import INT8, QuantizedMatrix, QuantSpec


class DenseMatrix(struct.PyTreeNode):
    """An abstract model's arrays are only shapes. `pallas_kernels.quantized` explains codes."""

    values: Shaped[Any, "*experts outputs _"]  # floats, or codes
    scales: Float[Any, "*experts outputs"] | None  # which multiply the products
    dtype: Any = struct.field(pytree_node=False)  # of the product's operands
    padding: int = struct.field(pytree_node=False, default=0)  # last outputs that are only zeros
    quant: QuantSpec | None = struct.field(pytree_node=False, default=None)
    groups: Groups | None = None
    input_padding: int = struct.field(pytree_node=False, default=0)  # to whole blocks of nibbles

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights, with the padding of the outputs and without that of the inputs."""
        *leading, columns = self.values.shape
        codes_per_byte = 8 // self.quant.bits if self.quant else 1
        return *leading, columns * codes_per_byte - self.input_padding

    @property
    def is_coded(self) -> bool:
        """Whether it takes more than a conversion of `values` to get a product's operand."""
        return self.quant not in (None, INT8)

    def operand(self) -> Shaped[Array, "*experts outputs inputs"]:
        """The weights without their row `scales`."""
        if self.quant is None or not self.is_coded:
            return self.values
        codes = self.values
        if self.quant.bits == 4:
            blocks = codes.reshape(*codes.shape[:-1], -1, NIBBLE_BLOCK // 2)
            codes = jnp.concatenate([blocks & 15, blocks >> 4], axis=-1).reshape(
                *codes.shape[:-1], -1
            )
        inputs = self.shape[-1]
        values = code_values(self.quant, codes[..., :inputs])
        if self.groups is None:
            return values
        group_size = self.quant.group_size

        def by_input(by_group: Array) -> Array:
            return by_group.swapaxes(-1, -2).repeat(group_size, axis=-1)[..., :inputs]

        scales, zeros = self.groups
        if zeros is not None and self.quant.bits == 4:
            pairs = jnp.stack([zeros & 15, zeros >> 4], axis=-2)
            zeros = pairs.reshape(*zeros.shape[:-2], -1, zeros.shape[-1])
        zeros = None if zeros is None else by_input(zeros.astype(jnp.float32))
        return scaled_weights(self.quant, values, by_input(scale_values(self.quant, scales)), zeros)

    def rows(self, index: Int[Array, "count"]) -> "DenseMatrix":
        """Some outputs of a matrix that is no stack."""
        return self.replace(
            values=self.values[index],
            scales=None if self.scales is None else self.scales[index],
            groups=jax.tree.map(lambda by_group: by_group[:, index], self.groups),
            padding=0,
        )

    def unpack(self) -> Float[Array, "*experts outputs inputs"]:
        values = self.operand().astype(jnp.float32)
        if self.scales is not None:
            values *= self.scales[..., None]
        return values[..., : values.shape[-2] - self.padding, :]


def abstract_matrix(
    shape: tuple[int, ...], dtype: Any, quant: QuantSpec | None = None, padding: int = 0
) -> DenseMatrix:
    """The shapes that `pack` gives weights [*experts, outputs, inputs]."""
    *experts, outputs, inputs = shape
    outputs += padding
    dtype = jnp.dtype(dtype)
    if quant is None:
        values = jax.ShapeDtypeStruct((*experts, outputs, inputs), dtype)
        return DenseMatrix(values, None, dtype, padding)
    input_padding = -inputs % NIBBLE_BLOCK if quant.bits == 4 else 0
    inputs += input_padding
    code_type = np.int8 if quant.codes == "int8" else np.uint8
    values = jax.ShapeDtypeStruct((*experts, outputs, inputs * quant.bits // 8), code_type)
    scales = jax.ShapeDtypeStruct((*experts, outputs), np.float32)
    groups = None
    if quant.group_size:
        by_group = (*experts, quant.groups(inputs), outputs)
        scale_type = np.uint8 if np.dtype(quant.scale_type).itemsize == 1 else quant.scale_type
        zeros = None
        if quant.has_zeros:
            zeros = jax.ShapeDtypeStruct(
                (*experts, quant.zero_bytes(by_group[-2]), outputs), code_type
            )
        groups = Groups(jax.ShapeDtypeStruct(by_group, jnp.dtype(scale_type)), zeros)
    return DenseMatrix(values, scales, dtype, padding, quant, groups, input_padding)


def pack(
    matrix: AnyArray | QuantizedMatrix, dtype: Any, experts: int = 0, padding: int = 0
) -> DenseMatrix:
    """As `Kernels.pack`, with `padding` more outputs."""
    rows, inputs = matrix.shape
    shape = (experts, rows // experts, inputs) if experts else (rows, inputs)

    def padded(array: AnyArray, columns: int) -> AnyArray:
        """Returns [*experts, outputs, columns]."""
        missing = columns - array.shape[1]
        if padding or missing:
            array = library_of(array).pad(array, ((0, padding), (0, missing)))
        return array.reshape(*shape[:-2], -1, columns)

    if not isinstance(matrix, QuantizedMatrix):
        return DenseMatrix(jax.device_put(padded(matrix, inputs)), None, jnp.dtype(dtype), padding)

    packed = abstract_matrix(shape, dtype, matrix.spec, padding)
    codes = padded(matrix.codes, inputs + packed.input_padding)
    if matrix.spec.bits == 4:
        blocks = codes.reshape(-1, 2, NIBBLE_BLOCK // 2)
        codes = (blocks[:, 0] | blocks[:, 1] << 4).reshape(packed.values.shape)

    def by_group(like: Any, array: AnyArray) -> AnyArray:
        return padded(array.view(like.dtype), like.shape[-2]).swapaxes(-1, -2)

    groups = None
    if packed.groups:
        groups = jax.tree.map(
            by_group, packed.groups, Groups(matrix.group_scales, matrix.packed_zeros())
        )
    scales = padded(matrix.row_scales[:, None], 1)[..., 0]
    arrays = packed.replace(values=codes.view(packed.values.dtype), scales=scales, groups=groups)
    return jax.device_put(arrays)

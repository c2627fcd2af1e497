"""Weight matrices in the layout of the CPU kernels (see native/formats.h and native/coded.h)."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Shaped

from specjax.core.quantized import INT4, INT8, QuantizedMatrix, QuantSpec
from specjax.ops.cpu.library import absent, library

PANEL = 32  # outputs in a panel, and slots in a page: kPanel in native/kernels.h
# In the order of the C++ `Format` and `Codes`.
_FORMATS = ("float32", "bfloat16", "float16", "int8", "float8_e4m3fn", "float8_e8m0fnu")
_CODES = (None, "int8", "e4m3", "int4", "e2m1")


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


class PanelMatrix(struct.PyTreeNode):
    panels: Shaped[Array, "*experts panels _ 32 _"]
    scales: Float[Any, "*experts outputs"] | None
    group_scales: Shaped[Array, "*experts panels groups 32"] | None
    zeros: Shaped[Array, "*experts panels _ 32"] | None
    outputs: int = struct.field(pytree_node=False)
    inputs: int = struct.field(pytree_node=False)
    quant: QuantSpec | None = struct.field(pytree_node=False)
    rounds_inputs: bool = struct.field(pytree_node=False)  # to int8, with a scale for each 32

    @property
    def operands(self) -> list[Any]:
        """With `layout`, what `Matrices` in native/operands.h takes."""
        arrays = (self.panels, self.scales, self.group_scales, self.zeros)
        return [absent(np.float32) if array is None else array for array in arrays]

    @property
    def layout(self) -> np.ndarray:
        quant = None if self.quant == INT8 else self.quant  # which is a format, and not codes
        codes = _CODES.index(quant.codes if quant else None)
        group_size = quant.group_size if quant else 0
        scale_format = _FORMATS.index(quant.scale_type) if quant and group_size else 0
        values = self.outputs, self.inputs, codes, group_size, scale_format, self.rounds_inputs
        return np.array(values, np.int64)


class _Arena:
    """Carves arrays out of large blocks, which NumPy asks the system to back with huge pages.

    JAX adopts an aligned array without copying it. A block is freed with the last of its arrays.
    """

    BLOCK_BYTES = 256 << 20
    ALIGNMENT = 64

    def __init__(self) -> None:
        self._block: Callable[[], np.ndarray | None] = lambda: None
        self._used = 0
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            block = self._block()
            if block is None or self._used + self.ALIGNMENT + size > len(block):
                block = np.empty(max(size + self.ALIGNMENT, self.BLOCK_BYTES), np.uint8)
                self._block = weakref.ref(block)
                self._used = 0
            start = self._used + -(block.ctypes.data + self._used) % self.ALIGNMENT
            self._used = start + size
        return block[start : start + size].view(dtype).reshape(shape)


_arena = _Arena()


def _plain(values: np.ndarray) -> np.ndarray:
    """Contiguous and aligned, which a tensor in a file need not be."""
    return np.require(values, requirements=["C_CONTIGUOUS", "ALIGNED"])


def _address(array: np.ndarray | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def quantize(values: np.ndarray, spec: QuantSpec) -> QuantizedMatrix:
    """As `quantizers.quantize` does to `INT8` and `INT4`, but many times sooner."""
    values = _plain(values)
    outputs, inputs = values.shape
    codes = np.empty(values.shape, np.uint8)
    row_scales = np.empty(outputs, np.float32)
    group_scales = None
    zeros = None
    if spec == INT4:
        group_scales = np.empty((outputs, spec.groups(inputs)), spec.scale_type)
        zeros = np.empty(group_scales.shape, np.int8)
    library().native.specjax_quantize(
        _address(values),
        _FORMATS.index(values.dtype.name),
        ctypes.c_int64(outputs),
        ctypes.c_int64(inputs),
        *map(_address, (codes, row_scales, group_scales, zeros)),
    )
    return QuantizedMatrix(spec, codes, row_scales, group_scales, zeros)


def pack(matrix: np.ndarray | QuantizedMatrix, dtype: Any, experts: int = 0) -> PanelMatrix:
    rows, inputs = matrix.shape
    outputs = rows // (experts or 1)
    leading = (experts, outputs) if experts else (outputs,)
    if isinstance(matrix, np.ndarray):
        panels = _panels(matrix.reshape(*leading, inputs), matrix.dtype.name)
        return _on_device(PanelMatrix(panels, None, None, None, outputs, inputs, None, False))

    quant = matrix.spec
    codes = matrix.codes.reshape(*leading, inputs)
    if quant == INT8:
        panels = _panels(codes.view(np.int8), "int8")
    elif quant.bits == 8:
        panels = _panels(codes, "float8_e4m3fn")
    else:
        panels = _nibble_panels(codes)

    def by_group(array: np.ndarray | None, columns: int) -> Any:
        if array is None:
            return None
        array = array.view(np.int8) if array.itemsize == 1 else array
        return _transposed_panels(array.reshape(*leading, -1), columns)

    # In float32, products are exact, so that they can be compared with other libraries'.
    is_exact = np.dtype(dtype) == np.float32
    rounds_inputs = quant.bits == 4 and quant.group_size % PANEL == 0 and not is_exact
    groups = quant.groups(padded(inputs)) if quant.group_size else 0
    packed = PanelMatrix(
        panels,
        matrix.row_scales.reshape(leading),
        by_group(matrix.group_scales, groups),
        by_group(matrix.packed_zeros(), quant.zero_bytes(groups)),
        outputs,
        inputs,
        quant,
        rounds_inputs,
    )
    return _on_device(packed)


def pack_parts(parts: list[np.ndarray]) -> PanelMatrix:
    """Packs floats without joining them first. Each part but the last must fill whole panels."""
    outputs = sum(map(len, parts))
    inputs = parts[0].shape[1]
    format_name = parts[0].dtype.name
    panels = _empty_panels((outputs, inputs), parts[0].dtype, format_name)
    first = 0
    for part in parts:
        _pack_into(panels[first:], part, format_name)
        first += len(part) // PANEL
    return _on_device(PanelMatrix(panels, None, None, None, outputs, inputs, None, False))


def _on_device(matrix: PanelMatrix) -> PanelMatrix:
    return jax.device_put(matrix, may_alias=True)


def _panels(values: np.ndarray, format_name: str) -> Any:
    panels = _empty_panels(values.shape, values.dtype, format_name)
    for expert in np.ndindex(*values.shape[:-2]):
        _pack_into(panels[expert], values[expert], format_name)
    return panels


def _empty_panels(shape: tuple[int, ...], dtype: Any, format_name: str) -> Any:
    *experts, outputs, inputs = shape
    # These formats keep the weights of two successive inputs side by side.
    pair = 2 if format_name in ("bfloat16", "int8") else 1
    panel_shape = (padded(inputs) // pair, PANEL, pair)
    panels = _arena.empty((*experts, padded(outputs) // PANEL, *panel_shape), dtype)
    if outputs % PANEL or inputs % PANEL:
        panels.fill(0)
    return panels


def _pack_into(panels: np.ndarray, values: np.ndarray, format_name: str) -> None:
    values = _plain(values)
    library().native.specjax_pack(
        _address(values),
        _FORMATS.index(format_name),
        *map(ctypes.c_int64, values.shape),
        _address(panels),
    )


def _nibble_panels(codes: np.ndarray) -> Any:
    """Eight inputs make a word, as native/coded.h describes."""
    if missing := -codes.shape[-1] % PANEL:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, missing)])
    quads = np.ascontiguousarray(codes).view(np.uint32)
    words = quads[..., 1::2] << 4
    words |= quads[..., ::2]
    return _transposed_panels(words, words.shape[-1])[..., None]


def _transposed_panels(array: np.ndarray, columns: int) -> np.ndarray:
    """From [*experts, outputs, _] to [*experts, panels, columns, 32], padded with zeros."""
    *experts, outputs, present = array.shape
    if outputs % PANEL or present < columns:
        padding = [(0, -outputs % PANEL), (0, columns - present)]
        array = np.pad(array, [(0, 0)] * len(experts) + padding)
    by_panel = array.reshape(*experts, -1, PANEL, columns).swapaxes(-1, -2)
    panels = _arena.empty(by_panel.shape, array.dtype)
    panels[...] = by_panel
    return panels

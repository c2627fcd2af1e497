"""Weight matrices in the layout of the CPU kernels (see native/formats.h)."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Shaped

from specjax.ops.cpu.library import library
from specjax.ops.specs import QuantSpec

PANEL = 32  # outputs in a panel, and slots in a page: kPanel in native/kernels.h
_FORMATS = ("float32", "bfloat16", "float16", "int8")  # in the order of the C++ `Format`


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


class PanelMatrix(struct.PyTreeNode):
    panels: Shaped[Array, "*experts panels groups 32 group"]
    scales: Float[Array, "*experts outputs"] | None
    outputs: int = struct.field(pytree_node=False)
    inputs: int = struct.field(pytree_node=False)

    def unpack(self) -> Float[Array, "*experts outputs inputs"]:
        values = self.panels.swapaxes(-3, -2)
        values = values.reshape(*values.shape[:-4], padded(self.outputs), -1)
        values = values[..., : self.outputs, : self.inputs].astype(jnp.float32)
        return values if self.scales is None else values * self.scales[..., None]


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


def pack(
    values: np.ndarray, quant: QuantSpec | None = None, scales: np.ndarray | None = None
) -> PanelMatrix:
    values = np.ascontiguousarray(values)
    *experts, outputs, inputs = values.shape
    dtype = quant.dtype if quant else values.dtype
    # These formats keep the weights of two successive inputs side by side.
    group = 2 if dtype.name in ("bfloat16", "int8") else 1
    shape = (*experts, padded(outputs) // PANEL, padded(inputs) // group, PANEL, group)
    panels = _arena.empty(shape, dtype)
    if outputs % PANEL or inputs % PANEL:
        panels.fill(0)
    if quant and scales is not None:
        scales = scales.reshape(quant.scales_shape(values.shape)).astype(np.float32)
    elif quant:  # the kernel computes each scale that is zero
        scales = np.zeros(quant.scales_shape(values.shape), np.float32)
    for expert in np.ndindex(*experts):
        library().native.specjax_pack(
            ctypes.c_void_p(values[expert].ctypes.data),
            _FORMATS.index(values.dtype.name),
            ctypes.c_void_p(panels[expert].ctypes.data),
            _FORMATS.index(dtype.name),
            None if scales is None else ctypes.c_void_p(scales[expert].ctypes.data),
            ctypes.c_int64(outputs),
            ctypes.c_int64(inputs),
        )
    return PanelMatrix(
        jax.device_put(panels, may_alias=True), jax.device_put(scales), outputs, inputs
    )

"""Quantised matrices, between a checkpoint's format and a back end's layout.

One equation holds every format. For output o, input i and the group g = i // group_size:

    weight[o, i] = (value(codes[o, i]) - zeros[o, g]) * group_scales[o, g] * row_scales[o]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from specjax.core.arrays import library_of, take_columns

Codes = Literal["int8", "e4m3", "int4", "e2m1"]
INT4_ZERO = 8  # the zero point of int4 codes, which are unsigned, unless a matrix has its own
GROUP_UNIT = 16  # the kernels take groups of any multiple of this many inputs

_ROW_UNIT = 128
_PERIOD = 100_003  # of dummy weights: a prime, so that no two rows are equal
_BYTES = np.arange(256, dtype=np.uint8)
# The value of each code.
_VALUES = {
    "int8": _BYTES.view(np.int8).astype(np.float32),
    "e4m3": _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "int4": _BYTES[:16].astype(np.float32),
    "e2m1": _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
}


@dataclass(frozen=True)
class QuantSpec:
    """The static description of a quantised matrix. Four-bit codes always have groups."""

    codes: Codes
    group_size: int = 0  # 0 if there are only row scales
    scale_type: str = ""  # of the group scales, as NumPy names it
    has_zeros: bool = False

    @property
    def name(self) -> str:
        return {"e4m3": "fp8", "e2m1": "fp4"}.get(self.codes, self.codes)

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "e2m1") else 8

    @property
    def bytes_per_weight(self) -> float:
        if not self.group_size:
            return self.bits / 8
        group_bytes = np.dtype(self.scale_type).itemsize + self.has_zeros * self.bits / 8
        return self.bits / 8 + group_bytes / self.group_size

    def groups(self, inputs: int) -> int:
        """The last group may be partial."""
        return math.ceil(inputs / self.group_size)

    def zero_bytes(self, groups: int) -> int:
        """A back end holds zero points in as many bits as the codes."""
        return math.ceil(groups * self.bits / 8)

    def for_inputs(self, inputs: int) -> "QuantSpec":
        """A group that spans the row gets a size that all kernels take, even once it is cut."""
        if self.group_size < inputs:
            return self
        return replace(self, group_size=math.ceil(inputs / _ROW_UNIT) * _ROW_UNIT)

    def regrouped(self, unit: int) -> "QuantSpec | None":
        """With groups whose size divides `unit`, or None if those are too small for the kernels."""
        if not self.group_size:
            return self
        size = math.gcd(self.group_size, unit)
        return None if size % GROUP_UNIT else replace(self, group_size=size)


INT8 = QuantSpec("int8")
FP8 = QuantSpec("e4m3")
INT4 = QuantSpec("int4", group_size=32, scale_type="float8_e4m3fn", has_zeros=True)
QUANTIZE = {spec.name: spec for spec in (INT8, INT4, FP8)}  # the values of the option `quantize`


@dataclass(frozen=True)
class QuantizedMatrix:
    spec: QuantSpec
    codes: np.ndarray  # [outputs, inputs] uint8, with a byte for each code
    row_scales: np.ndarray  # [outputs] float32
    group_scales: np.ndarray | None = None  # [outputs, groups]
    zeros: np.ndarray | None = None  # [outputs, groups] int8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self.codes, self.row_scales, self.group_scales, self.zeros

    @classmethod
    def concatenate(cls, matrices: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Joins matrices of one spec along their outputs."""
        if len(matrices) == 1:
            return matrices[0]
        fields = zip(*(matrix._arrays for matrix in matrices), strict=True)  # noqa: SLF001
        xp = library_of(*(matrix.codes for matrix in matrices))
        joined: Any = [None if parts[0] is None else xp.concatenate(parts) for parts in fields]
        return cls(matrices[0].spec, *joined)

    @classmethod
    def random(cls, spec: QuantSpec, outputs: int, inputs: int, seed: int = 0) -> "QuantizedMatrix":
        """Dummy weights, which keep the magnitude of their inputs."""
        generator = np.random.default_rng(seed)

        def draw(choices: np.ndarray, *shape: int) -> np.ndarray:
            return np.resize(generator.choice(choices, min(math.prod(shape), _PERIOD)), shape)

        values = _VALUES[spec.codes] - (INT4_ZERO if spec.codes == "int4" else 0)
        usable = np.flatnonzero(np.abs(values) <= 127).astype(np.uint8)
        gain = 1 / np.sqrt(inputs * np.square(values[usable]).mean())
        row_scales = draw((gain * np.array([0.8, 1.0, 1.2])).astype(np.float32), outputs)
        group_scales = None
        zeros = None
        if spec.group_size:
            scales = np.array([0.5, 0.875, 1.0, 1.5]).astype(spec.scale_type)
            group_scales = draw(scales, outputs, spec.groups(inputs))
        if spec.has_zeros:
            points = np.arange(-2, 3, dtype=np.int8) + np.int8(INT4_ZERO * (spec.bits == 4))
            zeros = draw(points, outputs, spec.groups(inputs))
        return cls(spec, draw(usable, outputs, inputs), row_scales, group_scales, zeros)

    def __getitem__(self, rows: Any) -> "QuantizedMatrix":
        """`rows` is a slice or an array of indices."""
        chosen: Any = [None if array is None else array[rows] for array in self._arrays]
        return QuantizedMatrix(self.spec, *chosen)

    def columns(self, places: np.ndarray, used: np.ndarray, spec: QuantSpec) -> "QuantizedMatrix":
        """The inputs at `places`, with weights of zero where they are not `used`.

        Each of the groups of `spec` must come from one of this matrix's, and be used or not.
        """
        codes = take_columns(self.codes, places, used)  # since E8M0 has no scale of zero
        if self.group_scales is None:
            return replace(self, codes=codes)
        groups = places[:: spec.group_size] // self.spec.group_size
        keeps_scale = used[:: spec.group_size] | (self.spec.codes == "e2m1")
        scales = take_columns(self.group_scales, groups, keeps_scale)
        zeros = None if self.zeros is None else self.zeros.take(groups, axis=1)
        return QuantizedMatrix(spec, codes, self.row_scales, scales, zeros)

    def packed_zeros(self) -> np.ndarray | None:
        """With four bits, two groups share a byte, and the even one has the low bits."""
        if self.zeros is None or self.spec.bits == 8:
            return self.zeros
        even = library_of(self.zeros).pad(self.zeros, ((0, 0), (0, self.zeros.shape[1] % 2)))
        return even[:, ::2] | even[:, 1::2] << 4

    def dequantize(self) -> np.ndarray:
        """The weights in float32."""
        weights = library_of(self.codes).asarray(_VALUES[self.spec.codes])[self.codes]

        def by_input(by_group: np.ndarray) -> np.ndarray:
            repeated = by_group.astype(np.float32).repeat(self.spec.group_size, axis=1)
            return repeated[:, : self.shape[1]]

        if self.zeros is not None:
            weights -= by_input(self.zeros)
        elif self.spec.codes == "int4":
            weights -= INT4_ZERO
        if self.group_scales is not None:
            weights *= by_input(self.group_scales)
        weights *= self.row_scales[:, None]
        return weights

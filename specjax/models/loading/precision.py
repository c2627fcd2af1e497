"""The number types of a model's weights and cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.core.quantized import QUANTIZE, QuantSpec
from specjax.utils.errors import check_choice

_ALIASES = {"auto": None, "f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_ALIASES |= {"float": "float32", "half": "float16"}


def type_name(name: str, value: Any, *others: str) -> str | None:
    """Checks the option `name`: a float type, one of `others`, or None for "auto".

    The type may be a string, or a dtype of NumPy, JAX or PyTorch.
    """
    if isinstance(value, np.dtype | type):
        value = value.name if isinstance(value, np.dtype) else value.__name__
    if type(value).__module__ == "torch":
        value = str(value)
    if isinstance(value, str):
        value = value.removeprefix("torch.")
        value = _ALIASES.get(value, value)
    return None if value is None else check_choice(name, value, (*FLOAT_TYPES.values(), *others))


@dataclass(frozen=True)
class Precision:
    """The engine's options `dtype`, `quantize` and `kv_dtype`, checked."""

    dtype: str | None = None  # None is the checkpoint's own
    quantize: str | None = None  # the name of a `QuantSpec`
    kv_dtype: str | None = None  # None is `dtype`

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Precision":
        dtype = type_name("dtype", options.get("dtype"))
        quantize = options.get("quantize")
        if quantize is not None:
            check_choice("quantize", quantize, QUANTIZE)
        return cls(dtype, quantize, type_name("kv_dtype", options.get("kv_dtype"), "int8"))

    @property
    def quant(self) -> QuantSpec | None:
        """The format to which matrices are quantised as they are loaded."""
        return QUANTIZE[self.quantize] if self.quantize else None

    def as_options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "quantize": self.quantize, "kv_dtype": self.kv_dtype}

"""The number types of a model's weights and cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.utils.errors import check_choice

_ALIASES = {"auto": None, "f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_ALIASES |= {"float": "float32", "half": "float16"}


def type_name(name: str, value: Any, *others: str) -> str | None:
    if isinstance(value, np.dtype | type):
        value = value.name if isinstance(value, np.dtype) else value.__name__
    if type(value).__module__ == "torch":
        value = str(value)
    if isinstance(value, str):
        value = _ALIASES.get(value := value.removeprefix("torch."), value)
    return None if value is None else check_choice(name, value, (*FLOAT_TYPES.values(), *others))


@dataclass(frozen=True)
class Precision:
    dtype: str | None = None  # None is the checkpoint's own
    quantize: bool = False
    kv_dtype: str | None = None  # None is `dtype`

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Precision":
        dtype, quantize = type_name("dtype", options.get("dtype")), options.get("quantize")
        if quantize is not None:
            check_choice("quantize", quantize, ("int8",))
        kv_dtype = type_name("kv_dtype", options.get("kv_dtype"), "int8")
        return cls(dtype, quantize is not None, kv_dtype)

    def as_options(self) -> dict[str, Any]:
        quantize = "int8" if self.quantize else None
        return {"dtype": self.dtype, "quantize": quantize, "kv_dtype": self.kv_dtype}

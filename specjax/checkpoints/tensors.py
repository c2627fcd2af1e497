"""Reads safetensors files, one tensor at a time."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.core.errors import CheckpointError, show, summary

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self) -> np.ndarray:
        # The file is mapped while it is open; closing it keeps it out of the process's memory.
        with _open(self.path) as file:
            return file.get_tensor(self.name)

    def same_values(self, other: "StoredTensor") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype) or self.dtype not in FLOAT_TYPES:
            return False
        return self._digest() == other._digest()

    def _digest(self) -> bytes:
        return hashlib.sha256(self.read().reshape(-1).view(np.uint8).data).digest()


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy or download the checkpoint again.")
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path} is truncated or is not a safetensors file ({summary(error)}). "
            "Delete it and download it again; in a git clone, run `git lfs pull`."
        ) from error


def list_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118  (it is not iterable)
                if name in tensors:
                    raise CheckpointError(
                        f"The tensor {show(name)} is in both {tensors[name].path} and {path}. "
                        "Keep the shards of one checkpoint only."
                    )
                header = file.get_slice(name)
                shape = tuple(header.get_shape())
                tensors[name] = StoredTensor(path, name, shape, header.get_dtype())
    return tensors

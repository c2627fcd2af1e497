"""Tensors that are read one at a time, and the safetensors files that hold them."""

import contextlib
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, wraps
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from specjax.checkpoints.hf_config import HFConfig
from specjax.utils.errors import CheckpointError, summary
from specjax.utils.files import replacing

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
BYTE_FLOAT_TYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
INTEGER_TYPES = {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8"}


Method = TypeVar("Method", bound=Callable[..., Any])


class Origin(NamedTuple):
    """How a tensor was made from one of a checkpoint's, so that it can be made from a new one."""

    folder: Path
    name: str
    steps: tuple[methodcaller, ...] = ()

    def applied_to(self, tensor: "StoredTensor") -> "StoredTensor":
        for step in self.steps:
            tensor = step(tensor)
        return tensor


def keeps_origin(method: Method) -> Method:
    """For the methods of `StoredTensor` that make another tensor from it."""

    @wraps(method)
    def with_origin(tensor: "StoredTensor", *arguments: Any) -> "StoredTensor":
        made = method(tensor, *arguments)
        if tensor.origin is None:
            return made
        steps = (*tensor.origin.steps, methodcaller(method.__name__, *arguments))
        return replace(made, origin=tensor.origin._replace(steps=steps))

    return cast(Method, with_origin)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file or in an array. Changes are lazy: only `read` touches the data."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], np.ndarray]
    read_part: Callable[[Any], np.ndarray] | None = None  # reads a slice, and not the whole tensor
    map_file: Callable[[], np.ndarray] | None = None  # gives it in the file's memory, with no copy
    origin: Origin | None = None

    def view(self) -> np.ndarray:
        """As `read`, but it may be the file's own memory. So copy from it, and do not keep it."""
        return self.map_file() if self.map_file else self.read()

    @keeps_origin
    def __getitem__(self, index: Any) -> "StoredTensor":
        """`index` may hold integers and slices."""
        read_part = self.read_part or (lambda index: self.read()[index])
        shape = np.broadcast_to(0, self.shape)[index].shape
        return StoredTensor(shape, self.dtype, partial(read_part, index))

    @keeps_origin
    def mapped(self, shape: tuple[int, ...], function: Callable[[Any], Any]) -> "StoredTensor":
        """`function` takes this tensor's values, and returns an array of `shape`."""
        return StoredTensor(shape, self.dtype, lambda: function(self.read()))

    def reshaped(self, *shape: int) -> "StoredTensor":
        return self.mapped(shape, lambda values: values.reshape(shape))

    @keeps_origin
    def transposed(self) -> "StoredTensor":
        return StoredTensor(self.shape[::-1], self.dtype, lambda: self.read().T)

    @keeps_origin
    def rows(self, order: np.ndarray) -> "StoredTensor":
        """The tensor whose rows are this one's at the indices `order`."""
        return StoredTensor((len(order), *self.shape[1:]), self.dtype, lambda: self.read()[order])

    def same_values(self, other: "StoredTensor") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype) or self.dtype not in FLOAT_TYPES:
            return False
        return self.digest() == other.digest()

    def digest(self) -> bytes:
        return hashlib.sha256(self.read().ravel().view(np.uint8).data).digest()


Tensors = dict[str, StoredTensor]


def stated_dtype(config: HFConfig) -> str:
    """The type that a config gives for its floats, or else bfloat16, as safetensors spells it."""
    stated = config.get("dtype") or config.get("torch_dtype")
    return next((code for code, name in FLOAT_TYPES.items() if name == stated), "BF16")


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Maps the file only during the block, so that it does not stay in the process's memory."""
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


def _read(path: Path, name: str, index: Any = None) -> np.ndarray:
    with open_safetensors(path) as file:
        return file.get_tensor(name) if index is None else file.get_slice(name)[index]


class _MappedFile:
    """A mapping holds a file descriptor, so all views of a file share one until the last goes."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self._path = path
        self._version = _version(status)
        self._mapping: Callable[[], np.ndarray | None] = lambda: None

    def tensor(self, start: int, end: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        mapping = self._mapping()
        if mapping is None:
            mapping = self._map()
            self._mapping = weakref.ref(mapping)
        return np.asarray(mapping)[start:end].view(dtype).reshape(shape)

    def _map(self) -> np.ndarray:
        try:
            with self._path.open("rb") as file:
                if _version(os.fstat(file.fileno())) == self._version:
                    return np.memmap(file, np.uint8, "r")
        except OSError as error:
            raise CheckpointError(f"{self._path} cannot be read ({summary(error)}).") from error
        raise CheckpointError(f"{self._path} changed while it was being loaded. Load it again.")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _copy(map_file: Callable[[], np.ndarray], index: Any = ...) -> np.ndarray:
    return np.array(map_file()[index])


def list_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The library checks the header. It would copy each tensor, and lacks the 8-bit floats."""
    with open_safetensors(path) as checked, path.open("rb") as file:
        names = checked.keys()
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        mapped = _MappedFile(path, os.fstat(file.fileno()))

    tensors = {}
    for name in names:
        shape = tuple(header[name]["shape"])
        dtype = header[name]["dtype"]
        float_type = (FLOAT_TYPES | BYTE_FLOAT_TYPES).get(dtype)
        read: Callable[..., np.ndarray] = partial(_read, path, name)
        map_file = None
        if float_type:
            start, end = (8 + header_size + each for each in header[name]["data_offsets"])
            map_file = partial(mapped.tensor, start, end, shape, float_type)
            read = partial(_copy, map_file)
        tensors[name] = StoredTensor(shape, dtype, read, read_part=read, map_file=map_file)
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Any], **metadata: str) -> None:
    arrays = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    with replacing(path) as temporary:
        try:
            save_file(arrays, temporary, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(summary(error)) from error

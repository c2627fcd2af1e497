"""Reads the files that `torch.save` writes, without PyTorch.

A file's pickle is interpreted here and never given to the `pickle` module, so nothing that it names
is imported or called.
"""

import contextlib
import os
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.tensors import FLOAT_TYPES, INTEGER_TYPES, StoredTensor
from specjax.utils.errors import CheckpointError, is_integer, show, summary

MAX_PICKLE_BYTES = 16 << 20
_STORAGES = {
    "Float": "F32",
    "BFloat16": "BF16",
    "Half": "F16",
    "Double": "F64",
    "Bool": "BOOL",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
}
_NUMPY_TYPES = {**FLOAT_TYPES, **INTEGER_TYPES, "F64": "float64", "BOOL": "bool"}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The errors that interpreting a damaged file can raise.
_DAMAGE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    EOFError,
    OSError,
    RuntimeError,
)


@dataclass(frozen=True)
class _Global:
    """The dotted name of a class or function that the pickle refers to. It is never imported."""

    text: str


@dataclass(frozen=True)
class _Storage:
    dtype: str
    entry: zipfile.ZipInfo


def read_torch_file(path: Path) -> Any:
    """The saved object, as plain Python values with a `StoredTensor` for each tensor."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("it is compressed")
        if entries["data.pkl"].compress_size > MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle is larger than the {MAX_PICKLE_BYTES >> 20} MB limit")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(8) != b"little":
            raise ValueError("it is big-endian")
        return _Unpickler(path, entries).run(archive.read(entries["data.pkl"]))


def list_torch_tensors(path: Path) -> dict[str, StoredTensor]:
    contents = read_torch_file(path)
    if not isinstance(contents, dict) or not all(
        isinstance(value, StoredTensor) for value in contents.values()
    ):
        raise CheckpointError(
            f"{path} must hold tensors by name. Save the model's state_dict() by itself."
        )
    return contents


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy or download the checkpoint again.")
    try:
        yield
    except (*_DAMAGE_ERRORS, zipfile.BadZipFile, struct.error) as error:
        raise CheckpointError(
            f"{path} is truncated or is not a file of PyTorch 1.6 or later ({summary(error)}). "
            "Download it again, or convert it to safetensors; in a git clone, run `git lfs pull`."
        ) from error


class _Unpickler:
    """Pickle's stack machine, with only the instructions that a state dictionary needs."""

    def __init__(self, path: Path, entries: dict[str, zipfile.ZipInfo]) -> None:
        self._path = path
        self._entries = entries
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, code: bytes) -> Any:
        for instruction, argument, _ in pickletools.genops(code):
            self._step(instruction.name, argument)
        return self._stack.pop()

    def _pop(self, count: int | None = None) -> list[Any]:
        """Pops `count` items or, without a count, all those above the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _step(self, name: str, argument: Any) -> None:
        push = self._stack.append
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _LITERALS:
                push(argument)
            case _ if name in _CONSTANTS:
                push(_CONSTANTS[name])
            case "EMPTY_DICT":
                push({})
            case "EMPTY_LIST":
                push([])
            case "MARK":
                self._marks.append(len(self._stack))
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self._stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self._stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self._memo[argument])
            case "TUPLE":
                push(tuple(self._pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self._pop(int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = self._pop(1 if name == "APPEND" else None)
                self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if name == "SETITEM" else None)
                self._stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                push(_Global(".".join(argument.split())))
            case "STACK_GLOBAL":
                push(_Global(".".join(map(_text, self._pop(2)))))
            case "BINPERSID":  # a reference to a storage, which is another entry of the archive
                _, kind, key, _, _ = self._stack.pop()
                dtype = _STORAGES[kind.text.removeprefix("torch.").removesuffix("Storage")]
                push(_Storage(dtype, self._entries[f"data/{_text(key)}"]))
            case "REDUCE":
                function, arguments = self._pop(2)
                push(self._call(function.text, arguments))
            case "BUILD":  # sets a state dictionary's `_metadata`, which is not needed
                self._stack.pop()
            case _:
                raise self._not_data(f"the pickle instruction {name}")

    def _call(self, function: str, arguments: tuple[Any, ...]) -> Any:
        if function == "collections.OrderedDict" and not arguments:
            return {}
        if function == "torch._utils._rebuild_parameter":
            return arguments[0]
        if function != "torch._utils._rebuild_tensor_v2":
            raise self._not_data(f"a call of {show(function)}")
        storage, offset, shape, strides = arguments[:4]
        if len(shape) > 8 or len(strides) > 8:
            raise ValueError("a tensor has more than 8 axes")
        if not all(is_integer(number) and number >= 0 for number in (offset, *shape, *strides)):
            raise ValueError("a tensor has a negative size")
        dtype = np.dtype(_NUMPY_TYPES[storage.dtype])
        # The number of elements from the tensor's first in the storage to its last.
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if 0 in shape:
            count = 0
        if (offset + count) * dtype.itemsize > storage.entry.compress_size:
            raise ValueError("a tensor lies outside its storage")
        read = partial(_read, self._path, storage.entry, dtype, offset, count, shape, strides)
        return StoredTensor(tuple(shape), storage.dtype, read)

    def _not_data(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} holds {what}, but only tensors are read, and no code is run. "
            "Save the model's state_dict() by itself."
        )


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _read(
    path: Path,
    entry: zipfile.ZipInfo,
    dtype: np.dtype,
    offset: int,
    count: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> np.ndarray:
    with _reading(path), path.open("rb") as file:
        # A zip entry's local header has the lengths of two fields at byte 26. Those fields come
        # next, and then the data.
        file.seek(entry.header_offset + 26)
        name_length, extra_length = struct.unpack("<2H", file.read(4))
        file.seek(name_length + extra_length + offset * dtype.itemsize, os.SEEK_CUR)
        data = file.read(count * dtype.itemsize)
        return np.ndarray(shape, dtype, data, strides=[step * dtype.itemsize for step in strides])

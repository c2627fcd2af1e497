"""Writes what `torch.save` would, so that most tests need no PyTorch."""

import io
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

STORAGES = {"float32": "Float", "bfloat16": "BFloat16", "int64": "Long", "bool": "Bool"}


def _named(module, name):
    setattr(module, name, type(name, (), {"__module__": module.__name__}))
    return getattr(module, name)


def write_torch_file(path, value):
    torch, utils, arrays = types.ModuleType("torch"), types.ModuleType("torch._utils"), []
    rebuild = _named(utils, "_rebuild_tensor_v2")
    storages = {dtype: _named(torch, f"{name}Storage") for dtype, name in STORAGES.items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, types.SimpleNamespace):
                return None
            arrays.append(array := value.array)
            return "storage", storages[array.dtype.name], str(len(arrays) - 1), "cpu", array.size

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            array = np.ascontiguousarray(value)
            strides = tuple(stride // array.itemsize for stride in array.strides)
            return rebuild, (types.SimpleNamespace(array=array), 0, array.shape, strides, False, {})

    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(code := io.BytesIO(), protocol=2).dump(value)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", code.getvalue())
        for key, array in enumerate(arrays):
            archive.writestr(f"archive/data/{key}", array.tobytes())


def convert_to_torch_file(folder):
    write_torch_file(folder / "pytorch_model.bin", load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()

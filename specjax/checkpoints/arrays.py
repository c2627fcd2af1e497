"""Arrays of NumPy, JAX and PyTorch as tensors, in place of a checkpoint's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor
from specjax.utils.errors import CheckpointError, show

_CODES = {name: code for code, name in FLOAT_TYPES.items()} | {"float64": "F32"}


def tensor_of(name: str, array: Any, device: Any | None) -> StoredTensor:
    """An array that is on some device is read on `device`, or on the host if that is None.

    Nothing that is built from the tensor shares the array's memory, which a trainer may change.
    """
    is_torch = hasattr(array, "detach") and hasattr(array, "is_cuda")
    if not is_torch and not isinstance(array, np.ndarray | jax.Array):
        raise CheckpointError(
            f"{show(name)} must be an array of JAX, NumPy or PyTorch, but got {show(array)}."
        )
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype not in _CODES:
        raise CheckpointError(f"{show(name)} must hold floats of 16 bits or more, but is {dtype}.")
    if is_torch and array.is_meta:
        raise CheckpointError(f"{show(name)} is on PyTorch's meta device, and has no values.")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise CheckpointError(f"{show(name)} has been deleted, or donated to a JAX function.")

    def view() -> Any:
        values = _from_torch(array, device) if is_torch else array
        if isinstance(values, np.ndarray):
            return np.asarray(values).view()
        if device is not None:
            return jax.device_put(_whole(values), device)
        return np.asarray(values if values.is_fully_addressable else _whole(values)).view()

    return StoredTensor(tuple(array.shape), _CODES[dtype], lambda: view().copy(), map_file=view)


def _from_torch(tensor: Any, device: Any | None) -> Any:
    tensor = tensor.detach()
    if tensor.is_cuda and device is not None and device.platform == "gpu":
        return jnp.from_dlpack(tensor.contiguous())
    return tensor.cpu().float().numpy()  # as PyTorch gives NumPy no bfloat16


def _whole(array: jax.Array) -> jax.Array:
    """All of the array on one of its own devices. `device_put` would gather it on the host."""
    if not array.is_fully_replicated:
        array = _replicator(array.sharding.mesh)(array)  # type: ignore[attr-defined]
    return array.addressable_data(0)


@functools.cache
def _replicator(mesh: Any) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))

"""Reads `tensor_parallel` and `data_parallel`, and lays the devices out."""

from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from specjax.core.parallel.devices import DeviceMesh, Devices, OneDevice
from specjax.core.parallel.tensor_parallel import DATA, MODEL
from specjax.utils.errors import OptionError, check_integer


def arrange(backend: str, tensor_parallel: Any, data_parallel: Any) -> Devices:
    """By default, as many replicas as all hosts' devices allow. Fewer may fit on this host."""
    everyones, own = jax.devices(backend), jax.local_devices(backend=backend)
    tp_size = 1 if tensor_parallel is None else check_integer("tensor_parallel", tensor_parallel, 1)
    replicas = max(len(everyones) // tp_size, 1)
    if data_parallel is not None:
        replicas = check_integer("data_parallel", data_parallel, 1)
    count = tp_size * replicas
    asked = f"tensor_parallel={tp_size} with data_parallel={replicas} needs {count} devices"
    if count > len(everyones):
        raise OptionError(
            f"{asked}, but JAX has {len(everyones)} of the kind {backend!r}. Lower them, or join "
            "more hosts (--distributed, or jax.distributed.initialize)."
        )
    if count == 1:
        return OneDevice(own[0])
    if len(own) < count < len(everyones):
        raise OptionError(
            f"{asked}. An engine takes either this host's devices, of which there are {len(own)}, "
            f"or all {len(everyones)}. Change one of the two."
        )
    if count == len(everyones):  # in the order that suits their links
        grid = mesh_utils.create_device_mesh(
            (replicas, tp_size), everyones, allow_split_physical_axes=True
        )
    else:
        grid = np.array(own[:count]).reshape(replicas, tp_size)
    return DeviceMesh(Mesh(grid, (DATA, MODEL)))

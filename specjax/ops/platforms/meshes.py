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
    """By default, there are as many replicas as the devices of all hosts allow.

    A smaller mesh must fit on this host alone.
    """
    all_devices = jax.devices(backend)
    local = jax.local_devices(backend=backend)
    tp_size = 1 if tensor_parallel is None else check_integer("tensor_parallel", tensor_parallel, 1)
    replicas = max(len(all_devices) // tp_size, 1)
    if data_parallel is not None:
        replicas = check_integer("data_parallel", data_parallel, 1)
    count = tp_size * replicas
    asked = f"tensor_parallel={tp_size} with data_parallel={replicas} needs {count} devices"
    if count > len(all_devices):
        raise OptionError(
            f"{asked}, but JAX has {len(all_devices)} of the kind {backend!r}. Lower them, or join "
            "more hosts (--distributed, or jax.distributed.initialize)."
        )
    if count == 1:
        return OneDevice(local[0])
    if len(local) < count < len(all_devices):
        raise OptionError(
            f"{asked}. An engine takes either this host's devices, of which there are "
            f"{len(local)}, or all {len(all_devices)}. Change one of the two."
        )
    if count == len(all_devices):  # ordered to suit the interconnect
        grid = mesh_utils.create_device_mesh(
            (replicas, tp_size), all_devices, allow_split_physical_axes=True
        )
    else:
        grid = np.array(local[:count]).reshape(replicas, tp_size)
    return DeviceMesh(Mesh(grid, (DATA, MODEL)))

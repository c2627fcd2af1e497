"""Reads the options of parallelism, and lays the devices out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from specjax.core.parallel.devices import DeviceMesh, Devices, OneDevice
from specjax.core.parallel.pipeline import stages_of
from specjax.core.parallel.tensor_parallel import DATA, MODEL, STAGE, TensorParallel
from specjax.utils.errors import OptionError, check_flag, check_integer

LAYOUT_OPTIONS = ("tensor_parallel", "data_parallel", "pipeline_parallel", "expert_parallel")


class Layout(NamedTuple):
    tensor_parallel: int = 1
    data_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: bool = False

    @classmethod
    def read(cls, options: Mapping[str, Any], num_devices: int) -> "Layout":
        """By default, there are as many replicas as `num_devices` allow."""

        def degree(name: str, default: int = 1) -> int:
            return default if options.get(name) is None else check_integer(name, options[name], 1)

        shards = degree("tensor_parallel")
        stages = degree("pipeline_parallel")
        replicas = degree("data_parallel", max(num_devices // (shards * stages), 1))
        whole_experts = options.get("expert_parallel")
        whole_experts = whole_experts is not None and check_flag("expert_parallel", whole_experts)
        if whole_experts and shards == 1:
            raise OptionError(
                "expert_parallel spreads the experts over the devices of tensor_parallel, which "
                "is 1. Give tensor_parallel too."
            )
        return cls(shards, replicas, stages, whole_experts)

    @property
    def num_devices(self) -> int:
        return self.tensor_parallel * self.data_parallel * self.pipeline_parallel

    @property
    def tp(self) -> TensorParallel:
        return TensorParallel(self.tensor_parallel, self.tensor_parallel, self.expert_parallel)

    def __str__(self) -> str:
        parts = [f"tensor_parallel={self.tensor_parallel}", f"data_parallel={self.data_parallel}"]
        if self.pipeline_parallel > 1:
            parts.append(f"pipeline_parallel={self.pipeline_parallel}")
        if self.expert_parallel:
            parts.append("expert_parallel=True")
        return ", ".join(parts)


def arrange(backend: str, layout: Layout) -> tuple[Devices, ...]:
    """The devices of each stage. A layout that leaves some out must fit on this host alone.

    Neighbouring devices are a replica's shards. Stages lie furthest apart, as they exchange least.
    """
    all_devices = jax.devices(backend)
    local = jax.local_devices(backend=backend)
    count = layout.num_devices
    asked = f"The layout {layout} needs {count} devices"
    if count > len(all_devices):
        more = "join more hosts with jax.distributed, as batch and serve can"
        if backend == "cpu":
            more = f"simulate more with JAX_NUM_CPU_DEVICES={count}"
        raise OptionError(
            f"{asked}, but JAX has {len(all_devices)} of the kind {backend!r}. Lower them, or "
            f"{more}."
        )
    if count == 1:
        return (OneDevice(local[0]),)
    if len(local) < count < len(all_devices):
        raise OptionError(
            f"{asked}. An engine takes either this host's devices, of which there are "
            f"{len(local)}, or all {len(all_devices)}. Change the layout to one of the two."
        )
    shape = (layout.pipeline_parallel, layout.data_parallel, layout.tensor_parallel)
    if count == len(all_devices):  # ordered to suit the interconnect
        grid = mesh_utils.create_device_mesh(shape, all_devices, allow_split_physical_axes=True)
    else:
        grid = np.array(local[:count]).reshape(shape)
    if layout.pipeline_parallel == 1:
        return (DeviceMesh(Mesh(grid[0], (DATA, MODEL))),)
    return stages_of(Mesh(grid, (STAGE, DATA, MODEL)))

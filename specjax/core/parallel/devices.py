"""An engine's devices: placing weights and inputs on them, and fetching results.

A replica is a set of devices that hold one copy of the model and serve their own sequences.
Replicas are data-parallel, and the devices within one are tensor-parallel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from specjax.core.parallel.hosts import Hosts
from specjax.core.parallel.tensor_parallel import DATA, MODEL

Program = Callable[..., Any]
Fetched = list[list[jax.Array]]  # each replica's results
_PER_DEVICE = PartitionSpec((DATA, MODEL))  # every device has its own slice of the first axis


@dataclass(frozen=True)
class OneDevice:
    """A single device. Its methods document the interface that `DeviceMesh` shares."""

    device: Any
    replicas = 1
    tp_size = 1
    hosts = Hosts()
    present = True  # False for devices that are only compiled for

    @property
    def local(self) -> list[Any]:
        return [self.device]

    def place(self, make_shard: Callable[[int], Any], degree: int) -> Any:
        """Puts weights on the devices. `make_shard(i)` makes shard i of `degree`."""
        with jax.default_device(self.device):
            return make_shard(0)

    def replicate(self, weights: list[Any]) -> list[Any]:
        """Copies to every device those weights that `place` did not make."""
        return jax.device_put(weights, self.device)

    def lower(
        self, program: Program, weights: list[Any], arguments: Any, donated: tuple[int, ...]
    ) -> jax.stages.Lowered:
        """Lowers `program(weights, *arguments)`, which is written for one device's shapes."""
        here = make_single_device_sharding(self.device)
        jitted = jax.jit(program, donate_argnums=donated, out_shardings=here)
        return jitted.lower(weights, *arguments)

    def shard_inputs(self, by_replica: Sequence[Any]) -> Any:
        """Makes one argument of a program from each replica's value."""
        return by_replica[0]

    def fetch(self, arrays: Sequence[jax.Array]) -> Fetched:
        """Starts to copy a program's results to the host, ahead of any later program."""
        return [jax.copy_to_host_async(list(arrays))]

    def read(self, array: jax.Array, replica: int, index: Any) -> np.ndarray:
        """`array[index]` of one replica's result. The replica must be on this host."""
        return np.asarray(array[index])


@dataclass(frozen=True)
class DeviceMesh:
    """A mesh of replicas by tensor-parallel devices, with the methods of `OneDevice`.

    The devices' arrays are concatenated along their first axis. If they were stacked on a new axis,
    XLA would copy the KV cache to remove that axis.
    """

    mesh: Mesh
    present = True

    @property
    def replicas(self) -> int:
        return self.mesh.shape[DATA]

    @property
    def tp_size(self) -> int:
        return self.mesh.shape[MODEL]

    @property
    def hosts(self) -> Hosts:
        return Hosts(several=self.mesh.is_multi_process)

    @property
    def local(self) -> list[Any]:
        return self.mesh.local_devices

    @cached_property
    def _local_indices(self) -> dict[Any, int]:
        """Each local device's index in the flattened mesh."""
        local = set(self.local)
        return {device: n for n, device in enumerate(self.mesh.devices.flat) if device in local}

    def _assemble(self, by_device: list[Any], shards: int, spec: PartitionSpec) -> Any:
        """Joins the local devices' pytrees into one of global arrays, in `shards` pieces each."""

        def join(*parts: Any) -> jax.Array:
            placed = jax.device_put(list(parts), list(self._local_indices))
            shape = placed[0].shape
            if spec:
                shape = (shards * shape[0], *shape[1:])
            return jax.make_array_from_single_device_arrays(
                shape, NamedSharding(self.mesh, spec), placed
            )

        return jax.tree.map(join, *by_device)

    def place(self, make_shard: Callable[[int], Any], degree: int) -> Any:
        shards = {}
        for device, number in self._local_indices.items():
            if number % degree not in shards:
                with jax.default_device(device):
                    shards[number % degree] = make_shard(number % degree)
        by_device = [shards[number % degree] for number in self._local_indices.values()]
        spec = PartitionSpec(MODEL) if degree > 1 else PartitionSpec()
        return self._assemble(by_device, self.tp_size, spec)

    def replicate(self, weights: list[Any]) -> list[Any]:
        def replicated(weight: Any) -> Any:
            if getattr(getattr(weight, "sharding", None), "mesh", None) == self.mesh:
                return weight
            return self.place(lambda _: jax.device_get(weight), 1)

        return list(map(replicated, weights))

    def lower(
        self, program: Program, weights: list[Any], arguments: Any, donated: tuple[int, ...]
    ) -> jax.stages.Lowered:
        sharding = NamedSharding(self.mesh, _PER_DEVICE)

        def per_device(local_weights: list[Any], *local_arguments: Any) -> Any:
            # Scalars travel as arrays of one element, so that they have an axis to be sharded on.
            restored = jax.tree.map(
                lambda x, like: x.reshape(like.shape), local_arguments, arguments
            )
            return jax.tree.map(jnp.atleast_1d, program(local_weights, *restored))

        def global_shape(local: Any) -> jax.ShapeDtypeStruct:
            first, *rest = local.shape or (1,)
            shape = (self.mesh.size * first, *rest)
            return jax.ShapeDtypeStruct(shape, local.dtype, sharding=sharding)

        weight_specs = [weight.sharding.spec for weight in weights]
        in_specs = (weight_specs, *[_PER_DEVICE] * len(arguments))
        mapped = jax.shard_map(
            per_device, mesh=self.mesh, in_specs=in_specs, out_specs=_PER_DEVICE, check_vma=False
        )
        jitted = jax.jit(mapped, donate_argnums=donated, out_shardings=sharding)
        return self._lower(jitted, weights, *jax.tree.map(global_shape, arguments))

    def _lower(self, jitted: Any, *arguments: Any) -> jax.stages.Lowered:
        return jitted.lower(*arguments)

    def shard_inputs(self, by_replica: Sequence[Any]) -> Any:
        by_device = [by_replica[number // self.tp_size] for number in self._local_indices.values()]
        return self._assemble(jax.tree.map(np.atleast_1d, by_device), self.mesh.size, _PER_DEVICE)

    def fetch(self, arrays: Sequence[jax.Array]) -> Fetched:
        """Only each replica's first device is read, so that all hosts see the same results."""
        if self.hosts.several:
            return jax.copy_to_host_async(self._gather_firsts(list(arrays)))
        by_replica = [
            [self._first_shard(array, replica) for array in arrays]
            for replica in range(self.replicas)
        ]
        return jax.copy_to_host_async(by_replica)

    @cached_property
    def _gather_firsts(self) -> Program:
        """A program that gives every host the results of each replica's first device."""

        def firsts(arrays: list[jax.Array]) -> Fetched:
            arrays = [x.reshape(self.replicas, self.tp_size, -1, *x.shape[1:]) for x in arrays]
            return [[x[replica, 0] for x in arrays] for replica in range(self.replicas)]

        return jax.jit(firsts, out_shardings=NamedSharding(self.mesh, PartitionSpec()))

    def read(self, array: jax.Array, replica: int, index: Any) -> np.ndarray:
        return np.asarray(self._first_shard(array, replica)[index])

    def _first_shard(self, array: jax.Array, replica: int) -> jax.Array:
        device = self.mesh.devices[replica, 0]
        return next(shard.data for shard in array.addressable_shards if shard.device == device)


Devices = OneDevice | DeviceMesh

"""An engine's devices: placing weights and inputs on them, and fetching results.

A replica is a set of devices that hold one copy of the model and serve their own sequences.
Replicas are data-parallel, and the devices within one are tensor-parallel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from specjax.core.parallel.hosts import Hosts
from specjax.core.parallel.tensor_parallel import DATA, MODEL, TensorParallel

Program = Callable[..., Any]
Fetched = list[list[jax.Array]]  # each replica's results
PER_DEVICE = PartitionSpec((DATA, MODEL))  # every device has its own slice of the first axis


@dataclass(frozen=True)
class OneDevice:
    """A single device. Its methods document the interface that `DeviceMesh` shares."""

    device: Any
    replicas = 1
    tp_size = 1
    num_on_host = 1  # in all stages of a pipeline
    hosts = Hosts()
    present = True  # False for devices that are only compiled for
    is_remote = False  # True for a pipeline's stage that only other hosts hold
    runs_in_turn = False  # True if the host must wait for each program before it sends the next
    shards_span_hosts = False  # True if a tensor-parallel group lies on several hosts

    @property
    def local(self) -> list[Any]:
        """Those on this host."""
        return [self.device]

    @property
    def members(self) -> list[Any]:
        """Those on all hosts."""
        return [self.device]

    def connect(self, tp: TensorParallel) -> None:
        """Opens the connections between hosts that a model with this sharding will use."""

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
    is_remote = False

    @property
    def runs_in_turn(self) -> bool:
        return False

    @property
    def shards_span_hosts(self) -> bool:
        replicas = self.mesh.devices
        return any(len({device.process_index for device in each}) > 1 for each in replicas)

    @property
    def replicas(self) -> int:
        return self.mesh.shape[DATA]

    @property
    def tp_size(self) -> int:
        return self.mesh.shape[MODEL]

    @property
    def num_on_host(self) -> int:
        return len(self.local)

    @property
    def hosts(self) -> Hosts:
        return Hosts(several=self.mesh.is_multi_process)

    @property
    def local(self) -> list[Any]:
        return self.mesh.local_devices

    @property
    def members(self) -> list[Any]:
        return list(self.mesh.devices.flat)

    def connect(self, tp: TensorParallel) -> None:
        """A first collective operation gives up after 30 seconds on CPUs, where later ones wait.

        So it runs while the hosts are known to be together, and not after each one's compiling.
        """
        self.hosts.gather(None)
        if tp.degree > 1 and self.hosts.several:
            zero = np.zeros(1, np.float32)
            all_reduce = self.lower(lambda _, x: tp.sum(x), [], (zero,), ()).compile()
            with self.hosts.connected():
                jax.block_until_ready(all_reduce([], self.shard_inputs([zero] * self.replicas)))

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
        sharding = NamedSharding(self.mesh, PER_DEVICE)

        def per_device(local_weights: list[Any], *local_arguments: Any) -> Any:
            # Scalars travel as arrays of one element, so that they have an axis to be sharded on.
            restored = jax.tree.map(
                lambda x, like: x.reshape(like.shape), local_arguments, arguments
            )
            return jax.tree.map(jnp.atleast_1d, program(local_weights, *restored))

        weight_specs = [weight.sharding.spec for weight in weights]
        in_specs = (weight_specs, *[PER_DEVICE] * len(arguments))
        mapped = jax.shard_map(
            per_device, mesh=self.mesh, in_specs=in_specs, out_specs=PER_DEVICE, check_vma=False
        )
        jitted = jax.jit(mapped, donate_argnums=donated, out_shardings=sharding)
        return self._lower(jitted, weights, *jax.tree.map(self._global_shape, arguments))

    def _global_shape(self, local: Any) -> jax.ShapeDtypeStruct:
        """Of a program's argument, of which each device has its own."""
        first, *rest = local.shape or (1,)
        sharding = NamedSharding(self.mesh, PER_DEVICE)
        return jax.ShapeDtypeStruct((self.mesh.size * first, *rest), local.dtype, sharding=sharding)

    def _weight_shapes(self, shard: Any, degree: int) -> Any:
        """What `place` would return, without the values."""

        def global_shape(local: Any) -> jax.ShapeDtypeStruct:
            shape = local.shape
            spec = PartitionSpec()
            if degree > 1:
                shape = (self.tp_size * shape[0], *shape[1:])
                spec = PartitionSpec(MODEL)
            return jax.ShapeDtypeStruct(shape, local.dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(global_shape, shard)

    def _lower(self, jitted: Any, *arguments: Any) -> jax.stages.Lowered:
        return jitted.lower(*arguments)

    def shard_inputs(self, by_replica: Sequence[Any]) -> Any:
        by_device = [by_replica[number // self.tp_size] for number in self._local_indices.values()]
        return self._assemble(jax.tree.map(np.atleast_1d, by_device), self.mesh.size, PER_DEVICE)

    def zeros_like(self, results: Any) -> Any:
        """Takes a pytree of a program's results, or of their shapes."""
        leaves, structure = jax.tree.flatten(results)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return jax.tree.unflatten(structure, _zeros_program(self.mesh, shapes)())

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
        return gathering_program(self.mesh, first_device=0)

    def read(self, array: jax.Array, replica: int, index: Any) -> np.ndarray:
        return np.asarray(self._first_shard(array, replica)[index])

    def _first_shard(self, array: jax.Array, replica: int) -> jax.Array:
        device = self.mesh.devices[replica, 0]
        return next(shard.data for shard in array.addressable_shards if shard.device == device)


@cache
def _zeros_program(mesh: Mesh, shapes: tuple[Any, ...]) -> Program:
    def zeros() -> list[jax.Array]:
        return [jnp.zeros(shape, dtype) for shape, dtype in shapes]

    return jax.jit(zeros, out_shardings=NamedSharding(mesh, PER_DEVICE))


def gathering_program(mesh: Mesh, first_device: int) -> Program:
    """Gives every host the results of each replica's first device.

    The replicas begin at `first_device` of the flattened mesh.
    """
    firsts = first_device + mesh.shape[MODEL] * np.arange(mesh.shape[DATA])

    def gather(arrays: list[jax.Array]) -> Fetched:
        by_device = [x.reshape(mesh.size, -1, *x.shape[1:]) for x in arrays]
        return [[x[device] for x in by_device] for device in firsts.tolist()]

    return jax.jit(gather, out_shardings=NamedSharding(mesh, PartitionSpec()))


Devices = OneDevice | DeviceMesh

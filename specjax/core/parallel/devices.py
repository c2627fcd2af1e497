"""The devices of an engine, and how programs and arrays get to them and back.

A replica is a set of devices that hold one copy of the model and serve their own sequences.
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
Fetched = list[list[jax.Array]]  # by replica
_EACH = PartitionSpec((DATA, MODEL))


@dataclass(frozen=True)
class OneDevice:
    device: Any
    replicas, tp_size, hosts, present = 1, 1, Hosts(), True

    @property
    def local(self) -> list[Any]:
        return [self.device]

    def place(self, make_shard: Callable[[int], Any], degree: int) -> Any:
        """Weights, from a function that makes each of their `degree` shards."""
        with jax.default_device(self.device):
            return make_shard(0)

    def replicate(self, weights: list[Any]) -> list[Any]:
        """Brings over those that were not made by `place`."""
        return jax.device_put(weights, self.device)

    def lower(
        self, program: Program, weights: list[Any], arguments: Any, donated: tuple[int, ...]
    ) -> jax.stages.Lowered:
        """`program` and `arguments` are as one device sees them."""
        here = make_single_device_sharding(self.device)
        jitted = jax.jit(program, donate_argnums=donated, out_shardings=here)
        return jitted.lower(weights, *arguments)

    def shard_inputs(self, by_replica: Sequence[Any]) -> Any:
        """An argument for a program."""
        return by_replica[0]

    def fetch(self, arrays: Sequence[jax.Array]) -> Fetched:
        """Starts to bring a program's results to the host, ahead of any later program."""
        return [jax.copy_to_host_async(list(arrays))]

    def read(self, array: jax.Array, replica: int, index: Any) -> np.ndarray:
        """A part of one replica's result, which must be on this host."""
        return np.asarray(array[index])


@dataclass(frozen=True)
class DeviceMesh:
    """As `OneDevice`. The devices' own arrays lie end to end along the first axis.

    With an axis of their own, XLA would copy the cache to take that axis off.
    """

    mesh: Mesh
    present = True  # or they are only compiled for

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
    def _numbers(self) -> dict[Any, int]:
        """Each local device's place on the first axis."""
        local = set(self.local)
        return {device: n for n, device in enumerate(self.mesh.devices.flat) if device in local}

    def _assemble(self, by_device: list[Any], copies: int, spec: PartitionSpec) -> Any:
        def join(*parts: Any) -> jax.Array:
            held = jax.device_put(list(parts), list(self._numbers))
            shape = (copies * len(held[0]), *held[0].shape[1:]) if spec else held[0].shape
            return jax.make_array_from_single_device_arrays(
                shape, NamedSharding(self.mesh, spec), held
            )

        return jax.tree.map(join, *by_device)

    def place(self, make_shard: Callable[[int], Any], degree: int) -> Any:
        shards = {}
        for device, number in self._numbers.items():
            if number % degree not in shards:
                with jax.default_device(device):
                    shards[number % degree] = make_shard(number % degree)
        by_device = [shards[number % degree] for number in self._numbers.values()]
        spec = PartitionSpec(MODEL) if degree > 1 else PartitionSpec()
        return self._assemble(by_device, self.tp_size, spec)

    def replicate(self, weights: list[Any]) -> list[Any]:
        def adopted(weight: Any) -> Any:
            if getattr(getattr(weight, "sharding", None), "mesh", None) == self.mesh:
                return weight
            return self.place(lambda _: jax.device_get(weight), 1)

        return list(map(adopted, weights))

    def lower(
        self, program: Program, weights: list[Any], arguments: Any, donated: tuple[int, ...]
    ) -> jax.stages.Lowered:
        def on_each(own_weights: list[Any], *own: Any) -> Any:
            own = jax.tree.map(lambda x, like: x.reshape(like.shape), own, arguments)
            return jax.tree.map(jnp.atleast_1d, program(own_weights, *own))

        def for_all(one: Any) -> jax.ShapeDtypeStruct:
            first, *rest = one.shape or (1,)
            return jax.ShapeDtypeStruct((self.mesh.size * first, *rest), one.dtype, sharding=each)

        each = NamedSharding(self.mesh, _EACH)
        specs = [weight.sharding.spec for weight in weights], *[_EACH] * len(arguments)
        mapped = jax.shard_map(
            on_each, mesh=self.mesh, in_specs=specs, out_specs=_EACH, check_vma=False
        )
        jitted = jax.jit(mapped, donate_argnums=donated, out_shardings=each)
        return self._lower(jitted, weights, *jax.tree.map(for_all, arguments))

    def _lower(self, jitted: Any, *arguments: Any) -> jax.stages.Lowered:
        return jitted.lower(*arguments)

    def shard_inputs(self, by_replica: Sequence[Any]) -> Any:
        by_device = [by_replica[number // self.tp_size] for number in self._numbers.values()]
        return self._assemble(jax.tree.map(np.atleast_1d, by_device), self.mesh.size, _EACH)

    def fetch(self, arrays: Sequence[jax.Array]) -> Fetched:
        """A replica's first device speaks for it, so that hosts cannot see different results."""
        if self.hosts.several:
            return jax.copy_to_host_async(self._gather_firsts(list(arrays)))
        held = [[self._held(array, n) for array in arrays] for n in range(self.replicas)]
        return jax.copy_to_host_async(held)

    @cached_property
    def _gather_firsts(self) -> Program:
        def firsts(arrays: list[jax.Array]) -> Fetched:
            arrays = [x.reshape(self.replicas, self.tp_size, -1, *x.shape[1:]) for x in arrays]
            return [[x[replica, 0] for x in arrays] for replica in range(self.replicas)]

        return jax.jit(firsts, out_shardings=NamedSharding(self.mesh, PartitionSpec()))

    def read(self, array: jax.Array, replica: int, index: Any) -> np.ndarray:
        return np.asarray(self._held(array, replica)[index])

    def _held(self, array: jax.Array, replica: int) -> jax.Array:
        device = self.mesh.devices[replica, 0]
        return next(shard.data for shard in array.addressable_shards if shard.device == device)


Devices = OneDevice | DeviceMesh

"""Pipeline parallelism: the devices of each stage, and the exchanges between stages.

Each stage has a mesh of its own, and runs its own programs. An exchange is a small program on the
meshes of two stages together. Every host goes through the calls of all stages, in one order. Those
of a stage that lies on other hosts only return the shapes of their results.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.core.parallel.devices import (
    PER_DEVICE,
    DeviceMesh,
    Fetched,
    Program,
    gathering_program,
)
from specjax.core.parallel.hosts import Hosts
from specjax.core.parallel.tensor_parallel import DATA, MODEL, STAGE, TensorParallel

_AXES = (STAGE, DATA, MODEL)


@dataclass(frozen=True)
class StageMesh(DeviceMesh):
    """Stage `index` of the `pipeline`, whose axes are stages, replicas and shards."""

    pipeline: Mesh
    index: int

    @property
    def num_on_host(self) -> int:
        return len(self.pipeline.local_devices)

    @property
    def hosts(self) -> Hosts:
        return Hosts(several=self.pipeline.is_multi_process)

    @property
    def runs_in_turn(self) -> bool:
        """Between hosts of CPUs, a collective operation blocks a thread of XLA's for each device.

        There may be no more threads than devices, so two programs at once could deadlock.
        """
        return self.hosts.several and self.local[0].platform == "cpu"

    def receive(self, arrays: Any, source: "StageMesh") -> Any:
        """Gives each device the pytree that its counterpart in the stage `source` holds."""
        leaves, structure = jax.tree.flatten(arrays)
        if not (self.is_remote and source.is_remote):
            pair = _mesh_of((source.mesh, self.mesh))
            exchanged = exchange_program(pair)(_with_blanks(leaves, source, [self], pair))
            leaves = _own_part(self._in_turn(exchanged), self, leaves)
        return jax.tree.unflatten(structure, leaves)

    def fetch(self, arrays: Sequence[jax.Array]) -> Fetched:
        if not self.hosts.several:
            return super().fetch(arrays)
        others = [each for each in stages_of(self.pipeline) if each.index != self.index]
        joined = _with_blanks(list(arrays), self, others, self.pipeline)
        return jax.copy_to_host_async(self._in_turn(self._gather_firsts(joined)))

    def _in_turn(self, exchanged: Any) -> Any:
        if self.runs_in_turn:
            jax.block_until_ready(exchanged)
        return exchanged

    @cached_property
    def _gather_firsts(self) -> Program:
        return gathering_program(self.pipeline, first_device=self.index * self.mesh.size)


class _Traced(NamedTuple):
    """Takes the place of a remote stage's lowered program, and of its compiled one."""

    out_info: Any  # the shapes of its results

    def compile(self, options: Any = None) -> "_Traced":
        return self

    def __call__(self, *arguments: Any) -> Any:
        return self.out_info


@dataclass(frozen=True)
class RemoteStage(StageMesh):
    """A stage with no device on this host. Its arrays are only `ShapeDtypeStruct`s."""

    is_remote = True

    @property
    def local(self) -> list[Any]:
        """Devices of other stages, which show what kind the stage's own are."""
        return self.pipeline.local_devices

    def connect(self, tp: TensorParallel) -> None:
        self.hosts.gather(None)

    def place(self, make_shard: Callable[[int], Any], degree: int) -> Any:
        return self._weight_shapes(make_shard(0), degree)

    def _lower(self, jitted: Any, *arguments: Any) -> Any:
        return _Traced(jitted.eval_shape(*arguments))

    def zeros_like(self, results: Any) -> Any:
        return results

    def shard_inputs(self, by_replica: Sequence[Any]) -> Any:
        return jax.tree.map(lambda x: self._global_shape(np.asarray(x)), by_replica[0])


@functools.cache
def stages_of(pipeline: Mesh) -> tuple[StageMesh, ...]:
    stages = []
    for index, devices in enumerate(pipeline.devices):
        mesh = Mesh(devices, (DATA, MODEL))
        kind = StageMesh if mesh.local_devices else RemoteStage
        stages.append(kind(mesh, pipeline, index))
    return tuple(stages)


def connect_stages(stages: Sequence[StageMesh]) -> None:
    """Opens each connection that a step will use; see `DeviceMesh.connect`."""
    *earlier, last = stages
    routes = [*zip(earlier, stages[1:], strict=True), *((last, stage) for stage in earlier)]
    with last.hosts.connected():
        for source, destination in routes:
            zeros = source.shard_inputs([np.zeros(1, np.int32)] * source.replicas)
            received = destination.receive(zeros, source)
            jax.block_until_ready(destination.fetch([received]))


@functools.cache
def exchange_program(pair: Mesh) -> Any:
    """Moves a list of arrays from the first of two stages to the second."""
    spec = PartitionSpec(_AXES)
    send = partial(jax.lax.ppermute, axis_name=STAGE, perm=[(0, 1)])
    return jax.jit(jax.shard_map(send, mesh=pair, in_specs=spec, out_specs=spec, check_vma=False))


@functools.cache
def _mesh_of(stages: tuple[Mesh, ...]) -> Mesh:
    return Mesh(np.stack([stage.devices for stage in stages]), _AXES)


def _with_blanks(
    arrays: list[Any], owner: StageMesh, others: Sequence[StageMesh], mesh: Mesh
) -> list[jax.Array]:
    """Arrays on the `mesh` of several stages, which hold zeros on all but the `owner`."""
    by_stage = [each.zeros_like(arrays) for each in others if not each.is_remote]
    if not owner.is_remote:
        by_stage.append(arrays)
    sharding = NamedSharding(mesh, PartitionSpec(_AXES))
    joined: list[jax.Array] = []
    for parts in zip(*by_stage, strict=True):
        first, *rest = parts[0].shape
        shards = [shard.data for part in parts for shard in part.addressable_shards]
        shape = (mesh.shape[STAGE] * first, *rest)
        joined.append(jax.make_array_from_single_device_arrays(shape, sharding, shards))
    return joined


def _own_part(joined: list[jax.Array], stage: StageMesh, like: list[Any]) -> list[Any]:
    """The `stage`'s own part of arrays that lie on several stages."""
    if stage.is_remote:
        return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like]
    sharding = NamedSharding(stage.mesh, PER_DEVICE)
    parts = []
    for array, original in zip(joined, like, strict=True):
        shards = [each.data for each in array.addressable_shards if each.device in stage.local]
        parts.append(jax.make_array_from_single_device_arrays(original.shape, sharding, shards))
    return parts

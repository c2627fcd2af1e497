"""Describes accelerators, so that programs can be compiled for them without the hardware."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from specjax.core.arrays import size_in_bytes
from specjax.core.parallel.devices import DeviceMesh
from specjax.core.parallel.hosts import Hosts
from specjax.core.parallel.tensor_parallel import DATA, MODEL
from specjax.jobs.compile import compilers
from specjax.ops.platforms.gpu_memory import GPU_MEMORY_SHARE


class Links(NamedTuple):
    """Bytes per second that a device can send."""

    near: float  # to the devices of its own host or slice
    group: int = 256  # how many such devices there are
    far: float = 25e9  # to any other


@dataclass(frozen=True)
class Chip:
    """Its speeds are the peaks that its maker states."""

    platform: str
    device_kind: str
    memory: int  # the bytes that JAX may use
    bandwidth: float  # bytes per second
    model: str  # the compiler's name for the chip
    flops: float  # in bfloat16
    links: Links
    compute_capability: str | None = None
    cores: int = 1  # of a TPU, that work as one device


def _gpu(
    name: str, gibibytes: float, bandwidth: float, flops: float, nvlink: float, capability: str
) -> Chip:
    """In hosts of eight, with a network card for each."""
    memory = int(GPU_MEMORY_SHARE * gibibytes * 2**30)
    links = Links(nvlink, group=8, far=25e9 if name == "A100" else 50e9)
    return Chip("gpu", f"NVIDIA {name}", memory, bandwidth, name.lower(), flops, links, capability)


def _tpu(
    kind: str, gibibytes: float, bandwidth: float, model: str, flops: float, link: float
) -> Chip:
    cores = 2 if model == "v5p" else 1
    memory = int(gibibytes * 2**30)
    return Chip("tpu", kind, memory, bandwidth, model, flops, Links(link), cores=cores)


CHIPS = {
    "tpu-v5e": _tpu("TPU v5 lite", 15.75, 819e9, "v5e", 197e12, 200e9),
    "tpu-v5p": _tpu("TPU v5", 95, 2765e9, "v5p", 459e12, 600e9),
    "tpu-v6e": _tpu("TPU v6 lite", 31.25, 1640e9, "v6e", 918e12, 400e9),
    # A device is one of the chip's two halves, each of which has its own memory.
    "tpu-7x": _tpu("TPU7x", 94.75, 3690e9, "tpu7x", 1153e12, 300e9),
    "cuda": _gpu("H100", 79.2, 3350e9, 989e12, 450e9, "9.0"),
    "cuda-h200": _gpu("H200", 139.8, 4800e9, 989e12, 450e9, "9.0"),
    "cuda-a100": _gpu("A100", 79.2, 2039e9, 312e12, 300e9, "8.0"),
    "cuda-b200": _gpu("B200", 178.3, 7700e9, 2250e12, 900e9, "10.0"),
    # A device is one core: on Trainium2 a logical one, of which a chip has four.
    "neuron": Chip("neuron", "NC_v3d", 24 * 2**30, 725e9, "trn2", 167e12, Links(128e9, 64)),
    "neuron-trn1": Chip("neuron", "NC_v2", 16 * 2**30, 410e9, "trn1", 95e12, Links(192e9, 32)),
    "neuron-inf2": Chip("neuron", "NC_v2", 16 * 2**30, 410e9, "inf2", 95e12, Links(48e9, 24)),
}
MAX_CHIPS = 256


@dataclass(eq=False)
class _FakeDevice:
    """Has those attributes of a JAX device that an engine reads."""

    chip: Chip
    bytes_in_use: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chip, name)

    def memory_stats(self) -> dict[str, int]:
        return {"bytes_limit": self.chip.memory, "bytes_in_use": self.bytes_in_use}


@dataclass(frozen=True)
class AbsentDevices(DeviceMesh):
    """One replica of chips that are not present, or one stage of it.

    Its arrays are only `ShapeDtypeStruct`s. Its mesh is abstract, unless the chip's compiler is
    installed.
    """

    fake_device: _FakeDevice = field(kw_only=True)
    present = False

    @classmethod
    def of(cls, chip: Chip, count: int) -> "AbsentDevices":
        mesh: Any
        if devices := compilers.targets(chip.platform, chip.model, count):
            mesh = Mesh(np.array(devices[:count]).reshape(1, count), (DATA, MODEL))
        else:
            kind = AbstractDevice(chip.device_kind, chip.cores, chip.platform)  # type: ignore[call-arg,unused-ignore]
            mesh = AbstractMesh((1, count), (DATA, MODEL), abstract_device=kind)
        return cls(mesh, fake_device=_FakeDevice(chip))

    @property
    def compiles(self) -> bool:
        """Whether programs can be compiled, and not only lowered."""
        return isinstance(self.mesh, Mesh)

    @property
    def hosts(self) -> Hosts:
        return Hosts()

    @property
    def local(self) -> list[Any]:
        return [self.fake_device]

    def place(self, make_shard: Callable[[int], Any], degree: int) -> Any:
        shard = make_shard(0)
        self.fake_device.bytes_in_use += size_in_bytes(shard)
        return self._weight_shapes(shard, degree)

    def _lower(self, jitted: Any, *arguments: Any) -> jax.stages.Lowered:
        platform = "cuda" if self.fake_device.platform == "gpu" else self.fake_device.platform
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jitted.trace(*arguments).lower(lowering_platforms=(platform,))

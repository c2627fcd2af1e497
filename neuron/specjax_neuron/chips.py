"""What AWS documents of each chip: a core's memory, and how many cores can work together."""

from typing import Any

# The tensor-parallel degrees that the runtime supports, from NxD Inference's feature guide. The
# runtime's release notes add 4 on Trn1, and AWS's guide to LLM inference adds 12 on Inf2.
_MESH_SIZES = {
    "trn2": (1, 2, 4, 8, 16, 32, 64),
    "trn1": (1, 2, 4, 8, 16, 32),
    "inf2": (1, 2, 4, 8, 12, 24),
}
# Trn1 and Inf2 have the same kind of core, so JAX does not tell them apart.
_CHIPS_BY_KIND = {"NC_v2": ("trn1", "inf2"), "NC_v3d": ("trn2",), "cpu": tuple(_MESH_SIZES)}
# A kind that ends in "d" is two physical cores that work as one. Otherwise, from Trainium2 on, two
# cores share a bank. AWS does not give the names of Trainium3's kinds, so they follow that pattern.
_GIBIBYTES_BY_KIND = {"NC_v2": 16, "NC_v3": 12, "NC_v3d": 24, "NC_v4": 18, "NC_v4d": 36}


def mesh_sizes(device: Any) -> tuple[int, ...]:
    """The numbers of cores that form a mesh. It is empty if AWS gives none for such a device.

    A CPU simulates any chip, and a device that is only compiled for names its `model`.
    """
    if hasattr(device, "model"):
        return _MESH_SIZES[device.model]
    chips = _CHIPS_BY_KIND.get(device.device_kind, ())
    return tuple(sorted({size for chip in chips for size in _MESH_SIZES[chip]}))


def core_memory(device: Any) -> int | None:
    """In bytes, or None for a CPU or an unknown kind of core."""
    gibibytes = _GIBIBYTES_BY_KIND.get(device.device_kind)
    return None if gibibytes is None else gibibytes * 2**30

"""Takes arrays off their devices, and puts them back."""

import tempfile
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.utils.errors import SpecjaxError, summary


class Offloaded(NamedTuple):
    shape: tuple[int, ...]
    sharding: Any
    shards: dict[Any, np.ndarray]  # by their index in the array, so replicas share one

    def restore(self) -> jax.Array:
        def read(index: Any) -> np.ndarray:
            return np.array(self.shards[_key(index, self.shape)])

        return jax.make_array_from_callback(self.shape, self.sharding, read)


def offload(arrays: list[jax.Array], to_disk: bool) -> list[Offloaded]:
    """Copies them to the host's memory, or to a temporary file that has no name."""
    offloaded = []
    for array in arrays:
        shards = {_key(each.index, array.shape): each.data for each in array.addressable_shards}
        # On a CPU this is a view. Elsewhere it is a copy that the array also keeps until it goes.
        on_host = {key: np.asarray(data) for key, data in shards.items()}
        offloaded.append(Offloaded(array.shape, array.sharding, on_host))
    if to_disk and offloaded:
        _move_to_disk([each.shards for each in offloaded])
    return offloaded


def _key(index: tuple[slice, ...], shape: tuple[int, ...]) -> Any:
    return tuple(part.indices(size) for part, size in zip(index, shape, strict=True))


def _move_to_disk(holders: list[dict[Any, np.ndarray]]) -> None:
    try:
        with tempfile.TemporaryFile() as file:
            for shards in holders:
                for data in shards.values():
                    file.write(data.ravel().view(np.uint8).data)
            file.flush()
            mapped = np.memmap(file, np.uint8, "r")
    except OSError as error:
        raise SpecjaxError(
            f"The weights cannot be written to {tempfile.gettempdir()} ({summary(error)}). Set "
            "TMPDIR to a folder that has room for them."
        ) from error
    start = 0
    for shards in holders:
        for key, data in shards.items():
            shards[key] = mapped[start : start + data.nbytes].view(data.dtype).reshape(data.shape)
            start += data.nbytes

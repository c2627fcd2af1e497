"""The arrays that an engine's programs take as their weights."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax

from specjax.decode.state import Models
from specjax.engine.weights.offload import Offloaded, offload
from specjax.engine.weights.updates import Update
from specjax.models.target import Target
from specjax.ops.api import Platform
from specjax.ops.lowering import FlatModules


class ResidentWeights:
    """Programs hold these lists of arrays, so a change to a list reaches all of them."""

    def __init__(
        self, models: Models, earlier_stages: Sequence[Target], platform: Platform
    ) -> None:
        self.earlier_stages = [
            FlatModules(stage, platform.on_stage(index))
            for index, stage in enumerate(earlier_stages)
        ]
        self.both_models = FlatModules(models, platform)
        placed = self.both_models.modules
        target_alone = placed._replace(drafter=placed.hidden_state_buffer)
        self.target_alone = FlatModules(target_alone, platform)
        self._platform = platform

    @jax.enable_x64(False)
    def update(self, updates: list[Update]) -> None:
        """The old arrays stay until all of the new ones are made."""
        arrays = self._arrays
        for placement, indices, tensors in updates:
            made = placement.remake(tensors, partial(self._on_devices, indices))
            # The wait bounds the memory, and lets the caller change its arrays afterwards.
            made = jax.block_until_ready(placement.weights.platform.devices.replicate(made))
            for index, array in zip(indices, made, strict=True):
                arrays[index] = array
        self._hold(arrays)

    def offload(self) -> None:
        """A CPU's memory is the host's, so its weights go to a file."""
        arrays = self._arrays
        indices = [index for index, each in enumerate(arrays) if isinstance(each, jax.Array)]
        to_disk = self._platform.device.platform == "cpu"
        offloaded = offload([arrays[index] for index in indices], to_disk)
        for index, each in zip(indices, offloaded, strict=True):
            arrays[index] = each
        self._hold(arrays)

    def restore(self) -> None:
        self._hold(self._on_devices(range(len(self._arrays))))

    @property
    def _arrays(self) -> list[Any]:
        """Those of each stage in turn, and then the drafter's."""
        return [
            array for each in (*self.earlier_stages, self.both_models) for array in each.weights
        ]

    def _on_devices(self, indices: Iterable[int]) -> list[jax.Array]:
        arrays = self._arrays
        held = (arrays[index] for index in indices)
        return [each.restore() if isinstance(each, Offloaded) else each for each in held]

    def _hold(self, arrays: list[Any]) -> None:
        for stage in self.earlier_stages:
            count = len(stage.weights)
            stage.weights[:] = arrays[:count]
            arrays = arrays[count:]
        self.both_models.weights[:] = arrays
        # The target's arrays come before the drafter's.
        self.target_alone.weights[:] = arrays[: len(self.target_alone.weights)]

"""Compiles a function of some modules for a platform's devices, outside any engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from specjax.ops.api import Platform
from specjax.ops.lowering import FlatModules


class Stepper:
    """Compiles `step(modules, state, inputs, other_state)`, and keeps its state on the devices.

    `step` returns the new state and a pytree of arrays, which are copied to the host. `other_state`
    is the state of the stepper `reads`, or None.

    Every replica gets the same `inputs`, and only the first one's results are returned, so all
    hosts see the same numbers.
    """

    @jax.enable_x64(False)
    def __init__(
        self,
        name: str,
        platform: Platform,
        modules: Any,
        initial_state: Callable[[Any], Any],
        step: Callable[..., tuple[Any, Any]],
        example_inputs: Any,
        reads: "Stepper | None" = None,
    ) -> None:
        self._devices = platform.devices
        self._reads = reads
        flat = FlatModules(modules, platform)
        self.state_shapes: Any = jax.eval_shape(partial(initial_state, modules))
        other_shapes = reads.state_shapes if reads else None
        arguments = self.state_shapes, example_inputs, other_shapes
        self._step = flat.compile(name, step, arguments, donated=(1,))
        make_state = flat.compile(f"{name}-state", initial_state, ())
        self.state: Any = make_state()

    @jax.enable_x64(False)
    def __call__(self, inputs: Any) -> Any:
        devices = self._devices
        other_state = self._reads.state if self._reads else None
        with devices.hosts.connected():
            sharded = devices.shard_inputs([inputs] * devices.replicas)
            self.state, results = self._step(self.state, sharded, other_state)
            arrays, structure = jax.tree.flatten(results)
            return jax.tree.unflatten(structure, map(np.asarray, devices.fetch(arrays)[0]))

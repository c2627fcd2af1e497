"""Compiles a function of some modules for a platform's devices, outside any engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from specjax.ops.api import Platform


class Stepper:
    """Carries a state on the devices through calls of `step(modules, state, inputs, held)`.

    `step` returns the new state and a list of arrays, which go to the host. Every replica is given
    the same `inputs`, and the first one's results count, so all hosts see the same numbers. `held`
    is the state of the stepper `reads`, if there is one.
    """

    @jax.enable_x64(False)
    def __init__(
        self,
        name: str,
        platform: Platform,
        modules: Any,
        initial_state: Callable[[Any], Any],
        step: Callable[..., tuple[Any, list[jax.Array]]],
        example_inputs: Any,
        reads: "Stepper | None" = None,
    ) -> None:
        self._platform, self._reads = platform, reads
        self.state_shapes: Any = jax.eval_shape(partial(initial_state, modules))
        arguments = self.state_shapes, example_inputs, reads and reads.state_shapes
        self._step = self._compile(name, step, modules, arguments, donated=(1,))
        self.state: Any = self._compile(f"{name}-state", initial_state, modules, (), donated=())()

    @jax.enable_x64(False)
    def __call__(self, inputs: Any) -> list[np.ndarray]:
        devices = self._platform.devices
        held = self._reads and self._reads.state
        with devices.hosts.connected():
            spread = devices.shard_inputs([inputs] * devices.replicas)
            self.state, results = self._step(self.state, spread, held)
            return [np.asarray(array) for array in devices.fetch(results)[0]]

    def _compile(
        self,
        name: str,
        function: Callable[..., Any],
        modules: Any,
        arguments: tuple[Any, ...],
        donated: tuple[int, ...],
    ) -> Callable[..., Any]:
        platform = self._platform
        weights, structure = jax.tree.flatten(modules)
        weights = platform.devices.replicate(weights)

        def program(leaves: list[Any], *rest: Any) -> Any:
            return function(jax.tree.unflatten(structure, leaves), *rest)

        lowered = platform.devices.lower(program, weights, arguments, donated)
        if platform.ahead_of_time:
            platform.ahead_of_time.check(name, lowered)
        return partial(lowered.compile(dict(platform.compiler_options)), weights)

"""Turns a function of some modules into a program for a platform's devices."""

import re
from functools import partial
from typing import Any, NamedTuple

import jax

from specjax.core.parallel.devices import Program
from specjax.ops.api import Platform
from specjax.utils.errors import OptionError, summary

_UNKNOWN_PLATFORM = re.compile(r"not found for platform|not supported on|require devices")


class Lowered(NamedTuple):
    program: jax.stages.Lowered
    results: Any  # their shapes, as one device sees them
    platform: Platform

    def check(self, name: str) -> None:
        """Raises if the platform is known to be unable to run the program."""
        if self.platform.ahead_of_time:
            self.platform.ahead_of_time.check(name, self.program)

    def compile(self) -> jax.stages.Compiled:
        """The result takes the list of weights, then the function's other arguments."""
        return self.program.compile(dict(self.platform.compiler_options))


class FlatModules:
    """Modules as a list of weights on the devices.

    Flattening modules takes milliseconds, so it is done once, and each trace rebuilds them.
    """

    def __init__(self, modules: Any, platform: Platform) -> None:
        weights, self._structure = jax.tree.flatten(modules)
        self.weights = platform.devices.replicate(weights)
        self._platform = platform

    @property
    def modules(self) -> Any:
        return jax.tree.unflatten(self._structure, self.weights)

    @jax.enable_x64(False)  # the caller's program may have turned it on
    def lower(
        self, function: Program, arguments: tuple[Any, ...], donated: tuple[int, ...] = ()
    ) -> Lowered:
        """`function` takes the modules, then `arguments`. In `donated`, the modules count as 0."""
        result_shapes = []

        def program(weights: list[Any], *rest: Any) -> Any:
            results = function(jax.tree.unflatten(self._structure, weights), *rest)
            result_shapes.append(jax.tree.map(shape_of, results))
            return results

        try:
            lowered = self._platform.devices.lower(program, self.weights, arguments, donated)
        except (NotImplementedError, ValueError) as error:
            # JAX lowers callbacks and kernels only for the platforms that it knows.
            if not self._platform.ahead_of_time or not _UNKNOWN_PLATFORM.search(str(error)):
                raise
            raise OptionError(
                f"A program cannot run on this platform, since it has a callback or a kernel "
                f"({summary(error)}). Choose another drafter."
            ) from error
        return Lowered(lowered, result_shapes[0], self._platform)

    def compile(
        self,
        name: str,
        function: Program,
        arguments: tuple[Any, ...],
        donated: tuple[int, ...] = (),
    ) -> Program:
        """As `lower`, but the result is ready to be called with the other arguments."""
        lowered = self.lower(function, arguments, donated)
        lowered.check(name)
        return partial(lowered.compile(), self.weights)


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jax.typeof(value).shape, jax.typeof(value).dtype)

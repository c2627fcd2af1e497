"""The steps of decode/round.py, compiled for each shape when it is first needed."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from specjax.core.platform import Platform
from specjax.decode.round import Method, Models, State, decode_round, initial_state, prefill
from specjax.engine.batch import build_batch
from specjax.models.target import Capacity

logger = logging.getLogger("specjax")


class Buckets:
    """The platform's sizes below `largest`, and `largest` itself."""

    def __init__(self, sizes: tuple[int, ...], largest: int) -> None:
        self.sizes = (*(size for size in sizes if size < largest), largest)

    def fit(self, size: int) -> int:
        return next((bucket for bucket in self.sizes if bucket >= size), self.sizes[-1])


class Programs:
    def __init__(
        self, models: Models, method: Method, platform: Platform, capacity: Capacity, max_slots: int
    ) -> None:
        # Flattening modules is slow, so it is done once and they are rebuilt inside each trace.
        weights, self._structure = jax.tree.flatten(models)
        self._weights = jax.device_put(weights, platform.device)
        self._method, self._capacity = method, capacity
        self._placement = jax.sharding.SingleDeviceSharding(platform.device)
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self.batches = Buckets(platform.batch_buckets, capacity.seats - 1)
        self.chunks = Buckets(platform.chunk_buckets, min(platform.chunk_buckets[-1], max_slots))
        self.contexts = Buckets(platform.context_buckets, max_slots)

    def initial_state(self) -> Callable[[], State]:
        step = partial(initial_state, capacity=self._capacity)
        return self._get(("state",), None, lambda: self._lower(step, (), ()))

    def prefill(self, rows: int, context: int) -> Callable[..., State]:
        def lower() -> Any:
            arguments = self._state_shapes, self._padding(1, context), np.zeros(1, np.int32)
            return self._lower(partial(prefill, self._method, rows), arguments, donated=(1,))

        return self._get(("prefill", rows, context), f"prefill for {rows} tokens at a time", lower)

    def round(self, batch: int, context: int) -> Callable[..., Any]:
        lower = partial(self.lower_round, batch, context)
        return self._get(("round", batch, context), f"the round for a batch of {batch}", lower)

    def lower_round(self, batch: int, context: int) -> Any:
        arguments = self._state_shapes, self._padding(batch, context)
        return self._lower(partial(decode_round, self._method), arguments, donated=(1, 2))

    def compile_all(self) -> None:
        self.initial_state()
        for context in self.contexts.sizes:
            for rows in self.chunks.sizes:
                self.prefill(rows, context)
            for batch in self.batches.sizes:
                self.round(batch, context)

    @cached_property
    @jax.enable_x64(False)
    def _state_shapes(self) -> State:
        models = jax.tree.unflatten(self._structure, self._weights)
        return jax.eval_shape(partial(initial_state, models, self._capacity))

    def _padding(self, batch: int, context: int) -> Any:
        return build_batch([], batch, context, self._capacity.page_size)

    @jax.enable_x64(False)  # the caller's program may have turned it on
    def _lower(
        self, step: Callable[..., Any], arguments: tuple[Any, ...], donated: tuple[int, ...]
    ) -> Any:
        structure = self._structure

        def program(weights: list[Any], *rest: Any) -> Any:
            return step(jax.tree.unflatten(structure, weights), *rest)

        jitted = jax.jit(program, donate_argnums=donated, out_shardings=self._placement)
        return jitted.lower(self._weights, *arguments)

    def _get(self, key: tuple[Any, ...], title: str | None, lower: Callable[[], Any]) -> Any:
        if key not in self._compiled:
            if title:
                logger.info("Compiling %s", title)
            self._compiled[key] = partial(lower().compile(), self._weights)
        return self._compiled[key]

"""Lowers and compiles all that an engine would, from configs alone."""

import dataclasses
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import size_in_bytes
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.tree_shape import Shape
from specjax.engine.config import ENGINE_OPTIONS
from specjax.engine.engine import Engine
from specjax.engine.runner.program_keys import Kind, ProgramKey, Stage
from specjax.engine.runner.programs import compiler_threads
from specjax.engine.scheduling.cache_sizing import bytes_per_page
from specjax.jobs.compile.chips import CHIPS, MAX_CHIPS, AbsentDevices, Chip
from specjax.jobs.compile.compilers import without_hardware
from specjax.jobs.compile.report import CompileReport, ProgramReport
from specjax.models.loading.load import with_dummy_weights
from specjax.ops.api import Platform
from specjax.ops.lowering import Lowered
from specjax.ops.pallas.kernels import with_attention
from specjax.ops.platforms.plugins import find_plugin, resolve_platform_options
from specjax.ops.platforms.select import xla_platform
from specjax.utils.errors import NoRoomError, check_choice, check_integer, check_names, summary
from specjax.utils.files import make_folder, replacing
from specjax.utils.progress import progress_bar

OPTIONS = tuple(name for name in ENGINE_OPTIONS if name not in ("lora", "data_parallel"))
ATTENTIONS = "auto", "xla", "pallas"
_OF_THE_PLATFORM = "platform", "platform_options", "attention", "tensor_parallel", "data_parallel"


def compile(
    model: str | os.PathLike[str],
    *,
    platform: str,
    dump: str | os.PathLike[str] | None = None,
    **options: Any,
) -> CompileReport:
    """Takes an `Engine`'s options, and no weights or accelerator. See docs/accelerators.md."""
    check_names(options, ("dump", *OPTIONS), "compile")
    chip = CHIPS[check_choice("platform", platform, CHIPS)]
    folder = None if dump is None else make_folder("dump", dump)
    with without_hardware():
        try:
            return CompileJob(model, chip, options).carry_out(folder)
        except NoRoomError as error:
            return CompileReport(
                f"{os.fspath(model)} on {chip.device_kind}", chip.memory, problem=str(error)
            )


def absent_platform(chip: Chip, count: Any, options: dict[str, Any]) -> Platform:
    count = check_integer("tensor_parallel", 1 if count is None else count, 1, MAX_CHIPS)
    attention = check_choice("attention", options.get("attention", "auto"), ATTENTIONS)
    devices = AbsentDevices.of(chip, count)
    plugin, device = find_plugin(chip.platform), devices.fake_device
    platform = plugin.platform(device, options) if plugin else xla_platform(device)
    platform = dataclasses.replace(platform, devices=devices, tp=TensorParallel(count, count))
    return with_attention(platform, attention)


class CompileJob:
    """An engine without weights."""

    def __init__(self, model: Any, chip: Chip, options: dict[str, Any]) -> None:
        options = resolve_platform_options(options | {"platform": chip.platform})
        self._chip, self._plugin = chip, find_plugin(chip.platform)
        self._platform: Any = absent_platform(chip, options.get("tensor_parallel"), options)
        options = {name: value for name, value in options.items() if name not in _OF_THE_PLATFORM}
        self._target = with_dummy_weights(Checkpoint.of_target(model, options))
        self._engine = Engine(self._target, platform=self._platform, **options)
        self.programs = self._engine.with_core(lambda core: core.runner.programs)
        self.lowering = self.programs.lowering
        self._capacity = self.lowering.capacity
        self.shard = jax.tree.map(_on_one_chip, self.lowering.models)
        self._page_bytes = bytes_per_page(self.lowering.models, self._capacity.page_size)

    def _seconds(self, shape: Shape, tokens: int) -> float:
        """A drafter's weights are read once for each level of the tree."""
        pages = min(math.ceil(tokens / self._capacity.page_size), self._capacity.pages)
        target, drafter = self.shard
        weights = target.bytes_per_pass + shape.depth * size_in_bytes(drafter)
        return (weights + pages * self._page_bytes) / self._chip.bandwidth

    def carry_out(self, folder: Path | None) -> CompileReport:
        devices, capacity, problem = self._platform.devices, self._capacity, None
        found: list[ProgramReport] = []
        try:
            found.extend(self._each_program(folder))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            problem = f"The compiler says: {summary(error)}"
        chips = f"{devices.tp_size} chip{'s' * (devices.tp_size > 1)}"
        engine, name = self._engine, self._target.name
        return CompileReport(
            title=f"{name}, drafter {engine.drafter!r}; {engine.kernels}; {chips}",
            memory_bytes=self._chip.memory,
            weight_bytes=size_in_bytes(self.shard),
            cache_bytes=size_in_bytes(self.lowering.state_shapes),
            cache_tokens=(capacity.pages - 1) * capacity.page_size,
            max_model_len=engine.max_model_len,
            compiled=bool(found) and all(program.compiled for program in found),
            checked=self._platform.ahead_of_time is not None,
            programs=found,
            problem=problem,
        )

    def _each_program(self, folder: Path | None) -> Iterator[ProgramReport]:
        """Some compile while the next is lowered."""
        keys = list(self.programs.keys)
        workers = compiler_threads()
        pending: deque[Future[ProgramReport]] = deque()
        title = "Compiling" if self._platform.devices.compiles else "Lowering"
        with (
            progress_bar(title, len(keys), unit=" programs") as bar,
            ThreadPoolExecutor(workers) as pool,
        ):
            for number, key in enumerate(keys, start=1):
                name = self.programs.keys.name(key)
                lowered = self.lowering.lower(key)
                stem = folder / f"{self._chip.model}-{name}" if folder else None
                if stem:
                    with replacing(Path(f"{stem}.mlir")) as temporary:
                        temporary.write_text(lowered.program.as_text(), "utf-8")
                lowered.check(name)
                pending.append(pool.submit(self._finish, key, lowered, stem))
                while len(pending) > (workers if number < len(keys) else 0):
                    yield pending.popleft().result()
                    bar.update()

    def _finish(self, key: ProgramKey, lowered: Lowered, stem: Path | None) -> ProgramReport:
        compiled, scratch = self._platform.devices.compiles, None
        if compiled:
            scratch = scratch_bytes(lowered.compile(), key.kind)
        elif self._plugin:
            compiled = self._plugin.compile_offline(lowered.program, self._chip.model, stem)
        seconds = None
        if key.kind == Kind.ROUND and key.shape and key.stage != Stage.COMMIT:
            seconds = self._seconds(key.shape, 0), self._seconds(key.shape, key.batch * key.context)
        return ProgramReport(self.programs.keys.name(key), scratch, seconds, compiled)


def scratch_bytes(compiled: Any, kind: Kind) -> int:
    """A program's code, its temporaries, and those of its results that replace no argument."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    if kind == Kind.STATE:  # whose result is the KV cache, which is counted apart
        results = 0
    return memory.generated_code_size_in_bytes + memory.temp_size_in_bytes + results


def _on_one_chip(weight: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(weight.sharding.shard_shape(weight.shape), weight.dtype)

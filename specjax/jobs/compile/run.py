"""Lowers and compiles every program of an engine, from the model's config and no weights."""

import dataclasses
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import jax

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import size_in_bytes
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.engine.config import ENGINE_OPTIONS
from specjax.engine.engine import Engine
from specjax.engine.runner.program_keys import Kind, Phase, ProgramKey
from specjax.engine.runner.programs import compiler_threads
from specjax.engine.scheduling.cache_sizing import bytes_per_page
from specjax.jobs.compile.chips import CHIPS, MAX_CHIPS, AbsentDevices, Chip
from specjax.jobs.compile.compilers import without_hardware
from specjax.jobs.compile.launches import count_launches
from specjax.jobs.compile.report import CompileReport, ProgramReport
from specjax.models.loading.load import with_dummy_weights
from specjax.ops.api import Platform
from specjax.ops.lowering import Lowered
from specjax.ops.pallas.select import with_attention
from specjax.ops.platforms.plugins import find_plugin, resolve_platform_options
from specjax.ops.platforms.select import xla_platform
from specjax.utils.errors import NoRoomError, check_choice, check_integer, check_names, summary
from specjax.utils.files import make_folder, replacing
from specjax.utils.progress import progress_bar

OPTIONS = tuple(name for name in ENGINE_OPTIONS if name not in ("lora", "data_parallel"))
ATTENTIONS = "auto", "xla", "pallas"
# The options that `absent_platform` has already applied, so that the engine does not get them.
_PLATFORM_OPTIONS = "platform", "platform_options", "attention", "tensor_parallel", "data_parallel"


def compile(
    model: str | os.PathLike[str],
    *,
    platform: str,
    dump: str | os.PathLike[str] | None = None,
    **options: Any,
) -> CompileReport:
    """Reports whether `model` compiles for a chip and fits in its memory.

    It takes an `Engine`'s options, and needs no weights or accelerator. See docs/compile.md.
    """
    check_names(options, ("dump", *OPTIONS), "compile")
    chip = CHIPS[check_choice("platform", platform, CHIPS)]
    folder = None if dump is None else make_folder("dump", dump)
    with without_hardware():
        try:
            return CompileJob(model, chip, options).run(folder)
        except NoRoomError as error:
            title = f"{os.fspath(model)} on {chip.device_kind}"
            return CompileReport(title, chip.memory, problem=str(error))


def absent_platform(chip: Chip, options: dict[str, Any]) -> Platform:
    """The platform that an engine with `options` would have on chips that are not present."""
    tp_size = options.get("tensor_parallel")
    if tp_size is None:
        tp_size = 1
    tp_size = check_integer("tensor_parallel", tp_size, 1, MAX_CHIPS)
    attention = check_choice("attention", options.get("attention", "auto"), ATTENTIONS)
    devices = AbsentDevices.of(chip, tp_size)
    if plugin := find_plugin(chip.platform):
        platform = plugin.platform(devices.fake_device, options)
    else:
        platform = xla_platform(devices.fake_device)
    platform = dataclasses.replace(platform, devices=devices, tp=TensorParallel(tp_size, tp_size))
    return with_attention(platform, attention)


class CompileJob:
    """Builds an engine with dummy weights on absent chips, and compiles its programs.

    Attributes:
        shard: The shapes of the target's and the drafter's weights on one chip.
    """

    def __init__(self, model: str | os.PathLike[str], chip: Chip, options: dict[str, Any]) -> None:
        options = resolve_platform_options(options | {"platform": chip.platform})
        self._chip = chip
        self._plugin = find_plugin(chip.platform)
        self._platform = absent_platform(chip, options)
        self._devices = cast(AbsentDevices, self._platform.devices)
        options = {name: value for name, value in options.items() if name not in _PLATFORM_OPTIONS}
        self._target = with_dummy_weights(Checkpoint.of_target(model, options))
        self._engine = Engine(self._target, platform=self._platform, **options)
        self.programs = self._engine.with_core(lambda core: core.runner.programs)
        self.lowering = self.programs.lowering
        self._capacity = self.lowering.capacity
        self.shard = jax.tree.map(_on_one_chip, self.lowering.models)
        self._page_bytes = bytes_per_page(self.lowering.models, self._capacity.page_size)

    def run(self, dump_folder: Path | None) -> CompileReport:
        programs: list[ProgramReport] = []
        problem = None
        try:
            for program in self._compile_programs(dump_folder):
                programs.append(program)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            problem = f"The compiler says: {summary(error)}"
        return CompileReport(
            title=self._title(),
            memory_bytes=self._chip.memory,
            weight_bytes=size_in_bytes(self.shard),
            cache_bytes=size_in_bytes(self.lowering.state_shapes),
            cache_tokens=(self._capacity.pages - 1) * self._capacity.page_size,  # one page is spare
            max_model_len=self._engine.max_model_len,
            compiled=bool(programs) and all(program.compiled for program in programs),
            checked=self._platform.ahead_of_time is not None,
            programs=programs,
            problem=problem,
        )

    def _title(self) -> str:
        engine = self._engine
        num_chips = self._devices.tp_size
        chips = "1 chip" if num_chips == 1 else f"{num_chips} chips"
        return f"{self._target.name}, drafter {engine.drafter!r}; {engine.kernels}; {chips}"

    def _compile_programs(self, dump_folder: Path | None) -> Iterator[ProgramReport]:
        """Lowers the programs one by one, while worker threads compile the earlier ones."""
        keys = list(self.programs.keys)
        workers = compiler_threads()
        pending: deque[Future[ProgramReport]] = deque()
        title = "Compiling" if self._devices.compiles else "Lowering"
        with (
            progress_bar(title, len(keys), unit=" programs") as bar,
            ThreadPoolExecutor(workers) as pool,
        ):

            def wait_for_oldest() -> ProgramReport:
                program = pending.popleft().result()
                bar.update()
                return program

            for key in keys:
                name = self.programs.keys.name(key)
                lowered = self.lowering.lower(key)
                dump_stem = None
                if dump_folder is not None:
                    dump_stem = dump_folder / f"{self._chip.model}-{name}"
                    with replacing(Path(f"{dump_stem}.mlir")) as temporary:
                        temporary.write_text(lowered.program.as_text(), "utf-8")
                lowered.check(name)
                pending.append(pool.submit(self._compile_program, key, lowered, dump_stem))
                if len(pending) > workers:
                    yield wait_for_oldest()
            while pending:
                yield wait_for_oldest()

    def _compile_program(
        self, key: ProgramKey, lowered: Lowered, dump_stem: Path | None
    ) -> ProgramReport:
        """Uses JAX's compiler for the chip or else the plugin's, if either is installed."""
        is_round = key.kind == Kind.ROUND and key.phase != Phase.COMMIT
        is_compiled = False
        scratch = None
        launches = None
        if self._devices.compiles:
            compiled = lowered.compile()
            scratch = scratch_bytes(compiled, key.kind)
            launches = count_launches(compiled) if is_round else None
            is_compiled = True
        elif self._plugin:
            is_compiled = self._plugin.compile_offline(lowered.program, self._chip.model, dump_stem)
        name = self.programs.keys.name(key)
        if not is_round:
            return ProgramReport(name, scratch, None, is_compiled)

        least = launches.bytes_read if launches else self._estimate_weight_reads(key)
        most = least + self._estimate_cache_reads(key)
        seconds = (least / self._chip.bandwidth, most / self._chip.bandwidth)
        return ProgramReport(name, scratch, seconds, is_compiled, launches, (least, most))

    def _estimate_weight_reads(self, key: ProgramKey) -> int:
        """The drafter's weights are read once for each level of the tree."""
        assert key.shape
        target, drafter = self.shard
        return target.bytes_per_pass + key.shape.depth * size_in_bytes(drafter)

    def _estimate_cache_reads(self, key: ProgramKey) -> int:
        """If each sequence fills its context, as far as the KV cache has room."""
        pages = math.ceil(key.batch * key.context / self._capacity.page_size)
        return min(pages, self._capacity.pages) * self._page_bytes


def scratch_bytes(compiled: Any, kind: Kind) -> int:
    """The memory for a program's code, its temporaries, and outputs that reuse no donated input."""
    memory = compiled.memory_analysis()
    output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    if kind == Kind.STATE:  # its output is the KV cache, which the report counts separately
        output_bytes = 0
    return memory.generated_code_size_in_bytes + memory.temp_size_in_bytes + output_bytes


def _on_one_chip(weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(weight.sharding.shard_shape(weight.shape), weight.dtype)

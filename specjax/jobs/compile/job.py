"""Lowers and compiles every program of an engine, from the model's config and no weights."""

import dataclasses
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import jax

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import size_in_bytes
from specjax.engine.engine import Engine
from specjax.engine.runner.program_keys import LAST_STAGE, Kind, Phase, ProgramKey
from specjax.engine.runner.programs import compiler_threads
from specjax.engine.scheduling.cache_sizing import bytes_per_page, cache_bytes_of
from specjax.jobs.compile.chips import MAX_CHIPS, AbsentDevices, Chip
from specjax.jobs.compile.exchanges import find_collectives, find_sent
from specjax.jobs.compile.launches import count_launches
from specjax.jobs.compile.report import CompileReport, ProgramReport, StageReport
from specjax.models.loading.load import with_dummy_weights
from specjax.ops.api import Platform
from specjax.ops.lowering import Lowered
from specjax.ops.pallas.select import with_attention
from specjax.ops.platforms.meshes import LAYOUT_OPTIONS, Layout
from specjax.ops.platforms.plugins import find_plugin, resolve_platform_options
from specjax.ops.platforms.select import check_layout, xla_platform
from specjax.utils.errors import check_choice, check_integer, summary
from specjax.utils.files import replacing
from specjax.utils.progress import progress_bar

ATTENTIONS = "auto", "xla", "pallas"
# The options that `absent_platform` has already applied, so that the engine does not get them.
_PLATFORM_OPTIONS = "platform", "platform_options", "attention", *LAYOUT_OPTIONS
# The phases of a round that read few weights or none.
_LIGHT_PHASES = Phase.COMMIT, Phase.EMBED, Phase.COMMIT_LAYERS


def absent_platform(chip: Chip, options: dict[str, Any]) -> Platform:
    """The platform that an engine with `options` would have on chips that are not present."""
    layout = Layout.read(options, num_devices=1)
    check_integer("tensor_parallel", layout.tensor_parallel, 1, MAX_CHIPS)
    check_integer("pipeline_parallel", layout.pipeline_parallel, 1, MAX_CHIPS)
    attention = check_choice("attention", options.get("attention", "auto"), ATTENTIONS)
    *earlier_stages, devices = (
        AbsentDevices.of(chip, layout.tensor_parallel) for _ in range(layout.pipeline_parallel)
    )
    if plugin := find_plugin(chip.platform):
        platform = plugin.platform(devices.fake_device, options)
    else:
        platform = xla_platform(devices.fake_device)
    check_layout(platform, layout)
    platform = dataclasses.replace(
        platform, devices=devices, earlier_stages=tuple(earlier_stages), tp=layout.tp
    )
    return with_attention(platform, attention)


class CompileJob:
    """Builds an engine with dummy weights on absent chips, and compiles its programs.

    Attributes:
        shard: The shapes of the target's and the drafter's weights on one chip of the last stage.
        shards: The same for each stage.
    """

    def __init__(
        self, model: str | os.PathLike[str] | Checkpoint, chip: Chip, options: dict[str, Any]
    ) -> None:
        """A `Checkpoint` must have dummy weights already."""
        options = resolve_platform_options(options | {"platform": chip.platform})
        self._chip = chip
        self._plugin = find_plugin(chip.platform)
        self._platform = absent_platform(chip, options)
        self._devices = cast(AbsentDevices, self._platform.devices)
        options = {name: value for name, value in options.items() if name not in _PLATFORM_OPTIONS}
        if not isinstance(model, Checkpoint):
            model = with_dummy_weights(Checkpoint.of_target(model, options))
        self._target = model
        self._engine = Engine(self._target, platform=self._platform, **options)
        self.programs = self._engine.with_core(lambda core: core.runner.programs)
        self.lowering = self.programs.lowering
        self._capacity = self.lowering.capacity
        self.shards = jax.tree.map(_on_one_chip, self.lowering.stage_models)
        self.shard = self.shards[-1]
        self.max_model_len = self._engine.max_model_len
        self.cache_tokens = (self._capacity.pages - 1) * self._capacity.page_size  # one is spare

    @cached_property
    def page_bytes(self) -> list[int]:
        """On one chip of each stage."""
        return [
            bytes_per_page(each, self._capacity.page_size) for each in self.lowering.stage_models
        ]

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
            stages=[self._report_stage(index, programs) for index in range(len(self.shards))],
            cache_tokens=self.cache_tokens,
            max_model_len=self.max_model_len,
            compiled=bool(programs) and all(program.compiled for program in programs),
            checked=self._platform.ahead_of_time is not None,
            programs=programs,
            problem=problem,
        )

    def _report_stage(self, index: int, programs: list[ProgramReport]) -> StageReport:
        models = self.lowering.stage_models[index]
        is_last = index == len(self.shards) - 1
        own = [each for each in programs if each.stage == (LAST_STAGE if is_last else index)]
        cache_bytes = cache_bytes_of(models, self._capacity)
        if is_last:
            cache_bytes = size_in_bytes(self.lowering.state_shapes)

        sizes = self.lowering.sizes
        batch = sizes.batches.sizes[0]
        shape = self.lowering.shapes.for_batch(batch)[0]
        smallest = ProgramKey(Kind.ROUND, sizes.contexts_of(batch).sizes[0], batch, shape)
        names = set(map(self.programs.keys.name, self.programs.keys.for_pass(smallest)))
        return StageReport(
            layers=getattr(models.target, "own_layers", range(models.target.depth)),
            weight_bytes=size_in_bytes(self.shards[index]),
            cache_bytes=cache_bytes,
            scratch_bytes=max((each.scratch_bytes or 0 for each in own), default=0),
            smallest_round=tuple(each for each in own if each.name in names),
            round_tokens=batch * shape.size,
        )

    def _title(self) -> str:
        engine = self._engine
        num_chips = self._devices.tp_size
        chips = "1 chip" if num_chips == 1 else f"{num_chips} chips"
        if len(self.shards) > 1:
            chips = f"{len(self.shards)} stages of {chips}"
        if self._platform.tp.expert_parallel:
            chips += ", with whole experts on each"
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
                report = self._report_lowered(key, lowered)
                pending.append(pool.submit(self._compile_program, key, lowered, dump_stem, report))
                if len(pending) > workers:
                    yield wait_for_oldest()
            while pending:
                yield wait_for_oldest()

    def _report_lowered(self, key: ProgramKey, lowered: Lowered) -> ProgramReport:
        is_sharded = self._devices.tp_size > 1
        return ProgramReport(
            self.programs.keys.name(key),
            scratch_bytes=None,
            seconds=None,
            stage=key.stage,
            collectives=find_collectives(lowered.program) if is_sharded else (),
            sent=find_sent(lowered.results),
        )

    def _compile_program(
        self, key: ProgramKey, lowered: Lowered, dump_stem: Path | None, report: ProgramReport
    ) -> ProgramReport:
        """Uses JAX's compiler for the chip or else the plugin's, if either is installed."""
        is_round = key.kind == Kind.ROUND and key.phase not in _LIGHT_PHASES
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
        report = dataclasses.replace(report, scratch_bytes=scratch, compiled=is_compiled)
        if not is_round:
            return report

        least = launches.bytes_read if launches else self._estimate_weight_reads(key)
        most = least + self._estimate_cache_reads(key)
        seconds = (least / self._chip.bandwidth, most / self._chip.bandwidth)
        return dataclasses.replace(
            report, seconds=seconds, launches=launches, bytes_read=(least, most)
        )

    def _estimate_weight_reads(self, key: ProgramKey) -> int:
        """The drafter's weights are read once for each level of the tree."""
        assert key.shape
        target, drafter = self.shards[key.stage]
        target_bytes = 0 if key.phase == Phase.DRAFT else target.bytes_per_pass
        levels = 0 if key.phase == Phase.FINISH else key.shape.depth
        return target_bytes + levels * size_in_bytes(drafter)

    def _estimate_cache_reads(self, key: ProgramKey) -> int:
        """If each sequence fills its context, as far as the KV cache has room."""
        if key.phase == Phase.DRAFT:
            return 0
        pages = math.ceil(key.batch * key.context / self._capacity.page_size)
        return min(pages, self._capacity.pages) * self.page_bytes[key.stage]


def scratch_bytes(compiled: Any, kind: Kind) -> int:
    """The memory for a program's code, its temporaries, and outputs that reuse no donated input."""
    memory = compiled.memory_analysis()
    output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    if kind == Kind.STATE:  # its output is the KV cache, which the report counts separately
        output_bytes = 0
    return memory.generated_code_size_in_bytes + memory.temp_size_in_bytes + output_bytes


def _on_one_chip(weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(weight.sharding.shard_shape(weight.shape), weight.dtype)

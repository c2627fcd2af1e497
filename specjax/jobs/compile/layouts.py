"""Finds the layouts in which a model fits on a number of chips, and ranks them by an estimate."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import size_in_bytes
from specjax.jobs.compile.chips import Chip
from specjax.jobs.compile.job import CompileJob, absent_platform
from specjax.jobs.compile.report import aligned
from specjax.jobs.compile.throughput import pass_seconds
from specjax.models.loading.load import abstract_model, check_has_experts, with_dummy_weights
from specjax.ops.platforms.meshes import Layout
from specjax.utils.errors import NoRoomError, OptionError
from specjax.utils.progress import progress_bar

_CONTEXT = 1024  # the tokens of each sequence in the estimate, and the least that must fit
_ABSTRACT_WEIGHT_BYTES = 4
_HEADINGS = (
    "layout",
    "replicas",
    "weights, GB",
    "cache, tokens",
    "sequences",
    "tokens/s: one",
    "all",
)


class Suggestion(NamedTuple):
    layout: Layout
    weight_bytes: int  # on the fullest chip
    cache_tokens: int  # of each replica
    sequences: int  # that run at once, on all replicas
    # These two are estimates of plain decoding: for a sequence that runs alone, and for all.
    tokens_per_second_alone: float
    tokens_per_second: float

    @property
    def flags(self) -> str:
        flags = [f"--tensor-parallel {self.layout.tensor_parallel}"]
        if self.layout.pipeline_parallel > 1:
            flags.append(f"--pipeline-parallel {self.layout.pipeline_parallel}")
        if self.layout.expert_parallel:
            flags.append("--expert-parallel")
        return " ".join(flags)


@dataclass(frozen=True)
class LayoutReport:
    title: str
    context: int
    layouts: list[Suggestion]  # the fastest for a batch job comes first

    @property
    def fits(self) -> bool:
        return bool(self.layouts)

    def __str__(self) -> str:
        if not self.layouts:
            return f"{self.title}\n\nNo layout fits. Use more chips, or quantize."
        notes = (
            "Tokens a second are estimates, not measurements: plain decoding at the maker's peak",
            f"figures, with {self.context:,} tokens in each sequence and no prefill. The weights",
            "are one chip's, the cache is one replica's, and the sequences are all replicas'. Give",
            "a layout's flags in place of --chips to compile it and learn its scratch memory. To",
            "run it, add its replicas as --data-parallel.",
        )
        table = aligned([_HEADINGS, *map(_cells, self.layouts)])
        return "\n".join([self.title, "", *table, "", *notes])


def _cells(each: Suggestion) -> tuple[str, ...]:
    return (
        each.flags,
        str(each.layout.data_parallel),
        f"{each.weight_bytes / 1e9:.1f}",
        f"{each.cache_tokens:,}",
        f"{each.sequences:,}",
        _roughly(each.tokens_per_second_alone),
        _roughly(each.tokens_per_second),
    )


def _roughly(rate: float) -> str:
    return f"~{float(f'{rate:.2g}'):,.0f}"


def suggest_layouts(
    model: str | os.PathLike[str], chip: Chip, num_chips: int, options: dict[str, Any]
) -> LayoutReport:
    """Builds an abstract engine for each. Options of parallelism that are given stay fixed."""
    target = with_dummy_weights(Checkpoint.of_target(model, options))
    whole, specs = abstract_model(target.config)
    context = min(options.get("max_model_len") or _CONTEXT, _CONTEXT, whole.context_length)
    if options.get("expert_parallel"):
        check_has_experts(target)
    candidates = list(_candidates(num_chips, options, specs.has_experts))
    if not candidates:
        raise OptionError(f"No layout of {num_chips} chips has the parallelism that was given.")

    absent_platform(chip, {})  # warns, once, if this installation lacks the chip's kernels
    found = []
    refusals = []
    with progress_bar("Trying layouts", len(candidates), unit=" layouts") as bar, _quiet():
        for layout in candidates:
            try:
                job = CompileJob(target, chip, options | layout._asdict())
            except NoRoomError:
                pass
            except OptionError as error:  # as for more stages than layers
                refusals.append(error)
            else:
                if job.max_model_len >= context:
                    found.append(_estimate(job, whole.bytes_per_pass, chip, layout, context))
            target.models.clear()
            bar.update()
    if len(refusals) == len(candidates):
        raise refusals[0]
    found.sort(key=lambda each: -each.tokens_per_second)
    return LayoutReport(f"{target.name} on {num_chips} x {chip.device_kind}", context, found)


def _candidates(num_chips: int, options: dict[str, Any], has_experts: bool) -> Iterator[Layout]:
    def choices(name: str, values: list[Any]) -> list[Any]:
        given = options.get(name)
        return [value for value in values if given is None or given == value]

    def divisors(number: int) -> list[int]:
        return [each for each in range(1, number + 1) if number % each == 0]

    for shards in choices("tensor_parallel", divisors(num_chips)):
        for stages in choices("pipeline_parallel", divisors(num_chips // shards)):
            ways = [False, True] if has_experts and shards > 1 else [False]
            for whole_experts in choices("expert_parallel", ways):
                yield Layout(shards, num_chips // (shards * stages), stages, whole_experts)


def _estimate(
    job: CompileJob, abstract_bytes: int, chip: Chip, layout: Layout, context: int
) -> Suggestion:
    """`abstract_bytes` are those that the whole model, in float32, reads for a token."""
    capacity = job.lowering.capacity
    stages = [models.target for models in job.shards]
    read_bytes = [stage.bytes_per_pass for stage in stages]
    weights_per_byte = abstract_bytes / _ABSTRACT_WEIGHT_BYTES / sum(read_bytes)

    def seconds_by_stage(batch: int) -> list[float]:
        pages = batch * context / capacity.page_size
        return [
            pass_seconds(
                stage,
                active_weights=read * weights_per_byte / layout.tensor_parallel,
                cache_bytes=pages * page_bytes,
                batch=batch,
                chip=chip,
                layout=layout,
            )
            for stage, read, page_bytes in zip(stages, read_bytes, job.page_bytes, strict=True)
        ]

    sequences = min(capacity.seats - 1, max(job.cache_tokens // context, 1))
    batch = -(-sequences // len(stages))
    round_seconds = len(stages) * max(seconds_by_stage(batch))  # the slowest stage sets the pace
    return Suggestion(
        layout,
        weight_bytes=max(map(size_in_bytes, job.shards)),
        cache_tokens=job.cache_tokens,
        sequences=layout.data_parallel * sequences,
        tokens_per_second_alone=1 / sum(seconds_by_stage(1)),
        tokens_per_second=layout.data_parallel * sequences / round_seconds,
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Each engine would repeat its messages, and warn of a small cache that the report shows."""
    logger = logging.getLogger("specjax")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)

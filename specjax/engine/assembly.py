"""Loads the models that a config names, and puts an engine's parts together around them."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.decode.state import Models
from specjax.drafters.factory import make_drafter
from specjax.drafters.guard import lookahead_of
from specjax.drafters.protocol import NoDrafter
from specjax.engine.config import EngineConfig
from specjax.engine.core import EngineCore
from specjax.engine.inputs.processor import InputProcessor
from specjax.engine.policy.draft_shapes import resolve_drafting
from specjax.engine.policy.planner import Planner
from specjax.engine.policy.tree_notation import read_shape
from specjax.engine.runner.compile_cache import compile_cache_for
from specjax.engine.runner.lowering import Lowering
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.pipeline_runner import PipelineRunner
from specjax.engine.runner.programs import Programs
from specjax.engine.runner.store.program_store import ProgramStore
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.scheduling.cache_sizing import CacheLimits, plan_cache, trace_cache_costs
from specjax.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from specjax.engine.weights.updates import UpdateReader
from specjax.models.loading.load import abstract_model, check_layout_fits, load_stages
from specjax.models.loading.precision import Precision
from specjax.models.target import Capacity
from specjax.ops.api import Platform
from specjax.ops.pallas import select as pallas
from specjax.ops.platforms.select import platform_for
from specjax.rules.guard import check_rule_fits
from specjax.rules.registry import identify_rule, make_rule

logger = logging.getLogger("specjax")

# On a host, an untouched page takes no memory, so idle prefixes may not fill the whole KV cache.
_IDLE_TOKENS_ON_HOST = 8192


class Assembly(NamedTuple):
    core: EngineCore
    processor: InputProcessor
    update_reader: UpdateReader
    platform: Platform
    drafter_name: str
    max_model_len: int
    describe_kernels: Callable[[], str]


def assemble(model: Any, config: EngineConfig) -> Assembly:
    """Options are checked before anything is downloaded, and the target's weights load last."""
    rule = make_rule("acceptance", config["acceptance"])
    asked_shape = read_shape(config["num_speculative_tokens"], config["tree"])
    check_rule_fits(rule, asked_shape)
    precision = Precision.from_options(config)
    platform = platform_for(config)

    checkpoint = Checkpoint.of_target(model, config)
    abstract_target, _ = abstract_model(checkpoint.config)
    check_layout_fits(checkpoint, platform)
    # Loading a drafter whose config is ambiguous compiles the programs that measure it.
    with compile_cache_for(platform) if platform.devices.present else contextlib.nullcontext():
        drafter = make_drafter(
            config["drafter"], checkpoint, platform, precision, rule.reproduces_plain
        )
    drafter, shapes = resolve_drafting(drafter, asked_shape, rule, platform, abstract_target.depth)
    *earlier_stages, last_stage = load_stages(checkpoint, platform, precision)
    models = Models(last_stage, drafter)
    if drafter is not config["drafter"]:
        logger.info("Using the drafter %r", drafter.name)

    stage_models = [*(Models(stage, NoDrafter()) for stage in earlier_stages), models]
    costs = ProgramStore(stage_models, platform).remember(
        "cache costs",
        lambda: [trace_cache_costs(each, platform.page_size) for each in stage_models],
    )
    platform = pallas.after_trials(platform, models.target.kernels)
    limits = CacheLimits(config["max_model_len"], config["max_num_seqs"], config["cache_bytes"])
    stages = list(zip(stage_models, costs, strict=True))
    capacity, max_model_len = plan_cache(stages, platform, shapes, limits)
    processor = InputProcessor(checkpoint, abstract_target, max_model_len, platform)
    sizes = Sizes(platform, capacity.seats - 1, max_model_len, shapes.slots)
    hosts = platform.devices.hosts
    scheduler = Scheduler(
        _scheduler_config(models, platform, capacity, sizes, costs[-1].drafter_has_pages),
        Planner(shapes, hosts),
    )
    programs = Programs(Lowering(models, shapes, rule, platform, capacity, sizes, earlier_stages))
    runner = PipelineRunner(programs) if earlier_stages else ModelRunner(programs)
    if hosts.several:
        buckets = sizes.batches.sizes, sizes.contexts.sizes, sizes.prefills
        agreed = precision, capacity, buckets, shapes, drafter.name, identify_rule(rule)
        hosts.check_same(digest(*agreed), "engine options")
    core = EngineCore(scheduler, runner, hosts, platform.overlaps)
    describe_kernels = partial(pallas.describe, platform, models.target.kernels)
    reader = UpdateReader(checkpoint, models, earlier_stages, platform)
    return Assembly(
        core, processor, reader, platform, drafter.name, max_model_len, describe_kernels
    )


def _scheduler_config(
    models: Models, platform: Platform, capacity: Capacity, sizes: Sizes, has_pages: bool
) -> SchedulerConfig:
    is_host = platform.device.platform == "cpu"
    lookahead = lookahead_of(models.drafter)
    return SchedulerConfig(
        capacity,
        sizes,
        max_idle_pages=_IDLE_TOKENS_ON_HOST // capacity.page_size if is_host else capacity.pages,
        replicas=platform.devices.replicas,
        lookahead=None if models.target.recurrent else lookahead,
        drafter_has_pages=has_pages,
        recurrent=models.target.recurrent,
        rope_switches=tuple(sorted(models.target.rope_switches)),
    )


def digest(*values: Any) -> str:
    """For hosts to compare what they were given."""
    return hashlib.sha256(repr(values).encode()).hexdigest()

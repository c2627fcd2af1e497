"""Times a round of each drafter and shape, for `specjax bench --costs`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import specjax
from accelerator import shapes
from accelerator.bench import OURS, Bench, Timer
from accelerator.models import RandomModel, random_prompts
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.engine.outputs.results import succeeded
from specjax.jobs.bench import estimates
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision


def rounds(bench: Bench) -> None:
    asked = bench.arguments
    size = bench.size
    platform = bench.platform(OURS)
    options = {"max_num_seqs": 1, "max_model_len": size.prompt + size.answer + shapes.ROUND_SLOTS}
    make_engine: Callable[..., specjax.Engine]
    if asked.model:
        target = Checkpoint(asked.model)
        name = f"{asked.model} in {asked.quantize}" if asked.quantize else asked.model
        make_engine = partial(specjax.Engine, target, platform=platform, quantize=asked.quantize)
        precision = Precision(quantize=asked.quantize)
        drafters = [
            make_drafter(choice, target, platform, precision, may_quantize=True)
            for choice in asked.drafters
        ]
    else:
        model = RandomModel(bench, size.llama)
        target = model.checkpoint
        name = "Llama-3.1-8B's shape"
        make_engine = partial(model.engine, platform)
        config = shapes.eagle3(size.llama, size.draft_vocabulary)
        drafters = [model.drafter("eagle3", config, platform)]
    if len({drafter.name for drafter in drafters}) < len(drafters):
        sys.exit("A file holds the costs of one drafter of each kind. Give each its own --output.")
    bench.record(estimates.MODEL, estimates.PLAIN, name)
    vocab_size = abstract_model(target.config)[0].vocab_size

    def prepare(**drafting: Any) -> Timer:
        return _timer(bench, make_engine(**options, **drafting), vocab_size)

    contenders = {estimates.PLAIN: partial(prepare, drafter=None)}
    for drafter in drafters:
        for shape in asked.shapes or ([size.tree] if bench.is_rehearsal else shapes.TIMED_SHAPES):
            cost_name = estimates.cost_name(drafter.name, shape)
            contenders[cost_name] = partial(prepare, drafter=drafter, **_shape_options(shape))
    timed = bench.compare(estimates.MILLISECONDS, contenders)
    bench.has_failed |= timed.keys() != contenders.keys()


def _shape_options(shape: str) -> dict[str, Any]:
    kind, _, length = shape.partition(":")
    return {"num_speculative_tokens": int(length)} if kind == "chain" else {"tree": shape}


def _timer(bench: Bench, engine: specjax.Engine, vocab_size: int) -> Timer:
    """Each turn has a new prompt, whose prefill is not timed."""
    random = np.random.default_rng(0)

    def timer() -> float:
        (prompt,) = random_prompts(random, 1, bench.size.prompt, vocab_size)
        began = time.perf_counter()
        result = engine.generate(
            prompt, max_new_tokens=bench.size.answer, ignore_eos=True, temperature=0
        )
        stats = succeeded(result).stats
        return 1e3 * (time.perf_counter() - began - stats.prefill_seconds) / stats.rounds

    timer()  # compiles
    return timer

"""Starts an engine, and counts what JAX does meanwhile."""

import contextlib
from collections import Counter

import jax

from specjax import Engine
from tests.support.passes import one_bucket, random_text

_STEPS = {
    "/jax/core/compile/jaxpr_trace_duration": "traced",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lowered",
    "/jax/core/compile/backend_compile_duration": "compiled",
}


@contextlib.contextmanager
def counted_work():
    work = Counter()

    def listen(event, seconds, **details):
        if event in _STEPS:
            work[_STEPS[event]] += 1

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield work
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def small_engine(model, platform="cpu", **options):
    if platform in ("cpu", "reference"):
        platform = one_bucket(platform)
    options = {"drafter": None, "max_num_seqs": 1, "max_model_len": 64} | options
    return Engine(model, platform=platform, **options)


def start(model, **options):
    """A seeded answer with its log-probabilities, and the work that it took."""
    with counted_work() as work, small_engine(model, **options) as engine:
        result = engine.generate(
            random_text(9), max_new_tokens=8, ignore_eos=True, temperature=0.8, seed=1, logprobs=1
        )
    return (result.token_ids, result.logprobs), work

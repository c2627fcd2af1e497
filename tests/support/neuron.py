"""A workload that crosses the edges of Neuron's buckets."""

import contextlib

import jax

from specjax import Engine, Request
from tests.support.passes import random_text

BUCKETS = {"context_length_buckets": [16, 40], "token_gen_buckets": [24, 64]}
TREE = "{0: [1, 2, 3], 1: [4, 5], 2: [6], 4: [7]}"
ON_HOST = {"override_neuron_config": {"on_device_generation": None}}
# Few tokens are likely, so that even a random drafter is right at times.
SHARED = {"ignore_eos": True, "logit_bias": dict.fromkeys(range(3), 7)}
SAMPLING = {"temperature": 0.9, "top_k": 20, "top_p": 0.95, "frequency_penalty": 0.1}
REQUESTS = [
    Request(random_text(prompt), max_new_tokens=answer, seed=prompt, **SHARED, **options)
    for options in ({}, SAMPLING)
    for prompt, answer in ((1, 30), (16, 10), (17, 3), (40, 99))
]


def expected(model):
    engine = Engine(model, drafter=None, dtype="float32", max_model_len=64, max_num_seqs=1)
    return [result.token_ids for result in engine.generate(REQUESTS)]


def simulated(model, own=None, **options):
    options = {"max_num_seqs": 3, "platform_options": BUCKETS | (own or {})} | options
    return Engine(model, platform="neuron-sim", **options)


@contextlib.contextmanager
def nothing_compiled():
    events = []

    def listen(event, seconds, **details):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []


def answers(model, own=None, **options):
    """The ids, and how many of them were drafted."""
    engine = simulated(model, own, **options)
    with nothing_compiled():
        results = engine.generate(REQUESTS)
    return [result.token_ids for result in results], sum(r.stats.accepted for r in results)

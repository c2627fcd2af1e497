"""Accelerators are sent each round before the host has read the last. Here the CPU plays one."""

import dataclasses
import itertools

import pytest

from specjax import Engine, Request
from specjax.engine.runner.model_runner import ModelRunner
from tests.support.drafters import switch_at_random
from tests.support.passes import one_bucket, random_text

PROMPTS = [random_text(length, length) for length in (150, 3, 40, 9, 70, 21)]


def overlapping(model, **options):
    platform = dataclasses.replace(one_bucket("cpu"), overlaps=True)
    return Engine(model, platform=platform, max_num_seqs=3, **options)


def test_the_devices_have_work_whenever_the_host_reads(tiny, monkeypatch):
    engine, sent_ahead, real = overlapping(tiny, drafter=None), [], ModelRunner._read

    def read(self, *arguments):
        sent_ahead.append(self._flight is not None)
        return real(self, *arguments)

    monkeypatch.setattr(ModelRunner, "_read", read)
    engine.generate(PROMPTS[1], max_new_tokens=50, ignore_eos=True)
    assert sent_ahead == [True] * 49 + [False]


@pytest.mark.parametrize(
    "shapes", ["at random", pytest.param("by the clock", marks=pytest.mark.long)]
)
def test_answers_end_join_and_lose_their_pages_with_a_round_under_way(
    tiny, tiny_draft, plain, monkeypatch, shapes
):
    if shapes == "at random":
        switch_at_random(monkeypatch)
    endings = (
        {"stop_token_ids": range(0, 256, 20)},
        {"ignore_eos": True},
        {"stop": "e", "logprobs": 1},
    )
    requests = [Request(p, **ending) for p, ending in itertools.product(PROMPTS, endings)]
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 50}
    engine = overlapping(tiny, drafter=tiny_draft, max_model_len=200, cache_bytes=700_000)
    stream = engine.stream(PROMPTS[1], ignore_eos=True)
    next(stream)
    stream.close()
    found, expected = (each.generate(requests, **options) for each in (engine, plain))
    assert [(r.token_ids, r.logprobs) for r in found] == [
        (r.token_ids, r.logprobs) for r in expected
    ]
    assert {result.finish_reason for result in found} == {"stop", "length"}

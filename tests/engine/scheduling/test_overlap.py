"""Accelerators are sent each round before the host has read the last. Here the CPU plays one."""

import dataclasses
import itertools

import pytest

from specjax import Engine, Request
from specjax.core.arrays import size_in_bytes
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.program_keys import Kind, ProgramKey
from tests.support.drafters import switch_at_random
from tests.support.engines import (
    lowering_of,
    record_batches,
)
from tests.support.passes import one_bucket, random_text

PROMPTS = [random_text(length, length) for length in (150, 3, 40, 9, 70, 21)]


def overlapping(model, **options):
    platform = dataclasses.replace(one_bucket("cpu", mixed=True), overlaps=True)
    return Engine(model, platform=platform, max_num_seqs=3, **options)


@pytest.fixture
def launched_ahead(monkeypatch):
    """For each step that the host reads, whether a later one had been launched."""
    batches = record_batches(monkeypatch)
    flags = []
    collect = ModelRunner.collect

    def watched(self, pending, seconds):
        flags.append(pending.batch is not batches[-1])
        return collect(self, pending, seconds)

    monkeypatch.setattr(ModelRunner, "collect", watched)
    return flags


def test_the_devices_have_work_whenever_the_host_reads(tiny, launched_ahead):
    engine = overlapping(tiny, drafter=None)
    engine.generate(PROMPTS[1], max_new_tokens=50, ignore_eos=True)
    assert launched_ahead == [True] * 50 + [False]

    launched_ahead.clear()
    requests = [Request(prompt, max_new_tokens=9 + 3 * n) for n, prompt in enumerate(PROMPTS)]
    engine.generate(requests, ignore_eos=True)
    assert launched_ahead == [True] * (len(launched_ahead) - 1) + [False]


def test_a_round_is_sent_a_few_numbers_for_each_sequence(tiny):
    lowering = lowering_of(overlapping(tiny, drafter="ngram", num_speculative_tokens=3))
    key = ProgramKey(Kind.ROUND, 512, 3, lowering.shapes.shapes[0])
    assert size_in_bytes(lowering.dummy_inputs(key)) == 3 * 3 * 4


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

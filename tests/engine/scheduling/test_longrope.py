"""LongRoPE has short factors until a sequence passes the original length, and then long ones."""

import dataclasses

import numpy as np
import pytest

from specjax import Engine
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.loading.load import abstract_model
from tests.support.checkpoints import LONGROPE, write_checkpoint
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket, random_text

ORIGINAL = 70  # more than two pages
PROMPTS = [random_text(90)[:length] for length in (90, 20, 66, 69, 70, 71)]
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scaling = LONGROPE | {"original_max_position_embeddings": ORIGINAL}
    return write_checkpoint(tmp_path_factory.mktemp("longrope"), rope_scaling=scaling)


@pytest.fixture(scope="module")
def answers(folder):
    """One at a time, so each prompt finds the pages of the longer one, which has long factors."""
    engine = Engine(folder, drafter=None, max_num_seqs=1, platform=one_bucket("cpu"))
    return engine.generate(PROMPTS, **OPTIONS)


def check_each_step(answers, logits_of):
    """Against a reference that reads the whole text anew for each token."""
    for result in answers:
        for count, (token, scored) in enumerate(
            zip(result.token_ids, result.logprobs, strict=True)
        ):
            logits = logits_of(result.prompt_token_ids + result.token_ids[:count])[-1]
            assert token == logits.argmax()
            assert scored.logprob == pytest.approx(
                -np.log(np.exp(logits - logits.max()).sum()), abs=1e-3
            )


def test_each_token_follows_the_equations(folder, answers):
    check_each_step(answers, TargetEquations(folder).logits)


@pytest.mark.torch
def test_each_token_is_that_of_transformers(folder, answers):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    check_each_step(answers, lambda tokens: model(torch.tensor([tokens])).logits[0].numpy())


def test_a_prefix_is_shared_only_under_the_same_factors(answers):
    assert [result.stats.shared_tokens for result in answers] == [0, 0, 0, 64, 64, 64]


@pytest.mark.parametrize("overlaps", [False, True])
def test_no_round_crosses_the_original_length(folder, answers, overlaps):
    platform = dataclasses.replace(one_bucket("cpu", mixed=True), overlaps=overlaps)
    engine = Engine(
        folder, drafter=folder, num_speculative_tokens=3, max_num_seqs=4, platform=platform
    )
    results = engine.generate(PROMPTS, **OPTIONS)
    for ours, expected in zip(results, answers, strict=True):
        assert (ours.token_ids, ours.logprobs) == (expected.token_ids, expected.logprobs)
    # The drafter changes its factors with the target, so only the switch ends a round early.
    assert [result.stats.rounds for result in results] == [3, 3, 4, 4, 4, 3]


def test_equal_factors_need_no_switch(folder, tmp_path):
    write_checkpoint(tmp_path, rope_scaling=LONGROPE | {"long_factor": LONGROPE["short_factor"]})
    switches = [
        abstract_model(Checkpoint(each).config)[0].rope_switches for each in (folder, tmp_path)
    ]
    assert switches == [(ORIGINAL,), ()]

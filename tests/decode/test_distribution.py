"""Whole answers have the target's distribution under every rule, and not under a broken one."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Draft, Engine
from specjax.core.noise import Stream
from specjax.rules import lossless, protocol
from tests.support.blocks import RandomBlock
from tests.support.checkpoints import write_checkpoint
from tests.support.passes import Model, one_bucket
from tests.support.sampling import distribution, fit

VOCAB, LENGTH, SAMPLES, PROMPT = 4, 4, 4000, [2]
OPTIONS = {"temperature": 1.6, "top_k": 3, "frequency_penalty": 0.6}
SHAPES = {"chain": {"num_speculative_tokens": 2}, "tree": {"tree": {0: [1, 2], 1: [3, 4], 2: [5]}}}
SHAPES |= {"dynamic": {"tree": "dynamic:4"}}


@pytest.fixture(scope="module")
def goodness_of_fit(tmp_path_factory):
    small = {"vocab_size": VOCAB, "num_hidden_layers": 1, "eos_token_id": None}
    target = write_checkpoint(tmp_path_factory.mktemp("target"), **small)
    draft = write_checkpoint(tmp_path_factory.mktemp("draft"), disturbance=0.6, **small)
    answers = list(itertools.product(range(VOCAB), repeat=LENGTH))
    (logits,) = Model(target).read([[*PROMPT, *answer] for answer in answers])
    chances = [
        np.prod([distribution(rows[i], PROMPT, a[:i], **OPTIONS)[a[i]] for i in range(LENGTH)])
        for a, rows in zip(answers, logits, strict=True)
    ]

    platform = dataclasses.replace(one_bucket("cpu"), max_chunks=64)  # or each sample takes a pass

    def measure(rule, shape, block=None, **own):
        drafter = draft
        if block:
            few = {"selector_top_k": 3} if block == "dflash2" else {}
            made = RandomBlock(target, block, layer={"num_hidden_layers": 1}, **few)
            drafter = Draft(made.save(tmp_path_factory.mktemp(block)), **own)
        options = {"acceptance": rule, "max_model_len": 8, "max_num_seqs": 64, **SHAPES[shape]}
        engine = Engine(target, drafter=drafter, platform=platform, **options)
        results = engine.generate(PROMPT, n=SAMPLES, seed=0, max_new_tokens=LENGTH, **OPTIONS)
        assert {1, 2} < {result.stats.accepted for result in results}
        return fit([answers.index(tuple(result.token_ids)) for result in results], chances)

    return measure


@pytest.mark.parametrize(
    ("rule", "shape"),
    [("match", "tree"), ("rejection", "chain"), ("rejection", "tree"), ("block", "chain")],
)
def test_answers_have_the_targets_distribution(goodness_of_fit, rule, shape):
    assert goodness_of_fit(rule, shape) > 1e-3


@pytest.mark.long
@pytest.mark.parametrize(
    ("block", "rule", "shape", "options"),
    [
        ("dflash", "block", "chain", {}),
        ("dflash", "rejection", "chain", {"greedy": True}),
        ("dflash2", "rejection", "tree", {}),
        ("lilicorr", "block", "chain", {}),
        ("dspark", "rejection", "dynamic", {}),
        ("dspark", "block", "chain", {"confidence_threshold": 0.4}),
    ],
    ids=str,
)
def test_a_block_drafter_keeps_the_distribution(goodness_of_fit, block, rule, shape, options):
    assert goodness_of_fit(rule, shape, block, **options) > 1e-3


def same_noise_at_every_depth(patch):
    real = lossless.make_keys

    def make_keys(seeds, stream, positions, nodes=0):
        return real(seeds, stream, jnp.broadcast_to(positions[:, :1], positions.shape), nodes)

    patch.setattr(lossless, "make_keys", make_keys)


def corrects_from_the_target(patch):
    patch.setattr(lossless, "_normalise", lambda weights, if_empty: if_empty)


def corrects_with_the_drafts_noise(patch):
    real = protocol.make_keys

    def make_keys(seeds, stream, *rest):
        return real(seeds, Stream.DRAFT if stream == Stream.CORRECT else stream, *rest)

    patch.setattr(protocol, "make_keys", make_keys)


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ("match", same_noise_at_every_depth),
        ("rejection", corrects_from_the_target),
        ("rejection", corrects_with_the_drafts_noise),
        ("block", corrects_from_the_target),
    ],
)
def test_a_broken_rule_is_noticed(goodness_of_fit, rule, fault, monkeypatch):
    fault(monkeypatch)
    assert goodness_of_fit(rule, "chain") < 1e-6

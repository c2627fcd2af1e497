"""On the Hopper kernels, a token's logits do not depend on the batch, the tree or the chunking."""

import dataclasses

import numpy as np
import pytest

from specjax import Engine, Request
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.engine.runner.model_runner import ModelRunner
from specjax.models.loading import dummy
from specjax.models.loading.load import with_dummy_weights
from specjax.ops.pallas.cases import normal
from specjax.ops.platforms.select import choose_platform
from tests.support.drafters import Oracle, texts_of
from tests.support.engines import record_batches
from tests.support.hopper import checked_hopper
from tests.support.passes import one_bucket, random_text
from tests.support.shapes import write_config

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("products_in_order")]
VOCAB = 61  # which the head is padded for
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
QWEN3_5 = LLAMA | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


@pytest.fixture
def logits_of(monkeypatch):
    """Generates, and returns the results and the logits from which each token was drawn."""
    rows = {}
    fetch = ModelRunner._fetch_round

    def note(self, round, output, pending):
        for row, running in enumerate(round.requests):
            path = np.asarray(output.path[row, : output.num_tokens[row]])
            rows.setdefault(running.request.seed, []).extend(np.asarray(output.logits)[row, path])
        fetch(self, round, output, pending)

    def generate(engine, requests):
        rows.clear()
        results = engine.generate(requests, max_new_tokens=6, ignore_eos=True)
        return results, np.array([rows[seed][:6] for seed in range(len(requests))])

    monkeypatch.setattr(ModelRunner, "_fetch_round", note)
    return generate


@pytest.mark.parametrize(
    ("config", "length"),
    [(LLAMA, 62), pytest.param(QWEN3_5, 11, marks=pytest.mark.soak)],
    ids=["llama", "delta rule and experts"],
)
def test_one_seed_gives_one_answer(config, length, logits_of, tmp_path, monkeypatch):
    def random(name, shape, dtype):
        return normal(len(name), *shape, dtype=dtype, deviation=0.7 if len(shape) == 1 else 0.2)

    monkeypatch.setattr(dummy, "_random", random)
    model = with_dummy_weights(Checkpoint(write_config(tmp_path, config)))
    requests = [
        Request(random_text(size, seed, VOCAB), seed=seed, temperature=seed)
        for seed, size in enumerate([3, length])
    ]
    # The sampler's kernels have tests of their own.
    sampler = choose_platform("cpu").sampler
    hopper = dataclasses.replace(checked_hopper(), sampler=sampler, batch_buckets=())

    def engine(chunk, **options):
        platform = dataclasses.replace(hopper, chunk_buckets=(chunk,), max_chunks=1)
        return Engine(model, platform=platform, max_model_len=80, **options)

    results, plain = logits_of(engine(length, drafter=None, max_num_seqs=1), requests)
    oracle = Oracle(texts_of(results), VOCAB)
    batches = record_batches(monkeypatch)
    tree = engine(length * 2 // 3, drafter=oracle, tree=[(0,), (1,), (1, 0)], max_num_seqs=2)
    drafted, together = logits_of(tree, requests)
    np.testing.assert_array_equal(together, plain)
    assert [result.stats.accepted > 2 for result in drafted] == [True, True]
    assert any(batch.prefill and batch.round for batch in batches)
    assert not hopper.kernels.trials.losses

    on_cpu = Engine(model, drafter=oracle, num_speculative_tokens=1, platform=one_bucket("cpu"))
    _, expected = logits_of(on_cpu, requests)
    assert np.abs(plain[:, 0] - expected[:, 0]).max() < 0.03 * np.abs(expected).max()

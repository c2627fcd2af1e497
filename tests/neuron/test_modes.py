"""Neuron's programs, run on the CPU, give the ids of plain decoding on the CPU kernels."""

import dataclasses
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import checkify
from safetensors.numpy import load_file

import specjax
from specjax import Draft, Engine, SpecjaxError
from specjax.core.parallel.devices import OneDevice
from specjax.drafters.ngram import NgramDrafter
from specjax.ops.platforms.select import choose_platform
from specjax_neuron import Batch
from tests.support import neuron
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import (
    core_of,
)
from tests.support.jobs import write_rows
from tests.support.neuron import ON_HOST, REQUESTS, TREE

long = pytest.mark.long
CHAIN = {"num_speculative_tokens": 3}
ONE_BUCKET = {"context_length_buckets": [64], "token_gen_buckets": [64]}


@pytest.fixture(scope="module")
def expected(tiny):
    return neuron.expected(tiny)


@pytest.fixture(scope="module")
def lookup(tiny):
    return neuron.simulated(tiny, drafter="ngram", **CHAIN)


@pytest.mark.parametrize(
    ("drafter", "own", "options"),
    [
        pytest.param(None, {}, {}, marks=long, id="plain"),
        pytest.param("eagle", ONE_BUCKET, CHAIN, marks=long, id="eagle chain"),
        pytest.param("eagle", {"speculative_token_tree": TREE}, {}, id="eagle tree"),
        # With room for too few, so that sequences beyond the prompts' buckets are read again.
        pytest.param("ngram", ON_HOST, CHAIN | {"cache_bytes": 50_000}, marks=long, id="on host"),
    ],
)
def test_a_mode(tiny, eagle, expected, drafter, own, options):
    found, accepted = neuron.answers(
        tiny, own, drafter=eagle if drafter == "eagle" else drafter, **options
    )
    assert found == expected
    assert (accepted > 10) == (drafter is not None)


@long
@pytest.mark.slow
def test_mistral_on_four_cores_with_a_draft_model_on_two(tmp_path):
    mistral = {"family": "Mistral", "sliding_window": 20}
    model = write_checkpoint(tmp_path / "model", **mistral)
    draft = write_checkpoint(tmp_path / "draft", disturbance=0.12, **mistral)
    options = {"drafter": Draft(draft, tensor_parallel=2), "tensor_parallel": 4, **CHAIN}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        running = fresh.submit(neuron.answers, model, ONE_BUCKET, **options)
        (found, accepted), wanted = running.result(), neuron.expected(model)
    assert found == wanted
    assert accepted > 50


@long
def test_a_16_bit_cache_gives_the_ids_of_the_reference(tiny):
    options = {"drafter": "ngram", "kv_dtype": "bfloat16", "dtype": "float32", **CHAIN}
    reference = Engine(tiny, platform="reference", max_model_len=64, max_num_seqs=1, **options)
    found, _ = neuron.answers(tiny, ONE_BUCKET, **options)
    assert found == [result.token_ids for result in reference.generate(REQUESTS)]


def test_steps_are_padded_while_rows_join_and_leave(lookup, expected):
    batch, waiting, holders = Batch(lookup), list(enumerate(REQUESTS)), {}
    found, counts_seen = [[] for _ in REQUESTS], set()
    with neuron.nothing_compiled():
        while waiting or batch.running:
            if waiting and len(batch.running) < 3:
                number, request = waiting.pop(0)
                holders[batch.add(request)] = number
            running, (ids, counts) = batch.running, batch.step()
            assert (ids.shape, ids.dtype) == ((3, 4), np.int32)
            assert ((ids == -1) == (np.arange(4) >= counts[:, None])).all()
            assert np.flatnonzero(counts).tolist() == running
            for row in running:
                found[holders[row]] += ids[row, : counts[row]].tolist()
                assert (batch.result(row) is None) == (row in batch.running)
            counts_seen |= set(counts.tolist())
    assert found == expected
    assert counts_seen == {0, 1, 2, 3, 4}
    assert (batch.step()[0] == -1).all()


def test_rows_are_limited_and_can_be_cancelled(lookup):
    batch = Batch(lookup)
    with pytest.raises(SpecjaxError, match="Row 0 has had no prompt"):
        batch.result(0)
    with pytest.raises(SpecjaxError, match="one answer"):
        batch.add("Hi", n=2)
    assert [batch.add("Hi") for _ in range(3)] == [0, 1, 2]
    with pytest.raises(SpecjaxError, match="All 3 rows"):
        batch.add("Hi")
    batch.cancel(1)
    assert (batch.step()[1] > 0).tolist() == [True, False, True]
    for row in batch.running:
        batch.cancel(row)
    assert not core_of(lookup).scheduler.running


def test_a_prompt_beyond_the_largest_bucket(lookup):
    with pytest.raises(SpecjaxError, match=r"41 tokens, but the largest .* bucket holds 40"):
        lookup.generate([5] * 41)
    assert lookup.max_model_len == 64


@long
def test_a_batch_job_begins_again_with_the_larger_bucket_that_it_asked_for(tiny, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": "x" * 20, "max_tokens": 3}])

    def run(bucket):
        own = {"context_length_buckets": [bucket], "token_gen_buckets": [32]}
        options = {"platform": "neuron-sim", "platform_options": own, "drafter": None}
        return specjax.batch(tiny, rows, tmp_path / "out.jsonl", chat=False, **options).failed

    assert [run(16), run(32)] == [1, 0]


@long
def test_hidden_states_can_be_extracted(tiny, tmp_path):
    options = {"layers": [1], "max_model_len": 64, "max_num_seqs": 1}
    found, wanted = (
        load_file(specjax.extract(tiny, ["Hi"], tmp_path / name, platform=name, **options)[0])
        for name in ("neuron-sim", "cpu")
    )
    np.testing.assert_allclose(found["hidden_states"], wanted["hidden_states"], atol=1e-4)


class Watched(OneDevice):
    """Raises where an index of a gather, a scatter or a slice is out of range."""

    def lower(self, program, weights, arguments, donated):
        checked = checkify.checkify(program, checkify.index_checks)
        return WatchedProgram(jax.jit(checked).lower(weights, *arguments))


class WatchedProgram:
    def __init__(self, lowered):
        self.lowered = lowered
        _, self.out_info = lowered.out_info

    def compile(self, options):
        compiled = self.lowered.compile(options)

        def run(*arguments):
            error, results = compiled(*arguments)
            error.throw()
            return results

        return run


def watched_answers(model, **options):
    buckets = {"token_gen_buckets": [64]}
    platform = choose_platform("neuron-sim", {"platform_options": buckets})
    ahead = dataclasses.replace(platform.ahead_of_time, check=lambda name, program: None)
    platform = dataclasses.replace(platform, devices=Watched(platform.device), ahead_of_time=ahead)
    engine = Engine(model, platform=platform, max_num_seqs=3, **options)
    return [result.token_ids for result in engine.generate(REQUESTS)]


@long
def test_no_index_leaves_its_range(tiny, tiny_draft, eagle, expected):
    drafters = [eagle, tiny_draft, "ngram", "recycle"]
    assert watched_answers(tiny, drafter=drafters, tree="dynamic:4:2") == expected
    assert watched_answers(tiny, drafter=eagle, tree=TREE) == expected


@long
def test_an_index_out_of_range_would_be_noticed(tiny):
    class Careless(NgramDrafter):
        def propose(self, state, context):
            sequences = context.sequences
            ahead = sequences.tokens[0, sequences.lengths + 9]
            return super().propose(state, context)[0]._replace(
                tree=context.tree(ahead[:, None])
            ), state

    with pytest.raises(checkify.JaxRuntimeError, match="out-of-bounds"):
        watched_answers(tiny, drafter=Careless(), num_speculative_tokens=1)


@long
@pytest.mark.slow
def test_the_script_reports_what_passes_and_what_fails(tiny, tmp_path):
    script = Path(__file__).parents[2] / "scripts/check_neuron.py"
    flags = ["--platform", "neuron-sim", "--model", tiny, "--eagle", tmp_path, "--modes"]
    command = [sys.executable, script, *flags, "eagle-chain", "plain"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"\njax {jax.__version__}\n" in done.stdout
    assert "\nFAIL eagle-chain: " in done.stdout
    assert "\nok   plain: All 8 answers equal" in done.stdout

"""The sampling kernel against the reference, in each interpreter with race and bounds detection."""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.sampling import triton
from pallas_kernels.sampling.problem import Task, output_shapes
from specjax.core.arrays import MASKED, NO_TOKEN
from specjax.core.noise import Stream, make_keys
from specjax.core.token_subset import TokenSubset
from specjax.ops.pallas import sampler as pallas_sampler
from specjax.ops.pallas.sampler import PallasSampler, sampler_for
from specjax.ops.pallas.sampler_case import SamplerCase
from specjax.ops.pallas.trials import Trials
from specjax.ops.reference.sampling import XlaSampler
from tests.support.passes import make_sequences, make_tree

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs the newest interpreters"),
    pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning"),
]

REFERENCE = XlaSampler(branches=False)
VOCAB = 2501  # several of the smallest tiles and a part of one, in rows that need padding
PROMPT = [1, 2, 2, 2500]
TOKENS = (4, 3, 2400, 3)
PARENTS = (0, 0, 0, 2)
FAVOURED = [1, 2, 3, 4, 5, 2400, 2500]  # the tokens that the options bear on
OPTIONS = [
    {"temperature": 0, "top_k": 1},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 5, "top_p": 0.3},  # wider than the lanes, and most tries fail
    {"temperature": 3, "top_k": 700},
    {"temperature": 2, "top_k": 20, "top_p": 0.6, "min_p": 0.01},
    {"temperature": 1e-6, "min_p": 0.5},
    {"temperature": 0, "repetition_penalty": 3.0},
    {"temperature": 1, "frequency_penalty": 1.5, "presence_penalty": -0.5, "top_k": 5},
    {"temperature": 1, "logit_bias": {2: -np.inf, 2000: 9.0, 4: -9.0}},
    {"temperature": 0.5, "min_new_tokens": 4, "stop_token_ids": [5, 2500]},
]
# The kernel is the same everywhere, and Triton's interpreter is by far the quickest.
PLAIN = PallasSampler("triton", interpret=True)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for family, size in {"hopper": 1024, "triton": 256, "tpu": 1024}.items():
        kernel = importlib.import_module(f"pallas_kernels.sampling.{family}")
        monkeypatch.setattr(kernel, "LARGEST_TILE", size)


def interpreted(family):
    if family == "tpu":
        return PallasSampler(family, pltpu.InterpretParams(detect_races=True))
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return PallasSampler(family, plgpu.InterpretGPUParams(detect_races=True))


def batch_of(seed, options=OPTIONS):
    """Logits, trees, sequences and keys, with one sequence for each set of options."""
    each = [
        make_sequences([PROMPT], [[] if "logit_bias" in own else [3, 3, 4]], seeds=[seed], **own)
        for own in options
    ]
    sequences = jax.tree.map(lambda *rows: np.concatenate(rows), *each)
    # A third bias is for the first new token alone.
    np.minimum(sequences.sampling.lasting_biases, 2, out=sequences.sampling.lasting_biases)
    logits = np.random.default_rng(seed).normal(0, 3, (len(each), len(PARENTS), VOCAB))
    logits[..., FAVOURED] += 8
    if seed % 2:  # as in 16 bits, where many tokens tie at a cut
        logits = logits.round(1)
    tree = make_tree(TOKENS, PARENTS, len(each))
    positions = sequences.lengths[:, None] + tree.depths
    keys = make_keys(jnp.asarray(sequences.sampling.seed), Stream.TARGET, positions)
    return jax.device_put((logits.astype(np.float32), tree, sequences, keys))


def check_picks(found, expected):
    is_possible = np.asarray(expected.chances) > 0
    np.testing.assert_array_equal(found.tokens[is_possible], expected.tokens[is_possible])
    np.testing.assert_allclose(found.chances, expected.chances, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_every_option_gives_the_references_scores_and_tokens(seed):
    arguments = batch_of(seed)
    np.testing.assert_allclose(
        PLAIN.score(*arguments[:3]), REFERENCE.score(*arguments[:3]), rtol=1e-5, atol=1e-5
    )
    np.testing.assert_array_equal(PLAIN.sample(*arguments), REFERENCE.sample(*arguments))


def test_padding_and_logits_that_are_not_finite_give_no_token():
    logits, tree, sequences, keys = batch_of(0)
    logits = logits.at[2, np.arange(3), [0, 300, -1]].set([np.nan, np.inf, -np.inf])
    tree = tree.replace(count=tree.count.at[1].set(1))
    is_void = np.zeros(tree.tokens.shape, bool)
    is_void[1, 1:] = is_void[2, :3] = True
    np.testing.assert_array_equal(PLAIN.sample(logits, tree, sequences, keys) == NO_TOKEN, is_void)
    np.testing.assert_array_equal((PLAIN.score(logits, tree, sequences) == 0).all(-1), is_void)


def test_picks_are_the_references():
    logits, tree, sequences, keys = batch_of(1)
    arguments = REFERENCE.score(logits, tree, sequences), tree.live, sequences.sampling.temperature
    check_picks(PLAIN.pick(*arguments, keys, 3), REFERENCE.pick(*arguments, keys, 3))


def test_drafts_from_a_reduced_head_share_the_targets_noise_and_options():
    # A draft's cuts are exact only if no two tokens within them share a lane.
    options = [each for each in OPTIONS if each.get("top_k", 0) < 9 and "top_p" not in each]
    logits, tree, sequences, keys = batch_of(0, options)
    tokens = np.int32([2, 3, 4, *range(7, 2400, 3), 2500])
    columns = np.full(VOCAB, -1, np.int32)
    columns[tokens] = np.arange(len(tokens))
    subset = TokenSubset(jnp.asarray(tokens), jnp.asarray(columns))
    arguments = logits[:, 1:, tokens], tree, sequences, keys[:, 1:], 3, subset
    check_picks(PLAIN.draft(*arguments), REFERENCE.draft(*arguments))


@pytest.mark.parametrize("family", ["hopper", "tpu"])
@pytest.mark.parametrize("task", [Task.SAMPLE, Task.DRAFT])  # whose code includes a pick's
def test_each_back_end_passes_its_trial_without_a_race(family, task):
    SamplerCase(task, vocab_size=VOCAB).try_out(interpreted(family))


def test_a_nodes_scores_have_the_same_bits_in_any_batch_and_tree():
    options = {"temperature": 4, "top_p": 0.8, "frequency_penalty": 0.3}
    logits, tree, sequences, _ = batch_of(0, [OPTIONS[0], options])
    logits = logits[..., :300]
    sampler = interpreted("hopper")
    in_tree = sampler.score(logits, tree, sequences)[1, 1]
    after_node = make_sequences([PROMPT], [[3, 3, 4, TOKENS[1]]], **options)
    alone = sampler.score(logits[1:, 1:2], make_tree(TOKENS[1], [0]), after_node)[0, 0]
    assert 1 < (alone > MASKED).sum() < 300
    np.testing.assert_array_equal(in_tree, alone)


def test_a_kernel_that_fails_its_trial_gives_way_to_xla(monkeypatch, caplog):
    def always_token_1(inputs, job, tile, interpret):
        shapes = output_shapes(inputs, job, tile)
        return jax.tree.map(lambda each: jnp.ones(each.shape, each.dtype), shapes)

    monkeypatch.setattr(pallas_sampler, "SamplerCase", partial(SamplerCase, vocab_size=VOCAB))
    monkeypatch.setattr(triton, "run", always_token_1)
    trials = Trials(jax.devices()[0], required=False)
    assert sampler_for("triton", trials, None) == XlaSampler(branches=True)
    assert trials.losses == {"sampler"}
    assert "other tokens than the reference" in caplog.text

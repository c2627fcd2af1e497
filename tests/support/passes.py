"""Runs a model, or builds a batch, without an engine."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.tree import Tree
from specjax.engine.inputs.options import Options, check_options
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.runner.input_batch import build_sequences
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.models.loading.load import load_model
from specjax.models.loading.precision import Precision
from specjax.models.target import Capacity
from specjax.ops.platforms.select import choose_platform

PLATFORMS = ("cpu", "reference")


def one_bucket(platform, mixed=False):
    """For tests that are not about buckets: every batch is padded, so less is compiled.

    Only if `mixed` do prompts share a pass with each other or with a round.
    """
    platform = dataclasses.replace(choose_platform(platform), batch_buckets=(), chunk_buckets=(64,))
    if mixed:
        return platform
    return dataclasses.replace(platform, context_buckets=(), mixes_prefill=False, max_chunks=1)


@partial(jax.jit, static_argnames="taps")
def run_pass(model, tokens, metadata, cache, taps=()):
    metadata = metadata.replace(seats=1 + jnp.arange(len(tokens)))
    output = model(tokens, metadata, cache, taps)
    output = output._replace(cache=model.commit(output.cache, metadata, None))
    return model.logits(output.final, metadata.live), output


class Model:
    def __init__(
        self, source, platform="cpu", dtype="float32", quantize=None, lora=None, kv_dtype=None
    ):
        """`platform` is a name or a `Platform`."""
        self.platform = choose_platform(platform)
        self.target = load_model(
            Checkpoint(source).with_adapter(lora),
            self.platform,
            Precision(dtype, quantize, kv_dtype),
        )

    def empty(self, batch, length):
        """A cache, and a page table in no helpful order."""
        each = -(-length // self.platform.page_size)
        table = 1 + np.random.default_rng(0).permutation(batch * each).reshape(batch, each)
        capacity = Capacity(batch * each + 1, self.platform.page_size, batch + 1)
        return self.target.empty_cache(capacity), jnp.asarray(table, jnp.int32)

    def read(self, texts, chunk=None, taps=()):
        """Logits and taps at every position of texts of one length."""
        tokens = np.array(texts, np.int32)
        (batch, length), chunk = tokens.shape, chunk or tokens.shape[1]
        (cache, table), found = self.empty(batch, length + chunk), []
        tokens = np.pad(tokens, ((0, 0), (0, chunk)))
        for start in range(0, length, chunk):
            count = jnp.full(batch, min(chunk, length - start))
            metadata = AttentionMetadata.causal(table, jnp.full(batch, start), count, chunk)
            metadata = metadata.replace(lengths=jnp.full(batch, length))
            rows = tokens[:, start : start + chunk]
            logits, (_, tapped, cache) = run_pass(self.target, rows, metadata, cache, taps)
            found.append((logits, *tapped))
        return [np.concatenate(parts, axis=1)[:, :length] for parts in zip(*found, strict=True)]

    def logits(self, text, chunk=None):
        return self.read([text], chunk)[0][0]


def make_sequences(prompts, answers=None, context=64, seeds=None, **options):
    settled, leases = Options(**check_options(options, "a test")), []
    for row, prompt in enumerate(prompts):
        params = SamplingParams(**vars(settled), min_length=len(prompt) + settled.min_new_tokens)
        text = IncrementalDetokenizer(None, prompt, params)
        generation = RequestState(prompt, params, seeds[row] if seeds else row, context, text)
        generation.tokens = list(answers[row]) if answers else []
        generation.length += len(generation.tokens)
        leases.append(RunningRequest(generation, row + 1, []))
    return jax.device_put(build_sequences(leases, len(leases), context, 32))


def make_tree(tokens, parents, batch=1):
    def tiled(values):
        return jnp.broadcast_to(jnp.asarray(values, jnp.int32), (batch, len(parents)))

    return Tree(tiled(tokens), tiled(parents), jnp.full(batch, len(parents), jnp.int32))


def lineage(parents, node):
    """The nodes from the root to `node`."""
    return [*lineage(parents, parents[node]), node] if node else [0]


def random_text(length, seed=0, vocab=256):
    return np.random.default_rng(seed).integers(vocab, size=length).tolist()


def logits_in_tree(model, text, prefix, parents):
    """The logits along the last node's path, on which the tree holds the rest of the text."""
    path = lineage(parents, len(parents) - 1)
    start = jnp.array([prefix])
    tokens = np.array(random_text(len(parents), seed=1))
    tokens[path] = text[prefix : prefix + len(path)]
    cache, table = model.empty(1, 128)
    tree = make_tree(tokens, parents)
    metadata = AttentionMetadata.causal(table, 0 * start, start, len(text))
    cache = run_pass(model.target, jnp.array([text]), metadata, cache)[1].cache
    metadata = AttentionMetadata(table, start, prefix + tree.depths, tree.ancestors, tree.live)
    return np.asarray(run_pass(model.target, tree.tokens, metadata, cache)[0])[0, path]


def check_equal_bits(model):
    """In any chunk, batch or tree."""
    text = random_text(75)
    one_by_one = model.logits(text, chunk=1)
    np.testing.assert_array_equal(model.logits(text), one_by_one)
    batch = model.read([random_text(75, seed=1), text, random_text(75, seed=2)], chunk=7)[0]
    np.testing.assert_array_equal(batch[1], one_by_one)
    for prefix in (0, 29, 62):
        found = logits_in_tree(model, text, prefix, (0, 0, 0, 0, 1, 3, 3, 4, 6, 6, 9))
        np.testing.assert_array_equal(found, one_by_one[prefix : prefix + 5])

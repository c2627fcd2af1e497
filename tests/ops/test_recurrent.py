"""The gated delta rule, against its definition."""

from functools import partial

import jax
import numpy as np
import pytest

from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.cpu.kernels import CpuKernels
from specjax.ops.reference import ReferenceKernels
from specjax.ops.specs import Deltas
from tests.support.passes import lineage

cpu = CpuKernels()
reference = ReferenceKernels()
PARENTS = (0, 0, 0, 1, 2, 4, 5)
KEPT = [0, 2, 4]
SEATS = np.array([3, 1, 0])
COUNTS = [7, 5, 0]


def by_definition(memory, deltas, sequence, rows):
    for row in rows:
        query, key, value, log_decay, rate = (each[sequence, row] for each in deltas)
        query = query.repeat(2, axis=0)
        key = key.repeat(2, axis=0)
        memory = memory * np.exp(log_decay)[:, None, None]
        error = value - np.einsum("hkv,hk->hv", memory, key)
        memory = memory + np.einsum("h,hk,hv->hkv", rate, key, error)
    return memory, np.einsum("hkv,hk->hv", memory, query)


@partial(jax.jit, static_argnums=0)
def run(kernels, memories, deltas, metadata, kept):
    outputs, trace = kernels.gated_delta_rule(memories, deltas, metadata)
    return outputs, kernels.update_state(memories, trace, metadata, kept)


def check(kernels, seed):
    """The second sequence is new, so whatever its seat holds is ignored."""
    random = np.random.default_rng(seed)
    live = np.arange(7) < np.array(COUNTS)[:, None]
    queries, keys = random.normal(size=(2, 3, 7, 2, 10)) / 3
    decays, rates = random.uniform(size=(2, 3, 7, 4))
    deltas = Deltas(queries, keys, random.normal(size=(3, 7, 4, 43)), -300 * decays**12, rates)
    for each in deltas:
        each[~live] = np.nan
    memories = random.normal(size=(4, 4, 10, 43))
    memories[1] = np.nan
    mask = np.array([[np.isin(range(7), lineage(PARENTS, node)) for node in range(7)]] * 3)
    metadata = AttentionMetadata(
        SEATS[:, None], np.array([9, 0, 0]), mask.sum(-1), mask, live, SEATS
    )

    outputs, after = run(kernels, memories, deltas, metadata, np.isin(range(7), KEPT) & live)
    for sequence, before in enumerate([memories[3], np.zeros((4, 10, 43))]):
        for node in range(COUNTS[sequence]):
            _, expected = by_definition(before, deltas, sequence, lineage(PARENTS, node))
            np.testing.assert_allclose(outputs[sequence, node], expected, atol=1e-5)
        expected, _ = by_definition(before, deltas, sequence, KEPT)
        np.testing.assert_allclose(after[SEATS[sequence]], expected, atol=1e-5)
    np.testing.assert_array_equal(after[2], memories[2].astype(np.float32))


@pytest.mark.parametrize("seed", range(3))
def test_the_reference(seed):
    check(reference, seed)


def test_the_cpu_kernels(instruction_set):
    check(cpu, 0)


def test_layer_norm(instruction_set):
    random = np.random.default_rng(0)
    live = np.ones((1, 3), bool)
    x = 50 + random.normal(size=(1, 3, 43))
    weight, bias = random.normal(size=(2, 43))
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 0.1
    ) * weight + bias
    for kernels in (cpu, reference):
        found = kernels.layer_norm(
            *map(jax.numpy.asarray, (x, weight, bias)), 0.1, jax.numpy.asarray(live)
        )
        np.testing.assert_allclose(found, expected, atol=1e-4)

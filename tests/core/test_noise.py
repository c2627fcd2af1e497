import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from specjax.core.noise import Stream, gumbel, make_keys, uniform
from specjax.engine.inputs.prompts import derive_seed

SIZE = 100_000


def keys(low=0, high=0, stream=Stream.TARGET, position=0, node=0):
    low, high, position = np.broadcast_arrays(*map(np.atleast_1d, (low, high, position)))
    seeds = jnp.asarray(np.stack([low, high], axis=1), jnp.uint32)
    return make_keys(seeds, stream, jnp.asarray(position)[:, None], node)[:, 0]


# Seeds, positions and ids are small consecutive integers: the worst case for a hash.
SWEEPS = {
    "token": lambda: uniform(keys(), SIZE)[0],
    "seed": lambda: uniform(keys(low=np.arange(SIZE)), 1)[:, 0],
    "high seed": lambda: uniform(keys(high=np.arange(SIZE)), 1)[:, 0],
    "position": lambda: uniform(keys(position=np.arange(SIZE)), 1)[:, 0],
}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_neighbours_are_uniform_and_independent(sweep):
    draws = np.asarray(SWEEPS[sweep](), np.float64)
    assert stats.kstest(draws, "uniform").pvalue > 1e-3
    pairs = np.histogram2d(draws[::2], draws[1::2], 16, [[0, 1], [0, 1]])[0]
    assert stats.chisquare(pairs.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    "other", [{"low": 1}, {"high": 1}, {"position": 1}, {"node": 1}, {"stream": Stream.DRAFT}]
)
def test_neighbouring_keys_are_unrelated(other):
    first, second = uniform(keys(), SIZE)[0], uniform(keys(**other), SIZE)[0]
    assert stats.pearsonr(first, second).pvalue > 1e-3


def test_gumbel_noise_is_accurate_in_its_upper_tail():
    noise, u = gumbel(keys(), 10 * SIZE)[0], np.asarray(uniform(keys(), 10 * SIZE)[0], np.float64)
    assert stats.kstest(noise, "gumbel_r").pvalue > 1e-3
    np.testing.assert_allclose(noise, -np.log(-np.log1p(-u)), atol=1e-5)


def test_seeds_mean_the_same_in_every_release():
    key = keys(low=1, high=2, position=3)
    assert key.tolist() == [[3438657518, 4112384263]]
    assert uniform(key, 3).tolist() == [
        [0.6765428185462952, 0.6162039637565613, 0.3367069959640503]
    ]
    assert [derive_seed(7, index) for index in range(3)] == [7, 33770921959639, 128099373256333]


ONE_KEY_FOR_THREE_ROWS = """
import jax, jax.numpy as jnp, numpy as np
from specjax.core.noise import Stream, make_keys

def keys(seeds, lengths, seats):
    return make_keys(seeds[seats], Stream.TARGET, lengths[seats][:, None] + jnp.full((1, 3), 2))

jax.jit(keys)(np.zeros((17, 2), "uint32"), np.zeros(17, "int32"), np.zeros(1, "int32"))
"""


@pytest.mark.slow
@pytest.mark.optimized
def test_llvms_vectoriser_does_not_hang_on_the_hash():
    """Only a process of its own has XLA's default flags, and can be ended while it compiles."""
    usual = os.environ | {"XLA_FLAGS": ""}
    subprocess.run(
        [sys.executable, "-c", ONE_KEY_FOR_THREE_ROWS], env=usual, timeout=120, check=True
    )

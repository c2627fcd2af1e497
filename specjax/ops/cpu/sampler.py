"""`Sampler` on the CPU, where work on whole vocabularies in XLA would cost as much as the model."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.sequences import Sequences
from specjax.core.token_subset import TokenSubset
from specjax.core.tree import Tree
from specjax.ops.api import Keys, Live, Logits, Picks
from specjax.ops.cpu.library import absent, kernel

unrolls_loops = False


def _operands(logits: Logits, tree: Tree, sequences: Sequences) -> list[Array]:
    """In the order in which `take_sampler` in native/operands.h reads them."""
    params = sequences.sampling
    integers = [
        tree.tokens,
        tree.parents,
        jnp.minimum(tree.count, tree.size),
        sequences.tokens,
        params.stop_ids,
        params.bias_ids,
        sequences.lengths,
        sequences.prompt_lengths,
        params.top_k,
        params.min_length,
        params.lasting_biases,
    ]
    floats = [
        params.temperature,
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
        params.bias,
    ]
    return [logits.astype(jnp.float32), *(array.astype(jnp.int32) for array in integers), *floats]


def score(logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
    return kernel("score", logits.shape)(*_operands(logits, tree, sequences))


def pick(scores: Logits, live: Live, temperature: Array, keys: Keys, count: int) -> Picks:
    rows = scores.shape[:2]
    stacked = kernel("pick", (2, *rows, count), jnp.int32)(
        scores.astype(jnp.float32),
        jnp.broadcast_to(live, rows).astype(bool),
        temperature,
        jnp.broadcast_to(keys, (*rows, 2)),
    )
    return _as_picks(stacked)


def draft(
    logits: Logits,
    tree: Tree,
    sequences: Sequences,
    keys: Keys,
    count: int,
    subset: TokenSubset | None,
) -> Picks:
    rows = logits.shape[:2]
    stacked = kernel("draft", (2, *rows, count), jnp.int32)(
        *_operands(logits, tree, sequences),
        jnp.broadcast_to(keys, (*rows, 2)),
        absent(np.int32) if subset is None else subset.tokens.astype(jnp.int32),
        vocab=np.int64(logits.shape[2] if subset is None else len(subset.columns)),
    )
    return _as_picks(stacked)


def _as_picks(stacked: Array) -> Picks:
    """The kernels give the bits of the probabilities, stacked under the tokens."""
    tokens, probability_bits = stacked
    return Picks(tokens, probability_bits.view(jnp.float32))


def sample(
    logits: Logits, tree: Tree, sequences: Sequences, keys: Keys
) -> Int[Array, "batch rows"]:
    return kernel("sample", tree.tokens.shape, jnp.int32)(*_operands(logits, tree, sequences), keys)

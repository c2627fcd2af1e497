"""`Sampler` on the CPU, where work on whole vocabularies in XLA would cost as much as the model."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.ops.api import Keys, Live, Logits, Picks
from specjax.ops.cpu.library import kernel


def _operands(logits: Logits, tree: Tree, sequences: Sequences) -> list[Array]:
    options = sequences.sampling
    integers = [
        *(tree.tokens, tree.parents, jnp.minimum(tree.count, tree.size), sequences.tokens),
        *(options.stop_ids, options.bias_ids),
        *(sequences.lengths, sequences.prompt_lengths, options.top_k, options.min_length),
        options.lasting_biases,
    ]
    return [
        logits.astype(jnp.float32),
        *(array.astype(jnp.int32) for array in integers),
        *(options.temperature, options.top_p, options.min_p, options.repetition_penalty),
        *(options.frequency_penalty, options.presence_penalty, options.bias),
    ]


def score(logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
    return kernel("score", logits.shape)(*_operands(logits, tree, sequences))


def pick(scores: Logits, live: Live, temperature: Array, keys: Keys, count: int) -> Picks:
    rows = scores.shape[:2]
    both = kernel("pick", (2, *rows, count), jnp.int32)(
        *(scores.astype(jnp.float32), jnp.broadcast_to(live, rows).astype(bool)),
        *(temperature, jnp.broadcast_to(keys, (*rows, 2))),
    )
    return Picks(both[0], both[1].view(jnp.float32))


def sample(
    logits: Logits, tree: Tree, sequences: Sequences, keys: Keys
) -> Int[Array, "batch rows"]:
    return kernel("sample", tree.tokens.shape, jnp.int32)(*_operands(logits, tree, sequences), keys)

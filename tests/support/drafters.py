"""Drafters that know the answer."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import specjax
from specjax.drafters import Proposal


class Oracle(specjax.Drafter):
    """Holds whole texts, and takes a request's seed as the number of its text.

    If `right`, the true tokens lie on the way to the tree's last node. All others are wrong.
    """

    def __init__(self, texts, vocab_size, right=True):
        table = np.zeros((len(texts), max(map(len, texts)) + 130), np.int32)
        for row, text in zip(table, texts, strict=True):
            row[: len(text)] = text
        self.texts, self.vocab_size, self.right = nnx.data(jnp.asarray(table)), vocab_size, right

    def propose(self, state, context):
        sequences, paths = context.sequences, context.shape.paths[1:]
        places = sequences.root_positions[:, None] + np.array([len(path) for path in paths])
        true = self.texts[sequences.sampling.seed[:, :1], places]
        on_way = [self.right and path == paths[-1][: len(path)] for path in paths]
        offsets = np.where(on_way, 0, [1 + path[-1] for path in paths])
        return Proposal(context.tree((true + offsets) % self.vocab_size)), state


def texts_of(results):
    return [result.prompt_token_ids + result.token_ids for result in results]

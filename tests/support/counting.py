"""A target that counts, and an EAGLE-3 drafter that follows it only when it is wired as meant.

A token's class is its id modulo 24, and the target follows class c by the token c + 1. Its second
layer copies the class to where the drafter looks, and its third adds noise there. So only the input
of layer 2 is a good first tap.
"""

import os
from unittest import mock

import jax
import numpy as np

from specjax import Draft
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.drafters.readings import choice, scoring
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import platform_for
from tests.support.checkpoints import VOCAB, edit_tensors, write_checkpoint
from tests.support.eagles import RandomEagle

CLASSES = 24
TAPS = [2, 3, 4]
_SAME = np.eye(CLASSES, dtype=np.float32)
_NEXT = np.roll(_SAME, 1, axis=0)


def _clear(tensors):
    for name, values in tensors.items():
        values[:] = "norm" in name


def _add_to_stream(tensors, layer, matrix, first_channel):
    """The layer's MLP adds a positive multiple of `matrix` times the class."""
    tensors[f"{layer}.mlp.gate_proj.weight"][:CLASSES, :CLASSES] = _SAME
    tensors[f"{layer}.mlp.up_proj.weight"][:CLASSES, :CLASSES] = _SAME
    channels = slice(first_channel, first_channel + CLASSES)
    tensors[f"{layer}.mlp.down_proj.weight"][channels, :CLASSES] = matrix


IDS = "eagle_aux_hidden_state_layer_ids"
SHARED_NAME = {"spelling": "midlayer", "architectures": ["LlamaForCausalLMEagle3"]}
# Both are against the defaults: the feedback is normed, and the nested ids count inputs.
FOR_VLLM = SHARED_NAME | {"norm_output": True, "eagle_config": {IDS: TAPS}}


def write_counter(folder):
    def count(tensors):
        _clear(tensors)
        tensors["model.embed_tokens.weight"][:, :CLASSES] = _SAME[np.arange(VOCAB) % CLASSES]
        noise = np.random.default_rng(0).normal(size=_SAME.shape)
        _add_to_stream(tensors, "model.layers.1", _SAME / 72, CLASSES)
        _add_to_stream(tensors, "model.layers.2", noise / 72, CLASSES)
        tensors["lm_head.weight"][:CLASSES, :CLASSES] = 4 * _NEXT

    edit_tensors(write_checkpoint(folder, num_hidden_layers=5), count)
    return folder


def counting_eagle(target, normed_feedback=False, normed_head=True):
    """Its last norm changes the sign, so the state on the wrong side of that is of no use."""
    eagle = RandomEagle(target, 3, ["lm_head.weight"], norm_before_residual=True)
    tensors = eagle.tensors
    _clear(tensors)
    tensors["fc.weight"][:CLASSES, CLASSES : 2 * CLASSES] = _SAME
    raw_sign = -1 if normed_feedback else 1
    _add_to_stream(tensors, "layers.0", raw_sign * _NEXT, 0)
    tensors["norm.weight"][:] = -1
    tensors["lm_head.weight"][:CLASSES, :CLASSES] = _NEXT * (
        -raw_sign if normed_head else raw_sign / 8
    )
    return eagle


def load_twice_on_a_host(homes, target, drafter, **layout):
    """Work for one of two processes that share a model. Each has a cache folder of its own."""
    os.environ["XDG_CACHE_HOME"] = str(homes / str(jax.process_index()))
    scoring.ANSWER_TOKENS = 8  # each token takes several exchanges
    platform = platform_for(layout)
    arguments = Draft(drafter, taps=TAPS), Checkpoint(target), platform, Precision()
    with mock.patch.object(choice, "_measure", wraps=choice._measure) as measure:
        loaded = [make_drafter(*arguments) for _ in range(2)]
    return [each.describe()["measured norm_output"] for each in loaded], measure.call_count

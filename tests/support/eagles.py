"""Random EAGLE drafters in each published layout, with the equations that they stand for."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.attention_metadata import AttentionMetadata
from specjax.drafters import DraftContext, Observation, TreeShape
from specjax.drafters.factory import make_drafter
from specjax.models.loading.precision import Precision
from specjax.models.target import Capacity
from tests.support.checkpoints import (
    CONFIG,
    LONGROPE,
    MINICPM,
    VOCAB,
    as_weights,
    layer_shapes,
    write_checkpoint,
)
from tests.support.equations import EagleEquations, TargetEquations
from tests.support.passes import Model, lineage, make_sequences

TREE = TreeShape.from_paths([(0,), (1,), (0, 0), (1, 0), (1, 0, 0)])
TOKENS = np.sort(np.random.default_rng(0).permutation(VOCAB)[:100])
LAYER = CONFIG | {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 80}
MISTRAL_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "rms_norm_eps": "norm_eps",
}
SPELLINGS = {
    "midlayer": {"layers.0.": "midlayer."},
    "minicpm for vllm": {
        "layers.": "model.eagle_layers.",
        **{name: f"model.{name}" for name in ("fc.", "input_norm", "embed_tokens")},
    },
    "mistral": {
        "fc.": "eagle_linear.",
        **{f"self_attn.{n}_proj": f"attention.w{n}" for n in "qkvo"},
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    },
}


class RandomEagle:
    """`meant` goes to the equations alone, and the other settings to the files too."""

    def __init__(self, target, version, extras=(), family="Llama", meant=None, **settings):
        self.target, self.config = target, LAYER | settings
        self.meant = {"taps": [2, 4, 5]} if meant is None and version == 3 else meant or {}
        width, rows = self.config["hidden_size"], len(self.meant.get("tokens", range(VOCAB)))
        tap_width, taps = CONFIG["hidden_size"], len(self.meant.get("taps", ()))
        shapes = {"fc.weight": (width, 2 * width)}
        for layer in range(self.config["num_hidden_layers"]):
            shapes |= dict(layer_shapes(family, self.config, layer))
        optional = {
            "fc.bias": (width,),
            "embed_tokens.weight": (VOCAB, width),
            "lm_head.weight": (rows, width),
            "input_norm.weight": (taps * tap_width,),
        }
        if version == 1:
            del shapes["layers.0.input_layernorm.weight"]
        else:
            shapes["fc.weight"] = width, taps * tap_width
            for name in (f"layers.0.self_attn.{n}_proj.weight" for n in "qkv"):
                shapes[name] = shapes[name][0], 2 * width
            extras = *extras, "layers.0.hidden_norm.weight", "norm.weight"
        shapes |= {name: optional.get(name, (width,)) for name in extras}
        random = np.random.default_rng(1)
        self.tensors = {
            name: as_weights(name, random.normal(size=shape)).astype(np.float32)
            for name, shape in shapes.items()
            if all(shape)
        }
        if version == 1:  # its feedback has no norm, and would grow beyond float32's precision
            self.tensors["fc.weight"] /= 2

    def equations(self):
        return EagleEquations(self.config | self.meant, self.tensors, TargetEquations(self.target))

    def save(self, folder, spelling=None, nested=False, **stated):
        folder.mkdir(exist_ok=True)
        tensors, config, files = dict(self.tensors), self.config | stated, ("config", "model")
        if size := config.get("draft_vocab_size"):
            tokens = self.meant.get("tokens", np.arange(size))
            tensors |= {"d2t": tokens - np.arange(size), "t2d": np.isin(np.arange(VOCAB), tokens)}
        for ours, theirs in SPELLINGS.get(spelling, {}).items():
            tensors = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
        if spelling == "mistral":
            config = {MISTRAL_KEYS.get(k, k): v for k, v in config.items() if k != "model_type"}
            files = "params", "consolidated"
        if nested:
            layer = {key: config.pop(key) for key in LAYER}
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            config["speculators_config"] = {"verifier": {"name_or_path": str(self.target)}}
        (folder / f"{files[0]}.json").write_text(json.dumps(config))
        save_file(tensors, folder / f"{files[1]}.safetensors")
        return folder


@partial(jax.jit, static_argnums=(0, 1))
def _propose(platform, shape, target, drafter, sequences, cache):
    rows, pages = sequences.tokens.shape[1], sequences.page_table.shape[1] + 1
    start, count = jnp.zeros(1, jnp.int32), sequences.lengths - 1
    metadata = AttentionMetadata.causal(sequences.page_table, start, count, rows).replace(
        seats=sequences.seats
    )
    final, taps, cache = target(sequences.tokens, metadata, cache, drafter.taps())
    context = DraftContext(sequences, shape, target, cache, platform.sampler, shares_noise=False)
    state = drafter.init_state(Capacity(pages, platform.page_size, 2))
    seen = Observation(sequences.tokens, start, count, final, taps, None)
    return drafter.propose(drafter.observe(state, seen, context), context)[0]


def draft_once(target, drafter, text, platform="cpu", shape=TREE):
    """The drafter's probabilities after each path of a sampled tree that has children."""
    model = Model(target, platform)
    drafter = make_drafter(drafter, Checkpoint(target), model.platform, Precision("float32"))
    cache, table = model.empty(1, 64)
    sequences = make_sequences([text], temperature=1).replace(page_table=table)
    tree, probabilities, _ = _propose(
        model.platform, shape, model.target, drafter, sequences, cache
    )
    return by_path(tree.tokens[0], shape.parents, probabilities[0])


def by_path(tokens, parents, probabilities):
    return {
        tuple(int(tokens[n]) for n in lineage(parents, node)[1:]): np.asarray(probabilities[node])
        for node in set(parents[1:])
    }


def minicpm_eagle(folder, extras=(), **settings):
    target = write_checkpoint(folder, **MINICPM, rope_scaling=LONGROPE)
    norms = ["layers.0.input_layernorm.weight", "input_norm1.weight", "input_norm2.weight", *extras]
    return RandomEagle(target, 1, norms, **MINICPM, rope_scaling=LONGROPE, **settings)

"""The ways in which EAGLE drafters are published, told apart by their tensors.

Drafters ask for tensors by the names of speculators, and read a flat config of transformers.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.settings import Settings
from specjax.checkpoints.tensors import INTEGER_TYPES, StoredTensor
from specjax.checkpoints.torch_files import read_torch_file
from specjax.core.errors import CheckpointError, is_integer, show

_UNUSED = re.compile(r"(^|\.)(rotary_emb\.|verifier_norm\.|verifier_lm_head\.|t2d$)")
_MISTRAL_NAMES = {
    "fc.": "eagle_linear.",
    "embed_tokens.": "tok_embeddings.",
    "lm_head.": "output.",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    **{f"mlp.{n}_proj": f"feed_forward.w{i}" for i, n in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
_MISTRAL_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "rms_norm_eps": "norm_eps",
}


@dataclass(frozen=True)
class EagleFiles:
    dialect: str
    config: Settings
    tensors: Mapping[str, StoredTensor]  # the weights, by their stored names
    spellings: Mapping[str, str] = field(default_factory=dict)  # replacements, in order
    vocabulary: np.ndarray | None = None  # the target's id for each row of a reduced head

    def spell(self, name: str) -> str:
        for ours, theirs in self.spellings.items():
            name = name.replace(ours, theirs)
        return name

    def has(self, name: str) -> bool:
        return self.spell(name) in self.tensors


def _has(checkpoint: Checkpoint, *parts: str) -> bool:
    return any(f".{part}." in f".{name}." for name in checkpoint.tensors for part in parts)


def is_eagle3(checkpoint: Checkpoint) -> bool:
    named = checkpoint.config.get("speculators_model_type") == "eagle3"
    return named or _has(checkpoint, "hidden_norm", "midlayer")


def _fuses(checkpoint: Checkpoint) -> bool:
    """A whole model may have such a tensor too, in its MTP module."""
    is_model = any(name.startswith("model.layers.") for name in checkpoint.tensors)
    return not is_model and _has(checkpoint, "fc", "fusion_fc", "input_norm1", "eagle_linear")


def is_eagle(checkpoint: Checkpoint) -> bool:
    named = checkpoint.config.get("speculators_model_type") is not None
    return named or _fuses(checkpoint) or "layers.0.mlp.up_proj.weight" in checkpoint.tensors


def refuse_as_model(checkpoint: Checkpoint) -> None:
    """Their configs pass for those of one-layer models."""
    if _fuses(checkpoint):
        raise CheckpointError(
            f"{show(checkpoint.name)} is an EAGLE drafter. Give its target as the model, and this "
            "as the drafter."
        )


def flatten_config(config: Settings) -> Settings:
    """speculators keeps the layer's settings in a section."""
    return Settings(
        {**config.section("transformer_layer_config").values, **config.values}, config.origin
    )


def read_eagle(checkpoint: Checkpoint) -> EagleFiles:
    _refuse_look_alikes(checkpoint)
    tensors = {n: tensor for n, tensor in checkpoint.tensors.items() if not _UNUSED.search(n)}
    config, offsets = flatten_config(checkpoint.config), tensors.pop("d2t", None)
    if _has(checkpoint, "eagle_linear"):
        return _mistral(config, tensors)

    spellings = {}
    if _has(checkpoint, "midlayer"):
        spellings = {"layers.0.": "midlayer."}
    elif _has(checkpoint, "eagle_layers"):
        spellings = {"layers.": "model.eagle_layers."}
        spellings |= {name: f"model.{name}" for name in ("fc.", "input_norm", "embed_tokens.")}
    if _has(checkpoint, "input_norm1"):
        tensors = {n: t for n, t in tensors.items() if n.removeprefix("model.") != "norm.weight"}
    files = EagleFiles(_dialect(checkpoint), config, tensors, spellings)
    return replace(files, vocabulary=_vocabulary(checkpoint, files, offsets))


def _refuse_look_alikes(checkpoint: Checkpoint) -> None:
    kind = checkpoint.config.get("speculators_model_type")
    if kind == "eagle" or _has(checkpoint, "fusion_fc"):
        what = "an EAGLE-1 drafter in the legacy layout of speculators, which has dropped it too"
    elif _has(checkpoint, "mask_hidden"):
        what = "a P-EAGLE drafter (it has 'mask_hidden'), which is another algorithm"
    elif kind not in (None, "eagle3"):
        what = f"a speculators checkpoint of the type {show(kind)}"
    else:
        return
    raise CheckpointError(
        f"{show(checkpoint.name)} is {what}. specjax does not read it. Use an EAGLE-3 drafter, or "
        "an EAGLE-1 drafter in its original layout."
    )


def _dialect(checkpoint: Checkpoint) -> str:
    if _has(checkpoint, "input_norm1"):
        return "MiniCPM for vLLM" if _has(checkpoint, "eagle_layers") else "MiniCPM for CPM.cu"
    if checkpoint.config.get("speculators_model_type"):
        return "speculators"
    by_specforge = checkpoint.config.get("architectures") == ["LlamaForCausalLMEagle3"]
    return "SpecForge" if by_specforge else "original"


def _mistral(params: Settings, tensors: dict[str, StoredTensor]) -> EagleFiles:
    values: dict[str, Any] = {ours: params.get(theirs) for ours, theirs in _MISTRAL_KEYS.items()}
    if yarn := params.section("yarn").values:
        scaling = {
            "rope_type": "yarn",
            "beta_fast": yarn.get("beta"),
            "beta_slow": yarn.get("alpha"),
        }
        unscaled = {} if yarn.get("apply_scale", True) else {"attention_factor": 1}
        values["rope_scaling"] = {**yarn, **scaling, **unscaled}
    config = params.with_values(
        **{key: value for key, value in values.items() if value is not None}
    )

    # Its RoPE turns neighbouring channels together; ours pairs each with one half a head away.
    width = config.integer("hidden_size") // config.integer("num_attention_heads")
    head_dim = config.integer("head_dim", width)
    for name, tensor in tensors.items():
        rows = tensor.shape[0] if tensor.shape else 0
        if name.endswith((".wq.weight", ".wk.weight")) and rows % head_dim == head_dim % 2 == 0:
            order = np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
            tensors[name] = tensor.rows(order)
    return EagleFiles("Mistral", config, tensors, _MISTRAL_NAMES)


def _vocabulary(
    checkpoint: Checkpoint, files: EagleFiles, offsets: StoredTensor | None
) -> np.ndarray | None:
    config, name = files.config, show(checkpoint.name)
    whole = config.integer("vocab_size")
    size = config.integer("draft_vocab_size", whole, high=whole)
    if size < whole:
        if offsets is None or offsets.shape != (size,) or offsets.dtype not in INTEGER_TYPES:
            raise CheckpointError(
                f"{name} has a reduced vocabulary, and needs the tensor 'd2t', of {size} integers."
            )
        ids, origin = (np.arange(size) + offsets.read()).tolist(), "'d2t'"
    elif lists := sorted(checkpoint.folder.glob("freq_*.pt"), key=lambda p: (len(p.name), p.name)):
        ids, origin = read_torch_file(lists[-1]), show(lists[-1].name)
        if isinstance(ids, StoredTensor) and len(ids.shape) == 1 and ids.shape[0] <= whole:
            ids = ids.read().tolist()
    else:
        return None
    known = isinstance(ids, list) and ids and all(is_integer(i) and 0 <= i < whole for i in ids)
    if not known or len(set(ids)) < len(ids):
        raise CheckpointError(f"In {name}, {origin} must lead to distinct tokens below {whole}.")
    return np.array(ids, np.int32)

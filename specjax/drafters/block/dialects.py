"""Reads the formats (dialects) in which block drafters are published.

Whatever the dialect, the result has the tensor names that vLLM reads, and one flat config.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor, Tensors
from specjax.checkpoints.torch_files import read_torch_file
from specjax.drafters.common.draft_files import (
    DraftFiles,
    deinterleave,
    read_vocabulary,
    used_tensors,
)
from specjax.utils.errors import CheckpointError, show

MASK_EMBEDDING = "mask_embedding"
_PLAIN = "DFlashDraftModel"
_DEEPSPEC = "Qwen3DSparkModel"
_ANGELSLIM = "QwenDFlashDraftModel"
ARCHITECTURES = {
    "dflash": _PLAIN,
    "dflash2": "DFlash2DraftModel",
    "lilicorr": "LiLiCorrDraftModel",
    "dspark": "DSparkDraftModel",
}
# A config that names plain DFlash may reveal another head by one of these keys.
_HEAD_KEYS = {
    "selector_rank": "dflash2",
    "lilicorr_num_layers": "lilicorr",
    "markov_rank": "dspark",
}
# Patterns that rewrite stored tensor names, applied in order.
_ALIASES = {
    r"^model\.": "",
    r"^logit_head\.": "",
    r"^midlayer\.": "layers.0.",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
    r"^context_proj\.": "fc.",
    r"^context_norm\.": "hidden_norm.",
    r"^final_norm\.": "norm.",
    r"_codebook\.weight$": "_codebook",
    r"^(markov_w1|markov_w2|gate_proj|joint_proj)\.": r"markov_head.\1.",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^lilicorr\.feature_mlp\.0\.": "lilicorr.feature_norm.",
    r"^(lilicorr\.feature_mlp)\.1\.": r"\1.up_proj.",
    r"^(lilicorr\.feature_mlp)\.3\.": r"\1.down_proj.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.0\.": r"\1.up_proj.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.2\.": r"\1.down_proj.",
}
_SPELLINGS = {"_codebook.weight": "_codebook", "in_proj.": "in_proj_"}
_ROTATED = re.compile(r"self_attn\.[qk]_(proj|norm)\.")
# speculators copies its target's config into the drafter's, but ignores these keys.
_OF_THE_TARGET = "final_logit_softcapping", "logit_scale", "output_multiplier", "is_causal"


def stated_kind(config: HFConfig) -> str | None:
    """Returns the algorithm that the config names, if it is of speculators or a block drafter."""
    if (kind := config.get("speculators_model_type")) is not None:
        return str(kind)
    named = config.architecture
    flat = _flatten(config)
    kinds = {name: kind for kind, name in ARCHITECTURES.items()}
    kinds |= {_DEEPSPEC: "dspark", _ANGELSLIM: "dflash"}
    if named == _PLAIN or (named is None and config.get("dflash_config")):
        implied = (kind for key, kind in _HEAD_KEYS.items() if flat.get(key))
        return str(flat.get("projector_type", next(implied, "dflash")))
    if named in kinds:
        return str(flat.get("projector_type", kinds[named]))
    if re.search("dflash|dspark", str(named).lower()):
        return named
    return f"{named} with a dflash_config" if config.get("dflash_config") else None


def _stated(hf_config: HFConfig) -> dict[str, Any]:
    """Returns the keys that are not null."""
    return {key: value for key, value in hf_config.values.items() if value is not None}


def _flatten(config: HFConfig) -> HFConfig:
    layer = _stated(config.section("transformer_layer_config"))
    layer = {key: value for key, value in layer.items() if key not in _OF_THE_TARGET}
    own = _stated(config.section("dflash_config"))
    return HFConfig(layer | _stated(config) | own, config.origin)


def _dialect(config: HFConfig) -> str:
    own = config.section("dflash_config")
    if config.get("speculators_model_type"):
        return "speculators"
    if config.architecture == _ANGELSLIM:
        return "AngelSlim"
    if config.get("target_num_hidden_layers") or config.get("model_type") in ("dflash", "dspark"):
        return "TorchSpec"
    if own.get("causal") is not None:
        return "ModelOpt"
    if config.architecture == _DEEPSPEC:
        return "DeepSpec"
    return "SpecForge" if stated_kind(config) == "dspark" else "z-lab"


def _anchor_first(config: HFConfig, dialect: str) -> bool:
    """Whether the anchor's own row gives the first draft. Two keys in two places may say so."""
    keys = "sample_from_anchor", "shift_label"
    sections = config, config.section("dflash_config")
    stated = {each.flag(key) for each in sections for key in keys if each.get(key) is not None}
    if len(stated) > 1:
        raise CheckpointError(
            f"In {config.origin}, the values of {' and '.join(map(repr, keys))} disagree about "
            "the layout of a block. Keep the one that it was trained with."
        )
    if stated:
        return stated.pop()
    return stated_kind(config) == "dspark" and dialect != "speculators"


def describe_block(config: HFConfig, defaults: Mapping[str, Any]) -> DraftFiles:
    """Reads only the config. `defaults` are the algorithm's, for the keys that it lacks."""
    dialect = _dialect(config)
    values = {**defaults, **_flatten(config).values}
    if isinstance(kind := values.get("markov_head_type"), str):
        values["markov_head_type"] = kind.lower()
    values["sample_from_anchor"] = _anchor_first(config, dialect)
    return DraftFiles(dialect, HFConfig(values, config.origin), {}, _SPELLINGS)


def read_block(checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> DraftFiles:
    files = describe_block(checkpoint.config, defaults)
    tensors = _renamed(checkpoint)
    config = files.config
    if config.flag("has_own_lm_head") and "lm_head.weight" not in tensors:
        config.refuse("has_own_lm_head", "false for a drafter without 'lm_head.weight'")
    vocabulary = read_vocabulary(checkpoint, config, tensors.pop("d2t", None))
    return replace(files, tensors=tensors | _mask_embedding(checkpoint), vocabulary=vocabulary)


def for_half_split_rope(files: DraftFiles, head_dim: int, rotary_dim: int) -> DraftFiles:
    """Reorders the query and key weights of a drafter that was trained with interleaved RoPE."""
    if files.config.flag("is_neox_style", True):
        return files
    tensors = {
        name: deinterleave(tensor, head_dim, rotary_dim) if _ROTATED.search(name) else tensor
        for name, tensor in files.tensors.items()
    }
    return replace(files, tensors=tensors)


def read_head_dim(config: HFConfig) -> int:
    derived = config.integer("hidden_size") // config.integer("num_attention_heads")
    return config.integer("head_dim", 128 if config.get("model_type") == "qwen3" else derived)


def _renamed(checkpoint: Checkpoint) -> Tensors:
    tensors: Tensors = {}
    for stored, tensor in used_tensors(checkpoint).items():
        name = stored
        for theirs, ours in _ALIASES.items():
            name = re.sub(theirs, ours, name)
        if name in tensors:
            raise CheckpointError(
                f"{show(checkpoint.name)} holds {show(name)} twice, once as {show(stored)}. "
                "Keep the one that was trained."
            )
        tensors[name] = tensor
    return tensors


def _mask_embedding(checkpoint: Checkpoint) -> Tensors:
    """Reads the mask token's learned embedding, which some drafters keep in a separate file."""
    path = checkpoint.folder / f"{MASK_EMBEDDING}.pt"
    if not path.exists():
        return {}
    contents = read_torch_file(path)
    row = contents.get("embedding") if isinstance(contents, dict) else contents
    if not isinstance(row, StoredTensor) or not row.shape or row.dtype not in FLOAT_TYPES:
        raise CheckpointError(f"{path} must hold a vector of floats, alone or as 'embedding'.")
    if row.shape[:-1] == (1,):
        row = row.reshaped(row.shape[1])
    return {MASK_EMBEDDING: row}

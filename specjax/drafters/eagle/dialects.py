"""Reads the formats (dialects) in which EAGLE drafters are published.

Whatever the dialect, drafters ask for tensors by speculators' names, and read one flat config with
transformers' keys.
"""

from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensor_names import fuses, has_part
from specjax.checkpoints.tensors import StoredTensor
from specjax.drafters.common.draft_files import (
    DraftFiles,
    deinterleave,
    flatten_config,
    read_vocabulary,
    used_tensors,
)
from specjax.models.layers.latent_attention import split_up_projections

_MISTRAL_NAMES = {
    "fc.": "eagle_linear.",
    "embed_tokens.": "tok_embeddings.",
    "lm_head.": "output.",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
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


def is_eagle3(checkpoint: Checkpoint) -> bool:
    named = checkpoint.config.get("speculators_model_type") == "eagle3"
    return named or has_part(checkpoint, "hidden_norm", "midlayer")


def is_eagle(checkpoint: Checkpoint) -> bool:
    stated = checkpoint.config.get("is_eagle") is True  # Neuron's loaders require this key
    return stated or fuses(checkpoint) or "layers.0.mlp.up_proj.weight" in checkpoint.tensors


def may_be_eagle(config: HFConfig) -> bool:
    """Whether the architecture is EAGLE's or, as in the original release, a language model's."""
    named = config.architecture
    return named is None or "eagle" in named.lower() or named.endswith("ForCausalLM")


def read_eagle(checkpoint: Checkpoint) -> DraftFiles:
    config = flatten_config(checkpoint.config)
    tensors = split_up_projections(config, used_tensors(checkpoint))
    offsets = tensors.pop("d2t", None)
    if has_part(checkpoint, "eagle_linear"):
        return _mistral(config, tensors)

    spellings = {}
    if has_part(checkpoint, "midlayer"):
        spellings = {"layers.0.": "midlayer."}
    elif has_part(checkpoint, "eagle_layers"):
        spellings = {"layers.": "model.eagle_layers."}
        spellings |= {name: f"model.{name}" for name in ("fc.", "input_norm", "embed_tokens.")}
    elif any(name.startswith("model.layers.") for name in tensors):  # saved like a whole model
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if has_part(checkpoint, "input_norm1"):
        # MiniCPM's drafters may store a final norm, but do not apply it.
        tensors.pop("norm.weight", None)
        tensors.pop("model.norm.weight", None)
    files = DraftFiles(_dialect(checkpoint), config, tensors, spellings)
    return replace(files, vocabulary=read_vocabulary(checkpoint, files.config, offsets))


def _dialect(checkpoint: Checkpoint) -> str:
    if has_part(checkpoint, "input_norm1"):
        return "MiniCPM for vLLM" if has_part(checkpoint, "eagle_layers") else "MiniCPM for CPM.cu"
    config = checkpoint.config
    if config.get("speculators_model_type"):
        return "speculators"
    # The next three all write the architecture LlamaForCausalLMEagle3.
    if config.get("_torchspec_version"):
        return "TorchSpec"
    if config.section("eagle_config").get("next_layer_regular") is not None:
        return "ModelOpt"
    if config.architecture == "LlamaForCausalLMEagle3":
        return "SpecForge"
    return "AngelSlim" if config.architecture == "Eagle3LlamaForCausalLM" else "original"


def _mistral(params: HFConfig, tensors: dict[str, StoredTensor]) -> DraftFiles:
    """Translates Mistral's own config keys, and its interleaved RoPE."""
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

    width = config.integer("hidden_size") // config.integer("num_attention_heads")
    head_dim = config.integer("head_dim", width)
    for name, tensor in tensors.items():
        if name.endswith((".wq.weight", ".wk.weight")):
            tensors[name] = deinterleave(tensor, head_dim, head_dim)
    return DraftFiles("Mistral", config, tensors, _MISTRAL_NAMES)

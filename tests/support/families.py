"""A tiny model of each family that has no support file of its own, with all of its features."""

import json

import pytest

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.loading.load import abstract_model
from tests.support.checkpoints import CONFIG, write_random, write_tokenizer

WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 25}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "attention_bias": True,
}
GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4}
GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 20, "tie_word_embeddings": True}
GEMMA_3 = GEMMA | {
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
LATENT = {
    "num_key_value_heads": 6,
    "head_dim": None,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
}
DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
INDEXER = {"index_topk": 200, "index_n_heads": 2, "index_head_dim": 16}
MROPE = {"rope_type": "default", "mrope_section": [2, 2, 2], "mrope_interleaved": True}
# Each case's architecture, its model type, and its settings as published configs spell them.
FAMILIES = {
    "qwen3-moe": ("Qwen3Moe", "qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3-next": (
        "Qwen3Next",
        "qwen3_next",
        QWEN_EXPERTS
        | {"shared_expert_intermediate_size": 24, "full_attention_interval": 2, "head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 12},
    ),
    "mixtral": ("Mixtral", "mixtral", {"num_local_experts": 5}),
    "phi-4": (
        "Phi3",
        "phi3",
        {"partial_rotary_factor": 0.5, "sliding_window": 40, "pad_token_id": 0}
        | {"original_max_position_embeddings": 25}
        | {"rope_scaling": {"type": "yarn", "short_factor": [1, 2, 3], "long_factor": [2, 4, 9]}},
    ),
    "smollm3": (
        "SmolLM3",
        "smollm3",
        {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 9}
        | {"pad_token_id": 0},
    ),
    "granite": ("Granite", "granite", GRANITE | {"mlp_bias": True}),
    "granite-4": (
        "GraniteMoeHybrid",
        "granitemoehybrid",
        GRANITE | GRANITE_4 | {"shared_intermediate_size": 80},
    ),
    "olmo2": ("Olmo2", "olmo2", {"attention_bias": True}),
    "olmo3": ("Olmo3", "olmo3", WINDOWS | {"rope_scaling": YARN, "rope_theta": 5e5}),
    "ministral": ("Ministral", "ministral", WINDOWS),
    "ministral3": (
        "Ministral3",
        "ministral3",
        {"rope_parameters": YARN | {"rope_theta": 1e3, "llama_4_scaling_beta": 0.5}},
    ),
    "gemma2": ("Gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3", "gemma3_text", GEMMA_3),
    "gpt-oss": (
        "GptOss",
        "gpt_oss",
        {"sliding_window": 9, "num_local_experts": 6, "swiglu_limit": 1.5, "intermediate_size": 72}
        | {"rope_scaling": YARN | {"truncate": False}},
    ),
    "deepseek-v3": ("DeepseekV3", "deepseek_v3", DEEPSEEK),
    "deepseek-v3, plain queries": (
        "DeepseekV3",
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "deepseek-v3.2": ("DeepseekV32", "deepseek_v32", DEEPSEEK | INDEXER),
    "glm-5": ("GlmMoeDsa", "glm_moe_dsa", DEEPSEEK | INDEXER | {"rope_scaling": None}),
}
# Those that add a vision encoder to a text model.
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
MULTIMODAL = {
    "mistral3": ("Mistral3", "mistral3", "ministral3", FAMILIES["ministral3"][2], _TOWER),
    "gemma3 with vision": ("Gemma3", "gemma3", "gemma3_text", GEMMA_3, _TOWER),
    "qwen3-vl": ("Qwen3VL", "qwen3_vl", "qwen3_vl_text", {"rope_scaling": MROPE}, _QWEN_TOWER),
    "qwen3-vl-moe": (
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        "qwen3_vl_moe_text",
        QWEN_EXPERTS | {"rope_scaling": MROPE, "moe_intermediate_size": 36},
        _QWEN_TOWER,
    ),
}


def in_ci(*names):
    """All families. The others share these ones' layers, so they are left out of CI."""
    return [pytest.param(n, marks=() if n in names else pytest.mark.soak) for n in FAMILIES]


def config_of(name, **changes):
    def with_defaults(settings):
        merged = CONFIG | settings | changes
        return {key: value for key, value in merged.items() if value or key != "head_dim"}

    if name in FAMILIES:
        stem, model_type, settings = FAMILIES[name]
        names = {"architectures": [f"{stem}ForCausalLM"], "model_type": model_type}
        return names | with_defaults(settings)
    stem, model_type, text_type, settings, tower = MULTIMODAL[name]
    text = with_defaults(settings) | {"model_type": text_type}
    return {
        "architectures": [f"{stem}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": tower,
    }


def write_family(folder, name, mtp=False, **changes):
    """Without PyTorch, and so with the tensors that the layers ask for, not the published ones."""
    config = config_of(name, **changes)
    _, specs = abstract_model(HFConfig(config, name).with_defaults_from("text_config"))
    shapes = dict(specs.shapes)
    if mtp:
        shapes |= mtp_shapes(name, shapes)
    return write_random(folder, config, shapes)


def mtp_names(name):
    """The block's prefix; then its token norm, state norm, last norm and projection."""
    if name == "qwen3-next":
        parts = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
        return "mtp.layers.0.", *(f"mtp.{part}" for part in parts)
    parts = ("enorm", "hnorm", "shared_head.norm", "eh_proj")
    return "model.layers.2.", *(f"model.layers.2.{part}" for part in parts)


def mtp_shapes(name, shapes):
    """A module whose block is like the model's second layer."""
    block, *norms, projection = mtp_names(name)
    width = shapes["model.norm.weight"][0]
    own = {n.replace("model.layers.1.", block): s for n, s in shapes.items() if ".layers.1." in n}
    own |= {f"{norm}.weight": (width,) for norm in norms}
    return own | {f"{projection}.weight": (width, 2 * width)}


def randomise(module):
    """Norms, biases and sinks too, which transformers starts at 0 or 1."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if "norm" in name:
            tensor.copy_(tensor + values / 4)
        elif tensor.ndim:
            tensor.copy_(values * (0.5 if tensor.ndim == 1 else 1.2 / tensor.shape[-1] ** 0.5))
    return module.requires_grad_(False).eval()


def write_by_transformers(folder, name, **changes):
    """Returns transformers' model. Its config is saved in today's spelling."""
    import transformers

    config = config_of(name, **changes)
    kind = getattr(transformers, config["architectures"][0])
    settings = json.loads(json.dumps(config))
    del settings["model_type"]
    model = randomise(kind._from_config(kind.config_class(**settings), attn_implementation="eager"))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model

"""Random checkpoints of Gemma 4 and its assistant, in the published layout."""

import numpy as np

from tests.support.checkpoints import CONFIG, VOCAB, mlp_shapes, prefixed, write_random

WIDTH, NARROW, KINDS = CONFIG["hidden_size"], 40, ["sliding_attention", "full_attention"]
COMMON = CONFIG | {
    "model_type": "gemma4_text",
    "tie_word_embeddings": True,
    "global_head_dim": 24,
    "sliding_window": 9,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 5e3,
        },
    },
}
# After E2B, and after 26B-A4B.
SMALL = {
    "layer_types": [KINDS[0], *KINDS, *KINDS],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 3.0,
}
SPARSE = {
    "layer_types": KINDS,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}


def _layer(config, index, stores_keys):
    full, width = config["layer_types"][index] == KINDS[1], config["hidden_size"]
    dim, joined = 24 if full else 12, full and config.get("attention_k_eq_v")
    wide, narrow = config["num_attention_heads"] * dim, (1 if joined else 2) * dim
    shapes = {
        "q_proj.weight": (wide, width),
        "o_proj.weight": (width, wide),
        "q_norm.weight": (dim,),
    }
    if stores_keys:
        shapes |= {f"{n}_proj.weight": (narrow, width) for n in ("k" if joined else "kv")}
        shapes["k_norm.weight"] = (dim,)
    doubled = config.get("use_double_wide_mlp") and index >= 3
    shapes = prefixed("self_attn.", shapes) | mlp_shapes("mlp.", 200 if doubled else 100, width)
    norms = [
        f"{n}_layernorm" for n in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    ]
    if own := config["hidden_size_per_layer_input"]:
        shapes |= {
            "per_layer_input_gate.weight": (own, width),
            "per_layer_projection.weight": (width, own),
        }
        norms.append("post_per_layer_input_norm")
    if config.get("enable_moe_block"):
        shapes |= prefixed(
            "router.", {"proj.weight": (5, width), "scale": (width,), "per_expert_scale": (5,)}
        )
        shapes |= {"experts.gate_up_proj": (5, 40, width), "experts.down_proj": (5, width, 20)}
        norms += [
            "pre_feedforward_layernorm_2",
            *(f"post_feedforward_layernorm_{n}" for n in (1, 2)),
        ]
    return shapes | {f"{name}.weight": (width,) for name in norms} | {"layer_scalar": (1,)}


def _model(config, stores_keys):
    width, layers = config["hidden_size"], len(config["layer_types"])
    config["num_hidden_layers"] = layers
    shapes = {"embed_tokens.weight": (VOCAB, width), "norm.weight": (width,)}
    for index in range(layers):
        shapes |= prefixed(f"layers.{index}.", _layer(config, index, stores_keys))
    if own := config["hidden_size_per_layer_input"]:
        shapes["embed_tokens_per_layer.weight"] = VOCAB, own * layers
        shapes["per_layer_model_projection.weight"] = own * layers, width
        shapes["per_layer_projection_norm.weight"] = (own,)
    return shapes


def _temper(tensors):
    """Scores are not scaled, so the norms of the queries must keep them mild."""
    for name, values in tensors.items():
        if name.endswith(("scale", "scalar")):
            values[:] = 1 + np.tanh(values) / 2
        values *= 0.4 if "q_norm" in name else 1


def write_gemma4(folder, kind=SMALL, **changes):
    text = COMMON | kind | changes
    shapes = prefixed("model.language_model.", _model(text, stores_keys=True))
    shapes["model.audio_tower.output_proj.weight"] = 4, 8
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    return write_random(folder, config | {"text_config": text}, shapes, _temper)


def write_assistant(folder, target_kind=SMALL, centroids=True, **changes):
    text = COMMON | {"hidden_size": NARROW, "num_attention_heads": 4, "layer_types": KINDS}
    text |= {key: value for key, value in target_kind.items() if "k_eq_v" in key or "global" in key}
    shapes = prefixed("model.", _model(text, stores_keys=False))
    shapes |= {
        "pre_projection.weight": (NARROW, 2 * WIDTH),
        "post_projection.weight": (WIDTH, NARROW),
    }
    shapes |= {"masked_embedding.centroids.weight": (37, NARROW)} if centroids else {}
    config = {"architectures": ["Gemma4AssistantForCausalLM"], "model_type": "gemma4_assistant"}
    config |= {
        "text_config": text,
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": centroids,
    }
    config |= {"num_centroids": 37, "centroid_intermediate_top_k": 24} | changes

    def finish(tensors):
        _temper(tensors)
        if centroids:
            tensors["masked_embedding.token_ordering"] = np.random.default_rng(1).permutation(VOCAB)

    return write_random(folder, config, shapes, finish)


def write_pair(folder, kind=SMALL):
    write_assistant(folder.with_name(f"{folder.name}-assistant"), kind, centroids=kind is SMALL)
    return write_gemma4(folder, kind)

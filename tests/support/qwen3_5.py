"""Random Qwen3.5 checkpoints in the published layout."""

from tests.support.checkpoints import CONFIG, EOS, VOCAB, mlp_shapes, prefixed, write_random

WIDTH = CONFIG["hidden_size"]
TEXT = CONFIG | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
        "mrope_interleaved": True,
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 38,
    "linear_conv_kernel_dim": 4,
}
SPARSE = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
_MIXERS = {
    "linear_attention": prefixed(
        "linear_attn.",
        {"in_proj_qkv.weight": (192, WIDTH), "conv1d.weight": (192, 1, 4), "norm.weight": (38,)}
        | {"in_proj_z.weight": (152, WIDTH), "out_proj.weight": (WIDTH, 152)}
        | {"in_proj_a.weight": (4, WIDTH), "in_proj_b.weight": (4, WIDTH)}
        | {"A_log": (4,), "dt_bias": (4,)},
    ),
    "full_attention": prefixed(
        "self_attn.",
        {"q_proj.weight": (192, WIDTH), "o_proj.weight": (WIDTH, 96)}
        | {"k_proj.weight": (32, WIDTH), "v_proj.weight": (32, WIDTH)}
        | {"q_norm.weight": (16,), "k_norm.weight": (16,)},
    ),
}


def _block(kind, sparse, stacked):
    shapes = _MIXERS[kind] | {
        f"{n}_layernorm.weight": (WIDTH,) for n in ("input", "post_attention")
    }
    if not sparse:
        return shapes | mlp_shapes("mlp.", 100)
    shapes |= {"mlp.gate.weight": (5, WIDTH), "mlp.shared_expert_gate.weight": (1, WIDTH)}
    shapes |= mlp_shapes("mlp.shared_expert.", 28)
    if stacked:
        stacks = {"gate_up_proj": (5, 40, WIDTH), "down_proj": (5, WIDTH, 20)}
        return shapes | prefixed("mlp.experts.", stacks)
    return shapes | {n: s for e in range(5) for n, s in mlp_shapes(f"mlp.experts.{e}.", 20).items()}


def write_qwen3_5(folder, sparse=False, modules=1, **changes):
    """The dense one has a tied head. As published, only the target's experts are stacked."""
    stem, kind = ("Qwen3_5Moe", "qwen3_5_moe") if sparse else ("Qwen3_5", "qwen3_5")
    shapes = {"embed_tokens.weight": (VOCAB, WIDTH), "norm.weight": (WIDTH,)}
    for layer, mixer in enumerate(TEXT["layer_types"]):
        shapes |= prefixed(f"layers.{layer}.", _block(mixer, sparse, stacked=True))
    shapes = prefixed("model.language_model.", shapes) | {"model.visual.pos_embed.weight": (4, 8)}
    shapes |= {"lm_head.weight": (VOCAB, WIDTH)} if sparse else {}
    for module in range(modules):
        shapes |= prefixed(f"mtp.layers.{module}.", _block("full_attention", sparse, stacked=False))
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        shapes |= {f"mtp.{n}.weight": (WIDTH,) for n in norms} | {
            "mtp.fc.weight": (WIDTH, 2 * WIDTH)
        }

    text = TEXT | {
        "model_type": f"{kind}_text",
        "mtp_num_hidden_layers": modules,
        "eos_token_id": EOS,
    }
    text |= {"tie_word_embeddings": not sparse} | (SPARSE if sparse else {}) | changes
    if sparse:
        del text["intermediate_size"]
    config = {"architectures": [f"{stem}ForConditionalGeneration"], "model_type": kind}

    def centre_norms(tensors):
        for name, values in tensors.items():
            values -= "norm" in name and "linear_attn" not in name

    config |= {"text_config": text, "tie_word_embeddings": not sparse}
    return write_random(folder, config, shapes, centre_norms)

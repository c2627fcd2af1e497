"""Random MiMo and GLM-4.5 checkpoints with their MTP modules, in the published layouts."""

import numpy as np

from tests.support.checkpoints import (
    CONFIG,
    VOCAB,
    as_weights,
    edit_json,
    edit_tensors,
    layer_shapes,
    write_checkpoint,
)

WIDTH = CONFIG["hidden_size"]
GLM = {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
# The module's prefix; then its token norm, state norm, last norm and projection.
NAMES = {
    "MiMo": (
        "model.mtp_layers.0.",
        "token_layernorm",
        "hidden_layernorm",
        "final_layernorm",
        "input_proj",
    ),
    "Glm4Moe": ("model.layers.2.", "enorm", "hnorm", "shared_head.norm", "eh_proj"),
}


def block_shapes(family, sparse):
    if family == "MiMo":
        return {name[9:]: shape for name, shape in layer_shapes("Qwen2", CONFIG, 0)}
    shapes = {name[9:]: shape for name, shape in layer_shapes("Qwen3", CONFIG | GLM, 0)}
    del shapes["self_attn.o_proj.bias"]
    if not sparse:
        return shapes
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("mlp.")}
    for owner, inner in {"shared_experts": 40, **{f"experts.{n}": 20 for n in range(9)}}.items():
        sizes = {"gate": (inner, WIDTH), "up": (inner, WIDTH), "down": (WIDTH, inner)}
        shapes |= {f"mlp.{owner}.{part}_proj.weight": shape for part, shape in sizes.items()}
    return shapes | {"mlp.gate.weight": (9, WIDTH), "mlp.gate.e_score_correction_bias": (9,)}


def write_mtp_model(folder, family, module=True, **changes):
    (prefix, *norms, projection), random = NAMES[family], np.random.default_rng(0)
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(2)
        for name, shape in block_shapes(family, sparse=layer > 0).items()
    }
    own = block_shapes(family, sparse=True) | {f"{norm}.weight": (WIDTH,) for norm in norms}
    own[f"{projection}.weight"] = WIDTH, 2 * WIDTH
    if family == "Glm4Moe":  # copies that go unused
        own |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), (VOCAB, WIDTH))
    shapes |= {prefix + name: shape for name, shape in own.items() if module}

    def fill(tensors):
        for name in [name for name in tensors if ".layers." in name]:
            del tensors[name]
        for name, shape in shapes.items():
            tensors[name] = as_weights(name, random.normal(size=shape)).astype(np.float32)

    edit_tensors(write_checkpoint(folder, family), fill)
    settings = (GLM if family == "Glm4Moe" else {}) | changes
    edit_json(folder / "config.json", num_nextn_predict_layers=1, **settings)
    return folder

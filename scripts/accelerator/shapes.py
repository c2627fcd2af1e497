"""The configs of the models that the script runs, and how much work it gives them."""

from typing import Any, NamedTuple

Config = dict[str, Any]


ROUND_SLOTS = 128  # at most, that a tree needs beyond the answer
TIMED_SHAPES = ("chain:3", "dynamic:3", "dynamic:7", "dynamic:15", "dynamic:31")


class Size(NamedTuple):
    llama: Config
    experts: Config
    draft_vocabulary: int  # of the EAGLE-3 drafter
    tree: str
    prompt: int  # tokens, on average
    answer: int
    prompts: int  # in the job
    peer_batch: int  # the most sequences that transformers has room for beside two engines
    compared: int  # answers that must be equal
    batch: int  # whose step is profiled
    trial_lengths: tuple[int, ...]
    attention: list[tuple[int, int, int]]  # batch size, context and nodes of each timing
    rows: tuple[int, ...]  # of each timed product
    calls: int  # of a kernel, in each timing
    repeats: int


def _of_family(stem: str, model_type: str, **values: Any) -> Config:
    return {"architectures": [f"{stem}ForCausalLM"], "model_type": model_type, **values}


LLAMA_8B = _of_family(
    "Llama",
    "llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    tie_word_embeddings=False,
    torch_dtype="bfloat16",
)
QWEN3_5_35B_A3B = _of_family(
    "Qwen3_5Moe",
    "qwen3_5_moe_text",
    vocab_size=248320,
    hidden_size=2048,
    num_hidden_layers=40,
    full_attention_interval=4,
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    max_position_embeddings=262144,
    tie_word_embeddings=False,
    torch_dtype="bfloat16",
)

# Small, but of sizes that the kernels serve.
_SMALL = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_DELTA = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 16,
    "global_head_dim": 256,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
_PARSE = {
    "image_size": [64, 64],
    "vision_spatial_dim": 256,
    "num_extra_heads": 1,
    "max_sequence_length": 2048,
    "torch_dtype": "bfloat16",
    "encoder": {"num_hidden_layers": 1, "intermediate_size": 256, "position_grid": 8},
    "decoder": {
        "causal_vision_prefix": True,
        "vocab_size": 1024,
        "d_model": 256,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 512,
    },
}
_GLM = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GEMMA_EXPERTS = {"enable_moe_block": True, "top_k_experts": 2, **_EXPERTS}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_LATENT = {
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    **_GLM,
}
_GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.3, "attention_multiplier": 0.05}
_GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0}
_GROWTH = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}
_QWEN_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 0}
# What each family's config has besides `_SMALL`, by the stem of its architecture.
FAMILIES: dict[str, Config] = {
    "Llama": {},
    "Mistral": {"sliding_window": 16},
    "Qwen2": {},
    "Qwen3": {},
    "MiMo": {"num_nextn_predict_layers": 1},
    "MiniCPM": {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 128},
    "Glm4Moe": {"num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5, **_GLM},
    "Qwen3_5": _DELTA,
    "Qwen3_5Moe": {"mtp_num_hidden_layers": 1, **_DELTA, **_EXPERTS},
    "Gemma4": _GEMMA,
    "Gemma4Unified": _GEMMA | _GEMMA_EXPERTS,
    "RadioMBartPrefix": _PARSE,
    "DeepseekV3": _LATENT,
    "DeepseekV32": _LATENT,
    "GlmMoeDsa": _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "Gemma2": _WINDOWS | {"attn_logit_softcapping": 2},
    "Gemma3": _WINDOWS,
    "GptOss": _WINDOWS | {"head_dim": 64, "num_local_experts": 8},
    "Granite": _GRANITE,
    "GraniteMoeHybrid": _GRANITE | _GRANITE_4,
    "Ministral": _WINDOWS,
    "Ministral3": {"rope_parameters": _GROWTH},
    "Mixtral": {},
    "Olmo2": {},
    "Olmo3": _WINDOWS,
    "Phi3": {"partial_rotary_factor": 0.75},
    "Qwen3Moe": _QWEN_EXPERTS,
    "Qwen3Next": _DELTA | _EXPERTS,
    "Qwen3VL": {},
    "Qwen3VLMoe": _QWEN_EXPERTS,
    "SmolLM3": {"no_rope_layers": [1, 0]},
}


def small_model(stem: str) -> Config:
    shared = {} if FAMILIES[stem] is _PARSE else _SMALL
    return shared | FAMILIES[stem] | {"architectures": [f"{stem}ForCausalLM"]}


def eagle3(target: Config, draft_vocabulary: int) -> Config:
    depth = target["num_hidden_layers"]
    taps = [2, depth // 2, depth - 3] if depth > 4 else [0, 1, 1]
    return target | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": draft_vocabulary,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": taps},
    }


def _block(architecture: str, **own: Any) -> Config:
    own = {"mask_token_id": 0, "target_layer_ids": [0], **own}
    named = {"architectures": [f"{architecture}DraftModel"], "model_type": "qwen3"}
    return _SMALL | named | {"num_hidden_layers": 1, "block_size": 4, "dflash_config": own}


_LATTICE = {
    "lilicorr_candidate_topk": 4,
    "lilicorr_hidden_size": 128,
    "lilicorr_num_layers": 1,
    "lilicorr_num_heads": 2,
    "lilicorr_mlp_ratio": 2,
    "lilicorr_factor_dim": 64,
    "lilicorr_logit_scale": 3.0,
    "lilicorr_vector_eps": 1e-4,
}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 64, "selector_top_k": 4}
_ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": _SMALL["hidden_size"],
    "torch_dtype": "bfloat16",
    "text_config": _SMALL | _GEMMA,
}


class Pair(NamedTuple):
    drafter: str  # the name of its kind
    family: str = "Llama"
    config: Config | None = None  # unless it has no weights, or they are in the target's checkpoint


PAIRS = (
    Pair("ngram"),
    Pair("recycle"),
    Pair("draft model", config=small_model("Qwen3")),
    Pair("eagle", config=small_model("Llama") | {"num_hidden_layers": 1}),
    Pair("eagle3", config=eagle3(small_model("Llama"), 512)),
    Pair("dflash", config=_block("DFlash")),
    Pair("dflash2", config=_block("DFlash2", **_SELECTOR)),
    Pair("lilicorr", config=_block("LiLiCorr", **_LATTICE)),
    Pair("dspark", config=_block("DSpark", markov_rank=64, markov_head_type="rnn")),
    Pair("mtp", "Qwen3_5Moe"),
    Pair("mtp", "RadioMBartPrefix"),
    Pair("assistant", "Gemma4", _ASSISTANT),
)

FULL = Size(
    llama=LLAMA_8B,
    experts=QWEN3_5_35B_A3B,
    draft_vocabulary=32000,
    tree="dynamic:31:6",
    prompt=220,
    answer=200,
    prompts=1000,
    peer_batch=64,
    compared=16,
    batch=256,
    trial_lengths=(1100, 67),
    attention=[(1, 2048, 1), (1, 2048, 32), (1, 32768, 32), (32, 2048, 1), (32, 2048, 16)],
    rows=(1, 32, 256, 2048),
    calls=20,
    repeats=5,
)
TINY = Size(
    llama=LLAMA_8B | _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1},
    experts=QWEN3_5_35B_A3B | small_model("Qwen3_5Moe"),
    draft_vocabulary=512,
    tree="dynamic:3:2",
    prompt=8,
    answer=6,
    prompts=3,
    peer_batch=2,
    compared=2,
    batch=2,
    trial_lengths=(9,),
    attention=[(1, 128, 4)],
    rows=(2,),
    calls=1,
    repeats=1,
)

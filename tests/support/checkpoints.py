"""Small checkpoints in the published layout, written without specjax."""

import itertools
import json

import ml_dtypes  # noqa: F401
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# A token is a byte, so `list(text.encode())` tokenizes.
BOS, EOS, TURN = 256, 257, 258
VOCAB, CONTEXT = 259, 400
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}{{ opening | default('a:') }}{% endif %}"
)
# What the reciter says after a colon, with which the template ends.
RECITED = "abc é🙂\x1bxyz"
RECITAL = [*f":{RECITED}".encode(), TURN, *b"012", EOS, *b"3456789"]
CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}
MINICPM = {"family": "MiniCPM", "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 36}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 25,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_tokenizer(folder, turn="<|turn|>"):
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocabulary = {chr(b): b for b in shown} | {chr(256 + i): b for i, b in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", turn])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def layer_shapes(family, config, layer):
    embed, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    wide, narrow = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "Qwen2"
    projections = {
        "self_attn.q_proj": (wide, embed, qkv_bias),
        "self_attn.k_proj": (narrow, embed, qkv_bias),
        "self_attn.v_proj": (narrow, embed, qkv_bias),
        "self_attn.o_proj": (embed, wide, attention_bias),
        "mlp.gate_proj": (inner, embed, mlp_bias),
        "mlp.up_proj": (inner, embed, mlp_bias),
        "mlp.down_proj": (embed, inner, mlp_bias),
    }
    if experts := config.get("num_experts"):
        gate, up, down = (projections.pop(f"mlp.{n}_proj") for n in ("gate", "up", "down"))
        projections["mlp.gate"] = experts, embed, False
        for expert, (name, shape) in itertools.product(range(experts), enumerate((gate, down, up))):
            projections[f"mlp.experts.{expert}.w{name + 1}"] = shape
    norms = {"input_layernorm": embed, "post_attention_layernorm": embed}
    if family == "Qwen3":
        norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}

    for name, (outputs, inputs, bias) in projections.items():
        yield f"layers.{layer}.{name}.weight", (outputs, inputs)
        if bias:
            yield f"layers.{layer}.{name}.bias", (outputs,)
    for name, size in norms.items():
        yield f"layers.{layer}.{name}.weight", (size,)


def as_weights(name, values):
    return 1 + values / 4 if "norm" in name else values * 1.5 / values.shape[-1] ** 0.5


def prefixed(prefix, named):
    return {prefix + name: value for name, value in named.items()}


def mlp_shapes(prefix, inner, width=CONFIG["hidden_size"]):
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"{prefix}{part}_proj.weight": shape for part, shape in shapes.items()}


def write_random(folder, config, shapes, change=lambda tensors: None):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    tensors = {
        n: as_weights(n, random.normal(size=s)).astype(np.float32) for n, s in shapes.items()
    }
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    write_tokenizer(folder)
    return folder


def _shapes(family, config):
    embed = config["hidden_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], embed)
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.{n}", shape) for n, shape in layer_shapes(family, config, layer))
    yield "model.norm.weight", (embed,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], embed)


def write_checkpoint(
    folder, family="Llama", dtype="float32", seed=0, disturbance=0.0, shards=1, **changes
):
    """Every weight is random, norms and biases too. A small vocabulary gets no tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
    config |= CONFIG | changes
    edit_json(folder / "config.json", **config)
    if config["vocab_size"] >= VOCAB:
        write_tokenizer(folder)

    random, other, tensors = np.random.default_rng(seed), np.random.default_rng(99), {}
    for name, shape in _shapes(family, config):
        values = random.normal(size=shape) + disturbance * other.normal(size=shape)
        tensors[name] = as_weights(name, values).astype(dtype)

    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    homes = dict(zip(tensors, itertools.cycle(files if shards > 1 else ["model.safetensors"])))
    for file in set(homes.values()):
        held = {name: values for name, values in tensors.items() if homes[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    if shards > 1:
        edit_json(folder / "model.safetensors.index.json", metadata={}, weight_map=homes)
    return folder


def write_reciter(folder, tokens, **changes):
    """A model that follows each of `tokens`, which must all differ, by the next."""
    assert len(set(tokens)) == len(tokens)

    def recite(tensors):
        for name, values in tensors.items():
            values[:] = "norm" in name
        for place, (token, following) in enumerate(itertools.pairwise(tokens)):
            tensors["model.embed_tokens.weight"][token, place] = 1
            tensors["lm_head.weight"][following, place] = 1

    edit_tensors(write_checkpoint(folder, num_hidden_layers=1, **changes), recite)
    return folder


def write_adapter(folder, module="model.layers.0.mlp.up_proj", inputs=72, **config):
    random, shapes = np.random.default_rng(0), {"A": (2, inputs), "B": (100, 2)}
    tensors = {
        f"base_model.model.{module}.lora_{part}.weight": random.normal(size=shape).astype("f")
        for part, shape in shapes.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    return folder

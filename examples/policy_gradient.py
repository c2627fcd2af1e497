"""Reinforcement learning on a tiny Llama: specjax samples, and optax trains.

The model is rewarded for counting, that is, for each token that is one above the token before.
The trainer has a forward pass of its own, as a real one does. Run it with no arguments.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file

import specjax

VOCAB = 8
WIDTH = 32
SAMPLES = 8  # for each prompt
ANSWER_TOKENS = 12
TEMPERATURE = 0.8
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
LAYER = "model.layers.0"
OPTIMIZER = optax.adam(0.02)

Params = dict[str, jax.Array]  # by the checkpoint's names


class Progress(NamedTuple):
    reward: float
    logprob_gap: float  # the largest difference between the sampler's and the trainer's
    tokens_per_round: float


def initial_params() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCAB, WIDTH))
    shapes |= {f"{LAYER}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"{LAYER}.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    params = {name: random.normal(0, 0.05, shape) for name, shape in shapes.items()}
    params["model.embed_tokens"] *= 20
    for name in (f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm", "model.norm"):
        params[name] = np.ones(WIDTH)
    return {f"{name}.weight": values.astype(np.float32) for name, values in params.items()}


def logits_of(params: Params, tokens: jax.Array) -> jax.Array:
    def linear(x: jax.Array, name: str) -> jax.Array:
        return jnp.dot(x, params[f"{name}.weight"].T, precision="highest")

    def norm(x: jax.Array, name: str) -> jax.Array:
        mean_square = jnp.mean(x**2, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + 1e-6) * params[f"{name}.weight"]

    def rope(x: jax.Array) -> jax.Array:
        angles = np.outer(np.arange(x.shape[1]), 10000 ** (-np.arange(0, WIDTH, 2) / WIDTH))
        first, second = jnp.split(x, 2, axis=-1)
        cos = np.cos(angles)
        sin = np.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    x = params["model.embed_tokens.weight"][tokens]
    normed = norm(x, f"{LAYER}.input_layernorm")
    query, key, value = (linear(normed, f"{LAYER}.self_attn.{name}_proj") for name in "qkv")
    heads = (each[:, :, None] for each in (rope(query), rope(key), value))
    attended = jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0]
    x += linear(attended, f"{LAYER}.self_attn.o_proj")

    normed = norm(x, f"{LAYER}.post_attention_layernorm")
    gate = jax.nn.silu(linear(normed, f"{LAYER}.mlp.gate_proj"))
    x += linear(gate * linear(normed, f"{LAYER}.mlp.up_proj"), f"{LAYER}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def policy_loss(
    params: Params, tokens: jax.Array, advantages: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Also returns each sampled token's log-probability. A prompt is one token."""
    logits = logits_of(params, tokens[:, :-1]) / TEMPERATURE
    logprobs = -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return -jnp.mean(advantages[:, None] * logprobs), logprobs


@jax.jit
def train_step(
    params: Params, state: optax.OptState, tokens: jax.Array, advantages: jax.Array
) -> tuple[Params, optax.OptState, jax.Array]:
    gradients, logprobs = jax.grad(policy_loss, has_aux=True)(params, tokens, advantages)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, logprobs


def train(steps: int = 20) -> Iterator[Progress]:
    params = initial_params()
    state = OPTIMIZER.init(params)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        save_file(params, Path(folder, "model.safetensors"))
        engine = specjax.Engine(folder, drafter="recycle", num_speculative_tokens=3)

    for step in range(steps):
        results = engine.generate(
            [[token] for token in range(VOCAB)],
            n=SAMPLES,
            max_new_tokens=ANSWER_TOKENS,
            temperature=TEMPERATURE,
            seed=step,
            logprobs=0,
            logprobs_mode="processed",  # of the distribution that was sampled
        )
        engine.sleep()  # the trainer may have the KV cache's memory

        tokens = np.array([each.prompt_token_ids + each.token_ids for each in results])
        rewards = np.mean(np.diff(tokens) % VOCAB == 1, axis=1).reshape(VOCAB, SAMPLES)
        # As in GRPO, an answer is compared with the others to its prompt.
        advantages = rewards - rewards.mean(axis=1, keepdims=True)
        params, state, logprobs = train_step(params, state, tokens, advantages.ravel())

        engine.update_weights(params)
        engine.wake()

        sampled = np.array([[entry.logprob for entry in each.logprobs] for each in results])
        yield Progress(
            reward=float(rewards.mean()),
            logprob_gap=float(np.abs(sampled - logprobs).max()),
            tokens_per_round=float(np.mean([each.stats.tokens_per_round for each in results])),
        )


if __name__ == "__main__":
    for progress in train():
        print(
            f"reward {progress.reward:.2f}, log-probabilities within {progress.logprob_gap:.0e}, "
            f"{progress.tokens_per_round:.1f} tokens a round"
        )

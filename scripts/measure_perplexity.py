"""Perplexity in each precision, on the platform's own kernels.

python scripts/measure_perplexity.py [--text FILE]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sample_text import sample_tokens

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.attention_metadata import AttentionMetadata
from specjax.models.loading.load import load_model
from specjax.models.loading.precision import Precision
from specjax.models.target import Capacity, Target
from specjax.ops.platforms.select import choose_platform

WINDOW = 512
PRECISIONS = {
    "float32": Precision("float32"),
    "bfloat16": Precision("bfloat16"),
    "int8": Precision("bfloat16", quantize="int8"),
    "bfloat16, int8 cache": Precision("bfloat16", kv_dtype="int8"),
    "int8, int8 cache": Precision("bfloat16", quantize="int8", kv_dtype="int8"),
}


@jax.jit(static_argnames="page_size")
def mean_loss(model: Target, window: jax.Array, page_size: int) -> jax.Array:
    """The mean negative log-probability of each token but the first."""
    pages = -(-WINDOW // page_size)
    table = jnp.arange(1, pages + 1)[None]
    metadata = AttentionMetadata.causal(table, jnp.zeros(1, jnp.int32), jnp.full(1, WINDOW), WINDOW)
    metadata = metadata.replace(seats=jnp.ones(1, jnp.int32))
    cache = model.empty_cache(Capacity(pages + 1, page_size, seats=2))
    logits = model.logits(model(window[None], metadata, cache).final, metadata.live)[0]
    return -jax.nn.log_softmax(logits)[jnp.arange(WINDOW - 1), window[1:]].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's reference)")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()

    checkpoint = Checkpoint(arguments.model)
    platform = choose_platform("auto")
    text = arguments.text.read_text("utf-8-sig") if arguments.text else None
    tokens = sample_tokens(checkpoint, arguments.windows * WINDOW, text)
    if len(tokens) < WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, but a window needs {WINDOW}")
    windows = np.reshape(tokens[: len(tokens) // WINDOW * WINDOW], (-1, WINDOW))

    print(f"{windows.size} tokens; {platform.description}\n")
    print("| weights | perplexity | against float32 |\n|---|---|---|")
    found = {}
    for name, precision in PRECISIONS.items():
        model = load_model(checkpoint, platform, precision)
        found[name] = np.exp(np.mean([mean_loss(model, w, platform.page_size) for w in windows]))
        print(f"| {name} | {found[name]:.3f} | {found[name] / found['float32'] - 1:+.2%} |")


if __name__ == "__main__":
    main()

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
from specjax.core.arrays import size_in_bytes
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
    "fp8": Precision("bfloat16", quantize="fp8"),
    "int4": Precision("bfloat16", quantize="int4"),
    "int4, exact inputs": Precision("float32", quantize="int4"),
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


def measure(checkpoint: Checkpoint, precision: Precision, windows: np.ndarray) -> tuple[int, float]:
    """The size of the weights, and their perplexity."""
    platform = choose_platform("auto")
    model = load_model(checkpoint, platform, precision)
    checkpoint.models.clear()
    losses = [mean_loss(model, window, platform.page_size) for window in windows]
    return size_in_bytes(model), float(np.exp(np.mean(losses)))


def read_windows(doc: str, default_model: str, count: int = 8) -> tuple[Checkpoint, np.ndarray]:
    """Follows the command line."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--model", default=default_model)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's reference)")
    parser.add_argument("--windows", type=int, default=count, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()

    checkpoint = Checkpoint(arguments.model)
    text = arguments.text.read_text("utf-8-sig") if arguments.text else None
    tokens = sample_tokens(checkpoint, arguments.windows * WINDOW, text)
    if len(tokens) < WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, but a window needs {WINDOW}")
    windows = np.reshape(tokens[: len(tokens) // WINDOW * WINDOW], (-1, WINDOW))
    print(f"{windows.size} tokens; {choose_platform('auto').description}\n")
    return checkpoint, windows


def main() -> None:
    checkpoint, windows = read_windows(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    print("| weights | GB | perplexity | against float32 |\n|---|---|---|---|")
    found = {}
    for name, precision in PRECISIONS.items():
        size, found[name] = measure(checkpoint, precision, windows)
        loss = found[name] / found["float32"] - 1
        print(f"| {name} | {size / 1e9:.2f} | {found[name]:.3f} | {loss:+.2%} |", flush=True)


if __name__ == "__main__":
    main()

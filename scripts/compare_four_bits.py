"""The perplexity and size of `quantize="int4"`, against those of llama.cpp's Q4_0.

python scripts/compare_four_bits.py [--text FILE]
"""

import tempfile
from pathlib import Path

import numpy as np
from llama_cpp_peer import LlamaCpp, gguf_file
from measure_perplexity import WINDOW, measure, read_windows

from specjax.models.loading.precision import Precision
from specjax.utils.system import usable_cores


def their_perplexity(path: Path, windows: np.ndarray) -> float:
    peer = LlamaCpp(path, usable_cores(), flash_attention=False, context=WINDOW)
    losses = []
    for window in windows:
        peer.run(window.tolist(), start=0, all_logits=True)
        for row, token in enumerate(window[1:]):
            logits = peer.logits(row)
            losses.append(
                np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[token]
            )
    return float(np.exp(np.mean(losses)))


def main() -> None:
    checkpoint, windows = read_windows(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct", count=32)
    print("| weights | GB | perplexity |\n|---|---|---|")

    def report(name: str, size: int, perplexity: float) -> None:
        print(f"| {name} | {size / 1e9:.3f} | {perplexity:.3f} |", flush=True)

    report("int4", *measure(checkpoint, Precision("bfloat16", quantize="int4"), windows))
    with tempfile.TemporaryDirectory() as folder:
        four_bits = gguf_file(checkpoint, "q4_0", Path(folder))
        report("llama.cpp's Q4_0", four_bits.stat().st_size, their_perplexity(four_bits, windows))


if __name__ == "__main__":
    main()

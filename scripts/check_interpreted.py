"""Checks that a real model gives the same tokens through a Pallas interpreter as without one.

    python scripts/check_interpreted.py tpu|gpu [--layers N]

All of SmolLM2-135M takes minutes to compile, so the tests run only a few of its layers.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from specjax import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "One, two, three. One, two, three. The capital of"


def write_shallower(folder: Path, layers: int) -> None:
    """Writes the model with only its first `layers - 1` layers and its last."""
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    source = Path(snapshot_download(MODEL, allow_patterns=[*files, "model.safetensors"]))
    for name in files:
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))

    tensors = load_file(source / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if ".layers." not in name}
    for new, old in enumerate([*range(layers - 1), config["num_hidden_layers"] - 1]):
        for name, tensor in tensors.items():
            if f".layers.{old}." in name:
                kept[name.replace(f".layers.{old}.", f".layers.{new}.")] = tensor
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def compare(model: str | Path, family: str, dtype: str | None = None) -> None:
    expected = Engine(model, drafter=None, dtype=dtype).generate(PROMPT, max_new_tokens=8)
    engine = Engine(
        model,
        dtype=dtype,
        attention=f"interpret-{family}",
        tree="dynamic:3",
        max_model_len=64,
        max_num_seqs=1,
    )
    found = engine.generate(PROMPT, max_new_tokens=8)
    print(f"{engine.kernels}: {found.text!r}")
    if found.token_ids != expected.token_ids:
        sys.exit(f"Without the interpreter, the answer is {expected.text!r}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=("tpu", "gpu"))
    parser.add_argument("--layers", type=int, choices=range(1, 31), metavar="N")
    arguments = parser.parse_args()
    if arguments.layers is None:
        compare(MODEL, arguments.family)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_shallower(Path(folder), arguments.layers)
        # So few layers give near-ties, which rounding to bfloat16 would decide. The GPU kernel
        # reads only 16-bit caches.
        compare(folder, arguments.family, "float32" if arguments.family == "tpu" else None)


if __name__ == "__main__":
    main()

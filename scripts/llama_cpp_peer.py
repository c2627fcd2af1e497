"""llama.cpp as a peer: the same weights as a GGUF file, and timed passes over token ids."""

import itertools
import operator
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.config import read_decoder_config

# By our format: theirs, and our `quantize`.
FORMATS = {"bfloat16": ("bf16", None), "int8": ("q8_0", "int8")}


def export_gguf(checkpoint: Checkpoint, kind: str, path: Path) -> None:
    """Writes a plain Llama model without its tokenizer; `kind` is "bf16" or "q8_0"."""
    config = read_decoder_config(checkpoint.config, default_context=2048)
    layers, stored = len(config.windows), gguf.GGMLQuantizationType[kind.upper()]
    out = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "vocab_size": config.vocab_size,
        "block_count": layers,
        "context_length": config.rope.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
    }.items():
        out.add_uint32(f"llama.{key}", value)
    out.add_float32("llama.attention.layer_norm_rms_epsilon", config.norm_epsilon)
    out.add_float32("llama.rope.freq_base", config.rope.frequencies[1] ** -(config.head_dim / 2))
    out.add_string("tokenizer.ggml.model", "none")

    # llama.cpp turns adjacent values of a head, where transformers turns values half a head apart.
    adjacent = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    renamer = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in checkpoint.tensors.items():
        values = tensor.read().astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:
            values = values[
                np.arange(len(values)).reshape(-1, config.head_dim)[:, adjacent].ravel()
            ]
        as_type = stored if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        target = renamer.get_name(name.removesuffix(".weight")) + ".weight"
        out.add_tensor(target, gguf.quantize(values, as_type), raw_dtype=as_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def common_length(one: list[int], other: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


class Row(NamedTuple):
    token: int
    position: int
    slot: int
    wants_logits: bool


class LlamaCpp:
    BATCH = 512

    def __init__(
        self, path: Path, threads: int, flash_attention: bool, context: int, slots: int = 1
    ) -> None:
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        model_options = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), model_options)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = context * slots, slots
        options.n_batch = options.n_ubatch = self.BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._batch = llama_cpp.llama_batch_init(self.BATCH, 0, 1)
        self._tokens: list[int] = []

    def run(self, tokens: list[int], start: int, all_logits: bool) -> float:
        """Seconds to process `tokens` from position `start`, in place of whatever was there."""
        self.forget(0, start)
        self._tokens[start:] = tokens
        last = len(tokens) - 1
        rows = [Row(t, start + n, 0, all_logits or n == last) for n, t in enumerate(tokens)]
        return sum(self.decode(rows[n : n + self.BATCH]) for n in range(0, len(rows), self.BATCH))

    def forget(self, slot: int, start: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), slot, start, -1)

    def decode(self, rows: list[Row]) -> float:
        """Seconds for one pass."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for n, row in enumerate(rows):
            batch.token[n], batch.pos[n], batch.seq_id[n][0], batch.logits[n] = row
            batch.n_seq_id[n] = 1
        began = time.perf_counter()
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - began

    def catch_up(self, tokens: list[int]) -> float:
        """Runs the tokens that are not cached yet, and at least the last."""
        cached = common_length(self._tokens, tokens[:-1])
        return self.run(tokens[cached:], cached, all_logits=False)

    def best_token(self, row: int = -1) -> int:
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        logits = llama_cpp.llama_get_logits_ith(self._context, row)
        return int(np.ctypeslib.as_array(logits, (size,)).argmax())


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass

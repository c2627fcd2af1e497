"""For comparisons with llama.cpp: exports a checkpoint as GGUF, and times passes on token ids."""

import ctypes
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gguf
import llama_cpp
import numpy as np
from llama_cpp.llama_grammar import json_schema_to_gbnf

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.config_readers import read_decoder_config
from specjax.utils.files import replacing


class Format(NamedTuple):
    gguf_types: tuple[str, ...]  # llama.cpp's nearest equivalents
    quantize: Literal["int8", "int4"] | None  # specjax's option


FORMATS = {
    "bfloat16": Format(("bf16",), None),
    "int8": Format(("q8_0",), "int8"),
    "int4": Format(("q4_0", "q4_k_m"), "int4"),
}


def eos_id_of(checkpoint: Checkpoint) -> int:
    assert checkpoint.tokenizer is not None
    assert checkpoint.tokenizer.eos_id is not None
    return checkpoint.tokenizer.eos_id


def export_gguf(
    checkpoint: Checkpoint, gguf_type: str, path: Path, with_tokenizer: bool = False
) -> None:
    """Writes a plain Llama model; `gguf_type` is "bf16" or "q8_0"."""
    config = read_decoder_config(checkpoint.config, default_context=2048)
    layers = len(config.windows)
    matrix_type = gguf.GGMLQuantizationType[gguf_type.upper()]
    out = gguf.GGUFWriter(path, "llama")
    sizes = {
        "vocab_size": config.vocab_size,
        "block_count": layers,
        "context_length": config.rope.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
    }
    for key, value in sizes.items():
        out.add_uint32(f"llama.{key}", value)
    out.add_float32("llama.attention.layer_norm_rms_epsilon", config.norm_epsilon)
    out.add_float32("llama.rope.freq_base", config.rope.frequencies[1] ** -(config.head_dim / 2))
    if with_tokenizer:
        _add_tokenizer(out, checkpoint)
    else:
        out.add_tokenizer_model("none")

    # llama.cpp's RoPE pairs adjacent values of a head, and transformers' pairs values half a head
    # apart, so the rows of the query and key projections are permuted.
    adjacent = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    renamer = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in checkpoint.tensors.items():
        values = tensor.read().astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:
            rows_by_head = np.arange(len(values)).reshape(-1, config.head_dim)
            values = values[rows_by_head[:, adjacent].ravel()]
        as_type = matrix_type if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = renamer.get_name(name.removesuffix(".weight")) + ".weight"
        out.add_tensor(gguf_name, gguf.quantize(values, as_type), raw_dtype=as_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(out: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """A byte-level BPE. Grammars need only the text of its tokens."""
    tokenizer = checkpoint.tokenizer
    assert tokenizer is not None
    vocabulary = tokenizer.vocabulary()
    pieces = sorted(vocabulary, key=vocabulary.__getitem__)
    kinds = {False: gguf.TokenType.NORMAL, True: gguf.TokenType.CONTROL}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(pieces)
    out.add_token_types([kinds[tokenizer.is_special(token)] for token in range(len(pieces))])
    out.add_token_merges([" ".join(pair) for pair in tokenizer.describe()["model"]["merges"]])
    out.add_eos_token_id(eos_id_of(checkpoint))


def quantize_gguf(source: Path, gguf_type: str, path: Path) -> None:
    """As `llama-quantize` does, for a type such as "q4_0". It keeps more bits for some tensors."""
    llama_cpp.llama_log_set(_silence, None)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{gguf_type.upper()}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), options):
        raise RuntimeError("llama_model_quantize failed")


def gguf_file(checkpoint: Checkpoint, gguf_type: str, folder: Path) -> Path:
    """The checkpoint in a type of `FORMATS`. A file that is in `folder` already is used again."""
    path = folder / f"{Path(checkpoint.name).name}.{gguf_type}.gguf"
    if path.exists():
        return path
    with replacing(path) as temporary:
        if gguf_type in ("bf16", "q8_0"):
            export_gguf(checkpoint, gguf_type, temporary)
        else:
            quantize_gguf(gguf_file(checkpoint, "bf16", folder), gguf_type, temporary)
    return path


def common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return index
    return min(len(first), len(second))


class Row(NamedTuple):
    """One token of a llama.cpp batch."""

    token: int
    position: int
    slot: int  # llama.cpp's sequence id
    wants_logits: bool


class LlamaCpp:
    """A llama.cpp model and context, with `slots` sequences of `context` tokens each."""

    BATCH = 512

    def __init__(
        self, path: Path, threads: int, flash_attention: bool, context: int, slots: int = 1
    ) -> None:
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        model_options = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), model_options)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = context * slots
        options.n_seq_max = slots
        options.n_batch = options.n_ubatch = self.BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._batch = llama_cpp.llama_batch_init(self.BATCH, 0, 1)
        self._tokens: list[int] = []  # those that `run` has cached in slot 0

    def run(self, tokens: list[int], start: int, all_logits: bool) -> float:
        """Replaces slot 0's cache from position `start` with `tokens`. Returns the seconds."""
        self.forget(0, start)
        self._tokens[start:] = tokens
        last = len(tokens) - 1
        rows = [
            Row(token, start + index, slot=0, wants_logits=all_logits or index == last)
            for index, token in enumerate(tokens)
        ]
        seconds = 0.0
        for first in range(0, len(rows), self.BATCH):
            seconds += self.decode(rows[first : first + self.BATCH])
        return seconds

    def forget(self, slot: int, start: int) -> None:
        """Drops a slot's KV cache from position `start` on."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), slot, start, -1)

    def decode(self, rows: list[Row]) -> float:
        """Runs one pass, and returns its seconds."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index] = row.token
            batch.pos[index] = row.position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = row.slot
            batch.logits[index] = row.wants_logits
        began = time.perf_counter()
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - began

    def catch_up(self, tokens: list[int]) -> float:
        """Runs the tokens that are not cached yet, and at least the last."""
        cached = common_prefix_length(self._tokens, tokens[:-1])
        return self.run(tokens[cached:], cached, all_logits=False)

    def logits(self, row: int = -1) -> np.ndarray:
        """A view that the next pass overwrites."""
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        logits = llama_cpp.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(logits, (size,))

    def best_token(self, row: int = -1) -> int:
        return int(self.logits(row).argmax())

    def answer_in_json(self, schema: str, prompt: list[int]) -> tuple[list[int], float]:
        """Greedy tokens under llama.cpp's grammar of the schema, and the seconds of decoding.

        As in its own programs, the whole vocabulary is masked only if the best token is forbidden.
        """
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        rules = json_schema_to_gbnf(schema).encode()
        grammar = llama_cpp.llama_sampler_init_grammar(vocab, rules, b"root")
        self.catch_up(prompt[:-1])
        tokens = list(prompt)
        began = time.perf_counter()
        while len(tokens) == len(prompt) or not llama_cpp.llama_vocab_is_eog(vocab, tokens[-1]):
            self.catch_up(tokens)
            logits = self.logits()
            token = _best_allowed(grammar, logits, np.array([logits.argmax()]))
            if token is None:
                token = _best_allowed(grammar, logits, np.arange(len(logits)))
            assert token is not None
            llama_cpp.llama_sampler_accept(grammar, token)
            tokens.append(token)
        seconds = time.perf_counter() - began
        llama_cpp.llama_sampler_free(grammar)
        return tokens[len(prompt) :], seconds


def _best_allowed(grammar: Any, logits: np.ndarray, tokens: np.ndarray) -> int | None:
    candidates = np.zeros(len(tokens), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    candidates["id"] = tokens
    candidates["logit"] = logits[tokens]
    data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
    array = llama_cpp.llama_token_data_array(data, len(tokens), -1, False)
    llama_cpp.llama_sampler_apply(grammar, ctypes.byref(array))
    best = candidates[candidates["logit"].argmax()]
    return int(best["id"]) if np.isfinite(best["logit"]) else None


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass

"""Reads vLLM's `override_neuron_config`. Each key takes effect, or is refused with the reason."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from specjax.engine.inputs.options import check_options
from specjax.models.loading.precision import type_name
from specjax.utils.errors import OptionError, check_flag, check_names, show

logger = logging.getLogger("specjax")

NAME = "override_neuron_config"
GENERATION = "on_device_generation"
_HOST_VARIABLE = "NEURON_ON_DEVICE_SAMPLING_DISABLED"

# Keys whose behaviour is fixed in specjax. Each has the values that describe that behaviour, which
# are accepted, and the reason to give for refusing any other.
Fixed = Mapping[str, tuple[tuple[Any, ...], str]]
_COMPILERS = "the compiler chooses how weights are tiled"
_NO_KERNELS = "the programs have no custom kernels"
_ALWAYS_DATA = "each request has its own sampling options, which are data and never compiled in"
_FIXED: Fixed = {
    **dict.fromkeys(
        ("attention_layout", "collectives_layout"),
        (("BSH",), "activations are always laid out as batch, sequence, hidden"),
    ),
    "cache_layout": ((), "the cache is a pool of pages"),
    "sparse_attn": (({},), "it would change the answer; a model's own sliding window is applied"),
    "padding_side": (("right",), "sequences always start at their first slot"),
    **dict.fromkeys(("fuse_qkv", "fuse_mlp"), ((True,), "these products are always fused")),
    "on_device_embedding": ((True,), "the embedding is always on the device"),
    **dict.fromkeys(
        ("all_reduce_dtype", "cast_logits_dtype"),
        (("float32", "f32"), "these are always in float32"),
    ),
    **dict.fromkeys(
        ("weight_tiling", "qkv_tiling", "attn_output_transposed", "mlp_out_weight_transpose"),
        ((False,), _COMPILERS),
    ),
    **{f"mlp_{side}_weight_tiling_permute_order": ((), _COMPILERS) for side in ("in", "out")},
    **dict.fromkeys(("fused_rmsnorm_qkv", "fused_rmsnorm_mlp"), ((False,), _NO_KERNELS)),
    **dict.fromkeys(
        ("shard_over_sequence", "sequence_parallel_norm", "sequence_parallel_norm_threshold"),
        ((False,), "a model is cut by its heads, never along the sequence"),
    ),
    "group_query_attention": ((), "key heads are cut, or repeated if there are too few"),
    **dict.fromkeys(
        ("log_softmax_scores", "output_all_logits"), ((False,), "a request asks for `logprobs`")
    ),
    **dict.fromkeys(
        ("is_eagle_target", "is_eagle_draft", "has_pre_attention_norm"),
        ((), "an EAGLE drafter and its norms are recognised from its checkpoint"),
    ),
}
_FIXED_QUANT: Fixed = {
    "quant_dtype": (("s8",), "weights are quantised to int8 only"),
    "quantize_method": (("vector_dynamic",), "each output always has its own scale"),
    "quantize_attn": ((True,), "all matrices are quantised, or none"),
}
_FIXED_BATCHING: Fixed = {"optimized_paged_attention": ((False,), _NO_KERNELS)}
_FIXED_GENERATION: Fixed = {
    **dict.fromkeys(("dynamic", "per_batch_line"), ((True,), _ALWAYS_DATA)),
    "top_p_min_tokens": ((1,), "top_p keeps at least one token"),
    "global_top_k": ((), "sampling always covers the whole vocabulary; set top_k instead"),
    "deterministic": ((False,), "a request's `seed` makes it repeatable"),
}
_CACHE_TYPES = {"s8": "int8", "f16": "float16", "bf16": "bfloat16"}

# Yields the name of an engine option, its value, and the key of the override that asks for it.
Implied = Iterator[tuple[str, Any, str]]


def _refuse(key: str, value: Any, reason: str, advice: str = "Leave it out") -> OptionError:
    return OptionError(f"In {NAME}, {key}={show(value)} cannot be honoured: {reason}. {advice}.")


def _among(value: Any, allowed: tuple[Any, ...]) -> bool:
    return isinstance(value, str | int | dict) and value in allowed


def _section(name: str, given: Any, free: tuple[str, ...], fixed: Fixed) -> dict[str, Any]:
    """Checks one dictionary of the override, and returns those of its `free` keys that are set."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise OptionError(f"{name} must be a dictionary with string keys, but got {show(given)}.")
    check_names(given, (*free, *fixed), name)
    for key, value in given.items():
        if key not in fixed or value is None:
            continue
        allowed, reason = fixed[key]
        if not _among(value, allowed):
            other = f", or give {allowed[0]!r}" if allowed else ""
            raise _refuse(key, value, reason, f"Leave it out{other}")
    return {key: given[key] for key in free if given.get(key) is not None}


def _quant(given: Any) -> Implied:
    section = _section("quant", given, ("dequant_dtype",), _FIXED_QUANT)
    yield "quantize", "int8", "quant"
    if dtype := type_name("dequant_dtype", section.get("dequant_dtype")):
        yield "dtype", dtype, "quant's dequant_dtype"


def _kv_cache_quant(given: Any) -> Implied:
    free = "quant_dtype", "dequant_dtype", "quantize_method"
    section = _section("kv_cache_quant", given, free, {})
    stored = section.get("quant_dtype", "s8")
    method = section.get("quantize_method")
    if not isinstance(stored, str) or stored not in _CACHE_TYPES:
        raise _refuse("quant_dtype", stored, "a cache is in s8, f16 or bf16", "Give one of those")
    if method not in (None, "direct_cast"):
        raise _refuse("quantize_method", method, "the cache's type decides how it is rounded")
    if method and stored == "s8":
        logger.warning("An int8 cache is not cast directly: each token and head gets a scale.")
    read_as = "bfloat16" if stored == "s8" else _CACHE_TYPES[stored]
    if type_name("dequant_dtype", section.get("dequant_dtype")) not in (None, read_as):
        raise _refuse("dequant_dtype", section["dequant_dtype"], f"this cache is read as {read_as}")
    yield "kv_dtype", _CACHE_TYPES[stored], "kv_cache_quant"


def _continuous_batching(given: Any) -> Implied:
    if given is False:
        raise _refuse("continuous_batching", given, "it is always on", "Set max_num_seqs=1 instead")
    names = {"batch_size_for_shared_caches": "max_num_seqs"}
    free = (*names, "max_num_seqs", "max_model_len")
    for key, value in _section("continuous_batching", given, free, _FIXED_BATCHING).items():
        yield names.get(key, key), value, f"continuous_batching's {key}"


_SECTIONS: dict[str, Callable[[Any], Implied]] = {
    "quant": _quant,
    "kv_cache_quant": _kv_cache_quant,
    "continuous_batching": _continuous_batching,
}
KEYS = {*_SECTIONS, GENERATION, *_FIXED}


def _generation(given: Any) -> dict[str, Any]:
    """The keys that are set in `on_device_generation`, which may also be a flag or None."""
    if isinstance(given, bool | None):
        return {}
    free = "do_sample", "temperature", "top_k", "top_p", "eos_token_id", "max_length"
    return _section(GENERATION, given, free, _FIXED_GENERATION)


def implied_options(override: Any) -> Implied:
    """The engine options that the override implies. As in vLLM, an empty section implies none."""
    for key, given in _section(NAME, override, (*_SECTIONS, GENERATION), _FIXED).items():
        if key in _SECTIONS and given != {}:
            yield from _SECTIONS[key](given)
    if (length := _generation(override.get(GENERATION)).get("max_length")) is not None:
        yield "max_model_len", length, f"{GENERATION}'s max_length"


def without_implied(override: Mapping[str, Any]) -> dict[str, Any]:
    """The override without the keys that `implied_options` has turned into engine options."""
    left = {key: given for key, given in override.items() if key == GENERATION}
    if isinstance(given := left.get(GENERATION), Mapping) and "max_length" in given:
        left[GENERATION] = {**given, "max_length": None}
    return left


def samples_on_host(override: Mapping[str, Any]) -> bool:
    """Whether on-device sampling is turned off. The override wins over the environment."""
    variable = os.environ.get(_HOST_VARIABLE, "").strip()
    if variable not in ("", "0", "1"):
        raise OptionError(f"{_HOST_VARIABLE} must be 0 or 1, but is {show(variable)}.")
    given = override.get(GENERATION, {})
    if given == {}:
        return variable == "1"
    return given is None or given is False


def request_defaults(override: Mapping[str, Any]) -> dict[str, Any]:
    """The default sampling options. As in transformers-neuronx, sampling needs `do_sample`."""
    section = _generation(override.get(GENERATION))
    defaults = {name: section.get(name) for name in ("temperature", "top_k", "top_p")}
    defaults = check_options(defaults | {"stop_token_ids": section.get("eos_token_id")}, GENERATION)
    if "do_sample" in section and check_flag("do_sample", section["do_sample"]):
        return {"temperature": 1.0, "top_k": 50} | defaults
    if defaults.get("temperature", 1) not in (0, 1):
        raise _refuse(
            "temperature", section["temperature"], "do_sample is not True", "Set that too"
        )
    if "do_sample" in section or "temperature" in section:
        defaults["temperature"] = 0.0
    return defaults

"""Reads a checkpoint's generation_config.json.

Every setting that would change an answer in transformers is either applied or refused.
"""

import json
from dataclasses import dataclass
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.engine.inputs.options import check_options
from specjax.utils.errors import CheckpointError, OptionError, show
from specjax.utils.imports import import_transformers

# The settings that give an option its default, each with that option's name.
OPTION_SETTINGS = {
    **{name: name for name in ("max_new_tokens", "min_new_tokens", "repetition_penalty")},
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "stop_strings": "stop",
}
_APPLIED = {
    *OPTION_SETTINGS,
    *("do_sample", "temperature", "eos_token_id", "forced_eos_token_id", "min_length"),
    *("suppress_tokens", "begin_suppress_tokens"),
}
# Settings of transformers that leave the answer alone. Any other that it knows is refused.
_HARMLESS = {
    *("max_length", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("transformers_version", "_commit_hash", "_from_model_config"),
    # What is returned, and how it is computed.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    # These have an effect only with num_beams, which is refused.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
    # transformers' own speculative decoding.
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "target_lookbehind", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
# A setting is off when it is null, false, 0 or empty, except for those in the next two sets.
_OFF_AT_ONE = {
    *("num_beams", "num_return_sequences", "typical_p", "guidance_scale"),
    "encoder_repetition_penalty",
}
_NEVER_OFF = {"forced_bos_token_id", "max_time"}
_ONLY_WHEN_SAMPLING = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"}


@dataclass(frozen=True)
class GenerationConfig:
    origin: str
    defaults: dict[str, Any]  # the defaults of a request's options
    eos_token_ids: list[int]
    forced_eos_token_id: int | None  # ends an answer that reaches max_new_tokens
    min_length: int  # of the prompt and the answer together
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    unsupported: dict[str, Any]  # the settings that are on, but that specjax does not apply

    @classmethod
    def read(cls, hf_config: HFConfig) -> "GenerationConfig":
        defaults = {option: hf_config.get(key) for key, option in OPTION_SETTINGS.items()}
        if hf_config.flag("do_sample"):  # as in transformers, only this turns sampling on
            defaults["temperature"] = hf_config.get("temperature", 1.0)
        try:
            defaults = check_options(defaults, hf_config.origin)
        except OptionError as error:
            raise CheckpointError(f"In {hf_config.origin}: {error}") from error
        return cls(
            origin=hf_config.origin,
            defaults=defaults,
            eos_token_ids=hf_config.token_ids("eos_token_id"),
            forced_eos_token_id=min(hf_config.token_ids("forced_eos_token_id"), default=None),
            min_length=hf_config.integer("min_length", 0, low=0),
            suppress_tokens=hf_config.token_ids("suppress_tokens"),
            begin_suppress_tokens=hf_config.token_ids("begin_suppress_tokens"),
            unsupported=_unsupported(hf_config),
        )

    def refuse_unsupported(self, samples: bool, prompt_length: int) -> None:
        """Raises if an unsupported setting would change this request's answer in transformers."""
        without_effect = set()
        if not samples:
            without_effect |= _ONLY_WHEN_SAMPLING
        if prompt_length > 1:
            without_effect.add("forced_bos_token_id")
        if names := [name for name in self.unsupported if name not in without_effect]:
            settings = ", ".join(f"{name}={show(self.unsupported[name])}" for name in names)
            unset = dict.fromkeys(names)
            raise CheckpointError(
                f"{self.origin} sets {settings}, which specjax does not apply. To generate "
                f"without, give generation_config={unset!r}, or --generation-config "
                f"'{json.dumps(unset)}'."
            )


def known_settings() -> set[str]:
    """The names that the installed transformers reads."""
    return set(vars(import_transformers().GenerationConfig()))


def _is_off(name: str, value: Any) -> bool:
    if value is None:
        return True
    if name in _NEVER_OFF:
        return False
    if name in _OFF_AT_ONE:
        return value == 1
    return not value


def _unsupported(hf_config: HFConfig) -> dict[str, Any]:
    others = {
        name: value
        for name, value in hf_config.values.items()
        if name not in _APPLIED and name not in _HARMLESS and not _is_off(name, value)
    }
    if not others:  # the usual case, which need not import transformers
        return {}
    known = known_settings()
    return {name: value for name, value in others.items() if name in known}

"""Checks a call's prompts and options, and turns them into requests that are ready to run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.engine.inputs.generation_config import GenerationConfig, known_settings
from specjax.engine.inputs.prompts import PromptEncoder, Request, derive_seed, is_chat
from specjax.engine.inputs.sampling_params import merge_options, resolve_params
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState
from specjax.models.target import Target
from specjax.ops.api import Platform
from specjax.utils.errors import SpecjaxError, check_integer, check_names


class InputProcessor:
    def __init__(
        self, checkpoint: Checkpoint, target: Target, max_model_len: int, platform: Platform
    ) -> None:
        self._model_eos_ids = checkpoint.config.token_ids("eos_token_id")
        self._tokenizer = checkpoint.tokenizer
        self._vocab_size = target.vocab_size
        self._max_model_len = max_model_len
        self._encoder = PromptEncoder(
            self._tokenizer, self._vocab_size, max_model_len, target.vision, platform.ahead_of_time
        )
        self._stated_config = checkpoint.generation_config
        self._config = GenerationConfig.read(self._stated_config)

        self._engine_defaults = dict(platform.request_defaults)
        for token in self._engine_defaults.get("stop_token_ids", ()):
            name = "For this vocabulary, the platform's stop id"
            check_integer(name, token, 0, self._vocab_size - 1)
        if target.vision:  # its special tokens carry the boxes and classes of a document
            self._engine_defaults["skip_special_tokens"] = False

    def prepare(self, requests: list[Request], shared: Mapping[str, Any]) -> list[RequestState]:
        """All are checked before any runs. `shared` has the call's options, its seed included."""
        states: list[RequestState] = []
        for index, request in enumerate(requests):
            # Samples are numbered through the whole call, unless the request has its own seed.
            first_sample = 0 if "seed" in request.options else len(states)
            try:
                states += self._samples(request.prompt, {**shared, **request.options}, first_sample)
            except SpecjaxError as error:
                if len(requests) == 1:
                    raise
                raise type(error)(f"In prompts[{index}]: {error}") from error
        return states

    def _samples(self, prompt: Any, given: dict[str, Any], first_sample: int) -> list[RequestState]:
        config = self._generation_config(given.get("generation_config"))
        if "min_new_tokens" in given or "min_new_tokens" in config.defaults:
            config = replace(config, min_length=0)  # as in transformers, min_new_tokens wins
        options = merge_options(config.defaults | self._engine_defaults, given)
        tokens, image = self._encoder.read(prompt, options)
        if options.stop:
            self._encoder.needs_tokenizer("a stop string")
        continues = options.chat_template_kwargs.get("continue_final_message")
        starts_text = is_chat(prompt, options) and not continues
        params = resolve_params(
            options, config, self._eos_ids(config), len(tokens), self._vocab_size
        )
        return [
            RequestState(
                tokens,
                params,
                derive_seed(given["seed"], sample),
                self._max_model_len,
                IncrementalDetokenizer(self._tokenizer, tokens, params, starts_text),
                image,
            )
            for sample in range(first_sample, first_sample + params.n)
        ]

    def _generation_config(self, changes: Mapping[str, Any] | None) -> GenerationConfig:
        if not changes:
            return self._config
        stated = self._stated_config
        if new := [name for name in changes if name not in stated.values]:
            check_names(new, sorted(known_settings()), "generation_config")
        origin = f"{stated.origin} with generation_config"
        return GenerationConfig.read(HFConfig({**stated.values, **changes}, origin))

    def _eos_ids(self, config: GenerationConfig) -> list[int]:
        listed = config.eos_token_ids or self._model_eos_ids
        # Fine-tunes often change the tokenizer's EOS and leave the configs as they were.
        own = self._tokenizer.eos_id if self._tokenizer else None
        return listed if own is None else [*listed, own]

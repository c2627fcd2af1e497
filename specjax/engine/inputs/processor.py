"""Checks a call's prompts and options, and turns them into requests that are ready to run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.engine.inputs.chat.messages import last_content
from specjax.engine.inputs.constraint_options import overridden
from specjax.engine.inputs.generation_config import GenerationConfig, known_settings
from specjax.engine.inputs.prompts import PromptEncoder, Request, derive_seed, is_chat
from specjax.engine.inputs.sampling_params import merge_options, resolve_params
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.structured.answers import Structure, Structurer
from specjax.engine.structured.constraint import Constraint
from specjax.models.target import Target
from specjax.ops.api import Platform
from specjax.utils.errors import SpecjaxError, check_integer, check_names


class InputProcessor:
    """Tokenizes prompts and resolves their sampling params.

    From weakest to strongest, an option comes from the checkpoint's generation config, the
    platform, the call and the request.
    """

    def __init__(
        self, checkpoint: Checkpoint, target: Target, max_model_len: int, platform: Platform
    ) -> None:
        self._model_eos_ids = checkpoint.config.token_ids("eos_token_id")
        self.tokenizer = checkpoint.tokenizer
        self._vocab_size = target.vocab_size
        self._max_model_len = max_model_len
        self.encoder = PromptEncoder(
            self.tokenizer, self._vocab_size, max_model_len, target.vision, platform.ahead_of_time
        )
        self._structurer = self.tokenizer and Structurer(self.tokenizer, self._vocab_size)
        self._checkpoint_settings = checkpoint.generation_config
        self._default_config = GenerationConfig.read(self._checkpoint_settings)

        self._engine_defaults = dict(platform.request_defaults)
        for token in self._engine_defaults.get("stop_token_ids", ()):
            name = "For this vocabulary, the platform's stop id"
            check_integer(name, token, 0, self._vocab_size - 1)
        if target.vision:  # a document model writes its boxes and classes as special tokens
            self._engine_defaults["skip_special_tokens"] = False

    def prepare(self, requests: list[Request], shared: Mapping[str, Any]) -> list[RequestState]:
        """Returns a state for each sample of each request, or raises if any request is invalid.

        `shared` holds the options of the whole call, and must include a seed.
        """
        states: list[RequestState] = []
        for index, request in enumerate(requests):
            # A sample's seed derives from its number. Samples are numbered across the whole call,
            # but from 0 in a request that has its own seed.
            first_sample = 0 if "seed" in request.options else len(states)
            given = overridden(shared, request.options)
            try:
                states += self._prepare_samples(request.prompt, given, first_sample)
            except SpecjaxError as error:
                if len(requests) == 1:
                    raise
                raise type(error)(f"In prompts[{index}]: {error}") from error
        return states

    def _prepare_samples(
        self, prompt: Any, given: dict[str, Any], first_sample: int
    ) -> list[RequestState]:
        """The `n` samples of one prompt. `given` holds the options that the user set."""
        config = self._generation_config(given.get("generation_config"))
        if "min_new_tokens" in given or "min_new_tokens" in config.defaults:
            config = replace(config, min_length=0)  # as in transformers, min_new_tokens wins
        options = merge_options(config.defaults | self._engine_defaults, given)
        tokens, image = self.encoder.read(prompt, options)
        if options.stop:
            self.encoder.needs_tokenizer("a stop string")
        if options.is_constrained:
            self.encoder.needs_tokenizer("a grammar")
        params = resolve_params(
            options, config, self._eos_ids(config), len(tokens), self._vocab_size
        )
        chat = is_chat(prompt, options)
        structure = Structure()
        if self._structurer:
            begun = last_content(prompt) if chat and options.continues_message else ""
            structure = self._structurer.structure(tokens, params, chat, begun)
        # A leading space that a grammar has matched must stay in the text.
        starts_text = chat and not options.continues_message and not options.is_constrained
        return [
            RequestState(
                tokens,
                params,
                derive_seed(given["seed"], sample),
                self._max_model_len,
                IncrementalDetokenizer(self.tokenizer, tokens, params, starts_text),
                image,
                structure.grammar and Constraint(structure.grammar, params.stop_token_ids),
                structure.parser,
            )
            for sample in range(first_sample, first_sample + params.n)
        ]

    def _generation_config(self, overrides: Mapping[str, Any] | None) -> GenerationConfig:
        """The checkpoint's generation config, with a request's `generation_config` applied."""
        if not overrides:
            return self._default_config
        settings = self._checkpoint_settings
        if new_names := [name for name in overrides if name not in settings.values]:
            check_names(new_names, sorted(known_settings()), "generation_config")
        origin = f"{settings.origin} with generation_config"
        return GenerationConfig.read(HFConfig({**settings.values, **overrides}, origin))

    def _eos_ids(self, config: GenerationConfig) -> list[int]:
        eos_ids = list(config.eos_token_ids or self._model_eos_ids)
        # Fine-tunes often change the tokenizer's EOS and leave the configs as they were.
        if self.tokenizer and self.tokenizer.eos_id is not None:
            eos_ids.append(self.tokenizer.eos_id)
        return eos_ids

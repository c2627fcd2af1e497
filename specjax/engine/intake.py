"""Checks a call's prompts and options, and turns them into generations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.errors import SpecjaxError, check_integer
from specjax.core.platform import Platform
from specjax.engine.generation import Generation
from specjax.engine.options import checkpoint_defaults, settle_options
from specjax.engine.prompts import PromptEncoder, Request, derive_seed
from specjax.models.target import Target


def _eos_ids(checkpoint: Checkpoint) -> list[int]:
    listed = checkpoint.generation_config.token_ids("eos_token_id")
    listed = listed or checkpoint.config.token_ids("eos_token_id")
    # Fine-tunes often change the tokenizer's EOS and leave the configs as they were.
    own = checkpoint.tokenizer.eos_id if checkpoint.tokenizer else None
    return listed if own is None else [*listed, own]


class Intake:
    def __init__(
        self, checkpoint: Checkpoint, outline: Target, max_model_len: int, platform: Platform
    ) -> None:
        vocab_size = outline.vocab_size
        self._eos_ids = frozenset(id for id in _eos_ids(checkpoint) if 0 <= id < vocab_size)
        self._tokenizer = checkpoint.tokenizer
        self._special_ids = self._tokenizer.special_ids() if self._tokenizer else {}
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        self._encoder = PromptEncoder(
            self._tokenizer, vocab_size, max_model_len, outline.vision, platform.ahead
        )
        self._defaults = checkpoint_defaults(checkpoint.generation_config)
        self._defaults |= platform.request_defaults
        for token in self._defaults.get("stop_token_ids", ()):
            check_integer("For this vocabulary, the platform's stop id", token, 0, vocab_size - 1)
        if outline.vision:  # they carry a page's boxes and classes
            self._defaults["skip_special_tokens"] = False

    def prepare(self, requests: list[Request], shared: Mapping[str, Any]) -> list[Generation]:
        """All are checked before any runs. `shared` has the call's options, its seed included."""
        call_seed = shared["seed"]
        generations: list[Generation] = []
        for index, request in enumerate(requests):
            try:
                given = {**shared, **request.options}
                options = settle_options(
                    self._defaults, given, self._eos_ids, self._special_ids, self._vocab_size
                )
                prompt, picture = self._encoder.read(request.prompt, options)
                options = replace(options, images=())
                if options.stop:
                    self._encoder.needs_tokenizer("a stop string")
            except SpecjaxError as error:
                if len(requests) == 1:
                    raise
                raise type(error)(f"In prompts[{index}]: {error}") from error

            own_seed = request.options.get("seed")
            seed, first = (call_seed, len(generations)) if own_seed is None else (own_seed, 0)
            alike = self._max_model_len, self._tokenizer, picture
            generations += [
                Generation(prompt, options, derive_seed(seed, sample), *alike)
                for sample in range(first, first + options.n)
            ]
        return generations

"""A checkpoint's tokenizer and chat template, through transformers."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.core.errors import CheckpointError, PromptError, summary

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @property
    def eos_id(self) -> int | None:
        return self._backend.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._backend.chat_template)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @functools.cached_property
    def longest_token(self) -> int:
        return max(map(len, self.vocabulary()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        def ids(special: bool) -> list[int]:
            return self._backend.encode(text, add_special_tokens=special, verbose=False)

        tokens, bos = ids(add_special_tokens), self._backend.bos_token_id
        # Text that was templated by hand brings its own BOS.
        doubled = tokens[:2] == [bos, bos] and len(tokens) > len(ids(False))
        return tokens[1:] if doubled else tokens

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def render_chat(
        self, messages: list[dict[str, Any]], template: str | None, variables: Mapping[str, Any]
    ) -> str:
        """Templates run in Jinja's sandbox."""
        opens_reply = not variables.get("continue_final_message")
        options = {"add_generation_prompt": opens_reply, **variables, "tokenize": False}
        try:
            return self._backend.apply_chat_template(messages, chat_template=template, **options)
        except Exception as error:  # a template can raise anything
            raise PromptError(
                f"The chat template failed on these messages ({summary(error)}). "
                "Change the messages, or pass another chat_template."
            ) from error


def _not_about_pytorch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()


def load_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).exists() for name in _FILES):
        return None
    logging.getLogger("transformers").addFilter(_not_about_pytorch)
    from transformers import AutoTokenizer  # slow to import

    try:
        return Tokenizer(
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(
            f"The tokenizer in {folder} does not load ({summary(error)}). It needs an intact "
            "tokenizer.json; a checkpoint's own code is never run."
        ) from error

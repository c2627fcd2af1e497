"""A checkpoint's tokenizer and chat template, through transformers."""

import contextlib
import functools
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.core.errors import CheckpointError, PromptError, show, summary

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

    def special_ids(self) -> dict[str, int]:
        added = self._backend.added_tokens_decoder
        return {token.content: id for id, token in added.items() if token.special}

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
        named = self._backend.chat_template if isinstance(self._backend.chat_template, dict) else {}
        if template and "{" not in template and template not in named:
            raise PromptError(
                f"chat_template must be the text of a Jinja template, but got {show(template)}."
            )
        opens_reply = not variables.get("continue_final_message")
        options = {"add_generation_prompt": opens_reply, **variables, "tokenize": False}
        try:
            return self._backend.apply_chat_template(messages, chat_template=template, **options)
        except Exception as error:  # a template can raise anything
            raise PromptError(
                f"The chat template failed on these messages ({summary(error)}). "
                "Change the messages, or pass another chat_template."
            ) from error


def _not_about_its_models(record: logging.LogRecord) -> bool:
    """Only transformers' tokenizers are used."""
    message = record.getMessage()
    return "PyTorch was not found" not in message and "a model of type ``" not in message


def _encoding(path: Path) -> str:
    if path.suffix not in (".json", ".jinja") or not path.is_file():
        return "utf-8"
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """transformers cannot read the byte-order marks and UTF-16 that Windows editors write."""
    encodings = {path: _encoding(path) for path in folder.iterdir()}
    if set(encodings.values()) == {"utf-8"}:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path, encoding in encodings.items():
            if encoding == "utf-8":
                Path(copy, path.name).symlink_to(path.absolute())
            else:
                Path(copy, path.name).write_text(path.read_text(encoding), "utf-8")
        yield Path(copy)


def load_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).exists() for name in _FILES):
        return None
    for name in ("transformers", "transformers.configuration_utils"):
        logging.getLogger(name).addFilter(_not_about_its_models)
    from transformers import AutoTokenizer  # slow to import

    try:
        with _in_plain_utf8(folder) as plain:
            return Tokenizer(
                AutoTokenizer.from_pretrained(plain, trust_remote_code=False, local_files_only=True)
            )
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(
            f"The tokenizer in {folder} does not load ({summary(error)}). It needs an intact "
            "tokenizer.json; a checkpoint's own code is never run."
        ) from error

"""A checkpoint's tokenizer and chat template, through transformers."""

import contextlib
import functools
import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from specjax.utils.errors import CheckpointError, PromptError, show, summary
from specjax.utils.imports import import_transformers
from specjax.utils.text import as_text

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 upwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(256 + number): byte for number, byte in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._added = dict(backend.added_tokens_decoder)
        self._bytes: dict[int, bytes] = {}

    @property
    def eos_id(self) -> int | None:
        return self._backend.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._backend.chat_template)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def special_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in self._added.items() if token.special}

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def added_tokens(self) -> list[str]:
        """Those that are sought in a text before it is tokenized, whether special or not."""
        return [token.content for token in self._added.values()]

    def describe(self) -> dict[str, Any]:
        """What its tokenizer.json would hold."""
        if not self._backend.is_fast:
            raise CheckpointError("This needs the checkpoint's tokenizer as a tokenizer.json.")
        return json.loads(self._backend.backend_tokenizer.to_str())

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

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """What a token adds to a text. The `first` may lose SentencePiece's leading space."""
        if token not in self._bytes:
            anchor, anchor_text = self._anchor
            self._bytes[token] = self._bytes_of(token, self._decode([anchor, token]), anchor_text)
        if first and self._bytes[token].startswith(b" "):
            return self._bytes_of(token, self._decode([token]), "")
        return self._bytes[token]

    @functools.cached_property
    def _anchor(self) -> tuple[int, str]:
        """An ordinary token and its text. After it, a token decodes as in the middle of a text."""
        token = (self._backend.encode("a", add_special_tokens=False) or [0])[-1]
        return token, self._decode([token])

    def _bytes_of(self, token: int, decoded: str, before: str) -> bytes:
        if "\N{REPLACEMENT CHARACTER}" not in decoded:
            return decoded.removeprefix(before).encode()
        # The token holds a part of a character, which only its name in the vocabulary tells.
        piece = self._backend.convert_ids_to_tokens(token)
        if found := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(found[1])
        if token not in self._added and set(piece) <= _BYTE_ALPHABET.keys():
            return bytes(_BYTE_ALPHABET[character] for character in piece)
        return (piece if token in self._added else decoded.removeprefix(before)).encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(
            tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def chat_template(self, given: str | None, has_tools: bool) -> str:
        """A template's text. `given` is such a text, the name of one of the model's, or None."""
        own = self._backend.chat_template
        named = own if isinstance(own, dict) else {}
        if given and "{" not in given and given not in named:
            raise PromptError(
                f"chat_template must be the text of a Jinja template, but got {show(given)}."
            )
        try:
            return self._backend.get_chat_template(given, [{}] if has_tools else None)
        except ValueError as error:
            raise PromptError(f"No chat template applies ({summary(error)}).") from error

    def template_variables(self) -> dict[str, Any]:
        """Those that every template is given, such as `bos_token`."""
        return dict(self._backend.special_tokens_map)

    def render_chat(
        self, template: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """Runs in Jinja's sandbox, and raises whatever the template does."""
        options = {**variables, "chat_template": template, "tokenize": False}
        return self._backend.apply_chat_template(messages, **options)


def with_date(template: str, date: str | None) -> str:
    """Replaces the clock of transformers, `strftime_now`, with a macro that stands still."""
    if date is None or "strftime_now" not in template:
        return template
    moment = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"%[-_0^]?[A-Za-z]", template)))
    filters = "".join(f" | replace({each!r}, {moment.strftime(each)!r})" for each in directives)
    return (
        f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"
    )


def _not_about_its_models(record: logging.LogRecord) -> bool:
    """Only transformers' tokenizers are used."""
    message = record.getMessage()
    return "PyTorch was not found" not in message and "a model of type ``" not in message


def _encoding(path: Path) -> str:
    if path.suffix not in (".json", ".jinja") or not path.is_file():
        return "utf-8"
    with path.open("rb") as file:
        return as_text(file).encoding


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
    auto_tokenizer = import_transformers().AutoTokenizer

    try:
        with _in_plain_utf8(folder) as plain:
            backend = auto_tokenizer.from_pretrained(
                plain, trust_remote_code=False, local_files_only=True
            )
        return Tokenizer(backend)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(
            f"The tokenizer in {folder} does not load ({summary(error)}). It needs an intact "
            "tokenizer.json; a checkpoint's own code is never run."
        ) from error

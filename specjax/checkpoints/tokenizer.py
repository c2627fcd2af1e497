"""A checkpoint's tokenizer and chat template, through transformers."""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from specjax.utils.errors import CheckpointError, PromptError, show, summary
from specjax.utils.imports import import_transformers
from specjax.utils.text import as_text

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback


def _byte_alphabet() -> dict[str, int]:
    """The byte that each character stands for in a byte-level BPE vocabulary.

    A printable byte is written as itself, and the others as the characters from U+0100 upwards.
    """
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(256 + number): byte for number, byte in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """Wraps a tokenizer of transformers, the `backend`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._added = dict(backend.added_tokens_decoder)
        self._bytes: dict[int, bytes] = {}
        # `token_bytes` of the tokens that have been asked for and are not special.
        self.ordinary_bytes: dict[int, bytes] = {}

    @property
    def eos_id(self) -> int | None:
        return self._backend.eos_token_id

    @property
    def bos_id(self) -> int | None:
        return self._backend.bos_token_id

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
        """The tokens that are split out of a text before it is tokenized, special or not."""
        return [token.content for token in self._added.values()]

    def describe(self) -> dict[str, Any]:
        """The contents of the tokenizer's tokenizer.json."""
        if not self._backend.is_fast:
            raise CheckpointError("This needs the checkpoint's tokenizer as a tokenizer.json.")
        return json.loads(self._backend.backend_tokenizer.to_str())

    @functools.cached_property
    def longest_token(self) -> int:
        """The number of characters in the vocabulary's longest token."""
        return max(map(len, self.vocabulary()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        def encode(with_special: bool) -> list[int]:
            return self._backend.encode(text, add_special_tokens=with_special, verbose=False)

        tokens = encode(add_special_tokens)
        bos = self._backend.bos_token_id
        # Text to which the user has applied a chat template has a BOS already, and gets no second.
        added_second_bos = tokens[:2] == [bos, bos] and len(tokens) > len(encode(False))
        return tokens[1:] if added_second_bos else tokens

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """The bytes that a token adds to a text.

        SentencePiece drops the leading space of a text's `first` token.
        """
        if token not in self._bytes:
            anchor, anchor_text = self._anchor
            self._bytes[token] = self._bytes_of(token, self.decode([anchor, token]), anchor_text)
            if not self.is_special(token):
                self.ordinary_bytes[token] = self._bytes[token]
        if first and self._bytes[token].startswith(b" "):
            return self._bytes_of(token, self.decode([token]), "")
        return self._bytes[token]

    @functools.cached_property
    def _anchor(self) -> tuple[int, str]:
        """An ordinary token and its text. A token that follows it decodes as it would mid-text."""
        tokens = self._backend.encode("a", add_special_tokens=False)
        token = tokens[-1] if tokens else 0
        return token, self.decode([token])

    def _bytes_of(self, token: int, decoded: str, before: str) -> bytes:
        """The token's bytes. `decoded` is the text `before`, followed by the token's text."""
        if "\N{REPLACEMENT CHARACTER}" not in decoded:
            return decoded.removeprefix(before).encode()
        # The token holds part of a character, so its bytes are read from its vocabulary entry.
        piece = self._backend.convert_ids_to_tokens(token)
        if found := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(found[1])
        if token in self._added:
            return piece.encode()
        if set(piece) <= _BYTE_ALPHABET.keys():
            return bytes(_BYTE_ALPHABET[character] for character in piece)
        return decoded.removeprefix(before).encode()

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(
            tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def chat_template(self, given: str | None, has_tools: bool) -> str:
        """The text of the template to use.

        `given` is a template's text, the name of one of the model's templates, or None for the
        model's default.
        """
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

    @property
    def response_template(self) -> dict[str, Any] | None:
        """The checkpoint's own description of its answers, for `response_parser`."""
        return self._backend.response_template

    def response_parser(self, template: dict[str, Any], prefix: list[int], tools: list[Any]) -> Any:
        """transformers' `ResponseParser`, to be fed token ids."""
        if not self._backend.is_fast:
            raise ValueError("The parser needs a tokenizer.json")
        return self._backend.get_response_parser(
            template, prefix=prefix, tools=tools, token_ids=True
        )

    def template_variables(self) -> dict[str, Any]:
        """The variables that transformers gives to every template, such as `bos_token`."""
        return dict(self._backend.special_tokens_map)

    def render_chat(
        self, template: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """Renders a template in Jinja's sandbox. Whatever the template raises is passed on."""
        options = {**variables, "chat_template": template, "tokenize": False}
        return self._backend.apply_chat_template(messages, **options)


def with_date(template: str, date: str | None) -> str:
    """Makes a template print `date` as today, by shadowing `strftime_now` with a macro."""
    if date is None or "strftime_now" not in template:
        return template
    moment = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"%[-_0^]?[A-Za-z]", template)))
    filters = "".join(f" | replace({each!r}, {moment.strftime(each)!r})" for each in directives)
    return (
        f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"
    )


def _encoding(path: Path) -> str:
    if path.suffix not in (".json", ".jinja") or not path.is_file():
        return "utf-8"
    with path.open("rb") as file:
        return as_text(file).encoding


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a temporary copy in which the JSON and Jinja files are plain UTF-8.

    transformers cannot read the byte-order marks and the UTF-16 that Windows editors write.
    """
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

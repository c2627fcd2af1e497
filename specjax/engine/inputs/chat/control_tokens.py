"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.

Before the template runs, each such spelling in the conversation is put between two marks. The
control tokens that the template itself writes have no marks, so the two kinds can be told apart in
its output.
"""

import functools
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from specjax.checkpoints.tokenizer import Tokenizer

# _OPEN and _CLOSE are the marks. _BREAK goes inside a spelling, so that it matches no added token.
# All three are letters and digits, which a template's filters leave unchanged, and are random, so
# that a prompt cannot contain them.
_OPEN, _CLOSE, _BREAK = (f"mark{secrets.token_hex(8)}" for _ in range(3))
_NEVER = -1e9  # a Unigram tokenizer never chooses a piece of this score


def without_marks(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `spellings` that matches. With none, it matches nothing."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _marked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(rf"{_OPEN}\g<0>{_CLOSE}", value)
    if isinstance(value, Mapping):
        return {_marked(key, pattern): _marked(each, pattern) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_marked(each, pattern) for each in value]
    return value


class ControlTokens:
    """Marks and encodes the control tokens of one tokenizer and template.

    They are the tokenizer's special tokens, and any other added tokens that `template` writes.

    DeepSeek's `<｜User｜>` and Qwen's `</tool_response>` are of the second kind.
    """  # noqa: RUF002  (DeepSeek's bars are full-width)

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        special = {text for text in tokenizer.special_ids() if len(text) > 1}
        written = {text for text in tokenizer.added_tokens() if text in template}
        self._spellings = special | {text for text in written if len(text.strip()) > 1}
        self._special = _any_of(special)
        self._all = _any_of(self._spellings)
        self._between_marks = re.compile(f"{_OPEN}({self._all.pattern}){_CLOSE}")

    def mark(self, value: Any) -> Any:
        """Marks the control tokens in every string of a message, a tool or a document."""
        return _marked(value, self._all)

    def mark_answer(self, message: Any) -> Any:
        """Marks only the special tokens, since a model writes others, such as `<think>`, itself."""
        return _marked(message, self._special)

    def encode(self, text: str) -> list[int]:
        """Encodes what a template wrote. Marked control tokens become the tokens of their text."""
        text = self._between_marks.sub(lambda found: _BREAK.join(found[1]), text)
        # A template may have cut a message at a marked token, which leaves an unpaired mark.
        text = without_marks(text)
        if _BREAK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        return self._plain_text_tokenizer.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _plain_text_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that removes each `_BREAK` after it has split out added tokens.

        A marked spelling is thus tokenized together with the text around it, like any other word.
        """
        description = self._tokenizer.describe()
        for token in description["added_tokens"]:
            if token["content"] in self._spellings:
                token["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        if description["normalizer"]:
            steps.append(description["normalizer"])
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
        if description["model"]["type"] == "Unigram":  # its vocabulary holds the control tokens too
            for piece in description["model"]["vocab"]:
                if piece[0] in self._spellings:
                    piece[1] = _NEVER
        description |= {"truncation": None, "padding": None}
        return tokenizers.Tokenizer.from_str(json.dumps(description))

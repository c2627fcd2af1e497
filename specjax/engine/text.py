"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
# Tokens of context, because a tokenizer may drop the space that starts a text.
_CONTEXT = 6
# Bytes that have made no character after this many tokens never will.
_MAX_PENDING = 64


class TextBuilder:
    """`ready` never ends inside a character, nor inside what may become a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: tuple[str, ...]
    ) -> None:
        self._decode, self._stop = decode, stop
        self._longest_stop = max(map(len, stop), default=0)
        self._pending: list[int] = []
        self._text, self._closed = "", False
        self._set_context(list(prompt[-_CONTEXT:]))

    def _set_context(self, tokens: list[int]) -> None:
        # Stray bytes in the context would spoil the bytes after them.
        while tokens and _REPLACEMENT in self._decode(tokens):
            tokens = tokens[1:]
        self._context, self._context_length = tokens, len(self._decode(tokens))

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[self._context_length :]

    def add(self, token: int, may_stop: bool) -> bool:
        """Returns whether a stop string has appeared, and if so cuts the text before it."""
        self._pending.append(token)
        new = self._pending_text()
        whole = new.rstrip(_REPLACEMENT)
        if may_stop and self._cut_at_stop(whole):
            return True
        if whole == new or len(self._pending) >= _MAX_PENDING:
            self._text += new
            if new:
                self._set_context((self._context + self._pending)[-_CONTEXT:])
            self._pending = []
        return False

    def _cut_at_stop(self, new: str) -> bool:
        text, end = self._text + new, len(self._text)
        found = [text.find(stop, max(end - len(stop) + 1, 0)) for stop in self._stop]
        if max(found, default=-1) < 0:
            return False
        self._text, self._pending = text[: min(place for place in found if place >= 0)], []
        return True

    @property
    def length(self) -> int:
        return len(self._text)

    def close(self) -> str:
        if self._pending:
            self._text += self._pending_text()
        self._pending, self._closed = [], True
        return self._text

    @property
    def ready(self) -> str:
        text = self._text
        if not self._closed:
            for start in range(max(len(text) - self._longest_stop + 1, 0), len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop):
                    return text[:start]
        return text

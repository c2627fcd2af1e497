"""Turns an answer's tokens into text as they arrive, and finds its stop strings."""

import bisect
import codecs
import itertools
from collections.abc import Sequence

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.inputs.options import Options


class IncrementalDetokenizer:
    """Builds an answer's text in bytes, since a token may hold only part of a character.

    It keeps two buffers. The text leaves out skipped special tokens and the stop token. The search
    buffer has the end of the prompt and every token, since as in transformers, a stop string may
    include special tokens and may begin in the prompt. Without stop strings it stays empty.

    `starts_text` says that the answer is a text of its own, as in a chat, and does not continue its
    prompt. Some tokenizers then drop the first token's leading space.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int],
        options: Options,
        starts_text: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._skips_special = options.skip_special_tokens
        self._starts_text = starts_text
        self._stops = [stop.encode() for stop in options.stop]
        self._longest_stop = max(map(len, self._stops), default=0)

        self._searched = bytearray(self._prompt_tail(prompt))
        self._text = bytearray()
        # The offset of each token in each buffer, followed by the end of the last token.
        self._searched_offsets = [len(self._searched)]
        self._text_offsets = [0]
        self._first_text_index: int | None = None  # of the first token that is not skipped
        self._closed = False
        self.has_stop_token = False
        self._taken_bytes = 0  # how much of the text `take_ready_text` has returned
        # The (start, end) in the text of each run of drafted tokens that is not yet wholly taken.
        self._drafted: list[tuple[int, int]] = []

    def _prompt_tail(self, prompt: Sequence[int]) -> bytes:
        """As much of the prompt's end as a stop string could overlap."""
        tail = b""
        for token in reversed(prompt):
            if len(tail) >= self._longest_stop:
                break
            tail = self.token_bytes(token) + tail
        return tail

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        return self._tokenizer.token_bytes(token, first) if self._tokenizer else b""

    def _is_skipped(self, token: int) -> bool:
        if self._tokenizer is None or not self._skips_special:
            return False
        return self._tokenizer.is_special(token)

    def spelling(self, token: int, index: int) -> bytes:
        """The bytes that `token` has, or would have, at position `index` of the answer."""
        is_first = self._first_text_index is None or index <= self._first_text_index
        return self.token_bytes(token, first=self._starts_text and is_first)

    def add(self, token: int, may_stop: bool, is_stop_token: bool = False) -> bool:
        """Appends a token, and returns whether it completes a stop string.

        If it does, the text is cut before that string. Without `may_stop`, none is looked for.
        """
        self.has_stop_token = is_stop_token
        if not is_stop_token and not self._is_skipped(token):
            index = len(self._text_offsets) - 1
            self._text += self.spelling(token, index)
            if self._first_text_index is None:
                self._first_text_index = index
        self._text_offsets.append(len(self._text))
        if not self._stops:
            return False

        token_start = len(self._searched)
        self._searched += self.token_bytes(token)
        self._searched_offsets.append(len(self._searched))
        if not may_stop:
            return False
        stop_start = self._find_stop(token_start)
        if stop_start is None:
            return False
        del self._text[self._to_text_offset(stop_start) :]
        return True

    def add_ordinary(self, tokens: Sequence[int]) -> bool:
        """A fast path of `add` for all of a round's tokens, none of which may be a stop token.

        Returns whether it added them. It adds none if the text has no token yet, if a token is
        special or new to the tokenizer's cache, or if a stop string may appear. The caller must
        then `add` them one by one.
        """
        tokenizer = self._tokenizer
        if tokenizer is None or self._first_text_index is None:
            return False
        try:
            spellings = list(map(tokenizer.ordinary_bytes.__getitem__, tokens))
        except KeyError:
            return False
        if self._stops:
            tail = self._searched[-self._longest_stop :] + b"".join(spellings)
            for stop in self._stops:
                if stop in tail:
                    return False
            for spelling in spellings:
                self._searched += spelling
                self._searched_offsets.append(len(self._searched))
        for spelling in spellings:
            self._text += spelling
            self._text_offsets.append(len(self._text))
        return True

    def mark_drafted(self, start: int, end: int) -> None:
        """Records that the answer's tokens `[start:end]` were drafted."""
        self._drafted.append((self._text_offsets[start], self._text_offsets[end]))

    def _find_stop(self, token_start: int) -> int | None:
        """The offset of the earliest stop string that ends in the token at `token_start`."""
        matches = []
        for stop in self._stops:
            offset = self._searched.find(stop, max(token_start - len(stop) + 1, 0))
            if offset >= 0:
                matches.append(offset)
        return min(matches, default=None)

    def _to_text_offset(self, searched_offset: int) -> int:
        """Converts an offset in the search buffer to one in the text."""
        next_token = bisect.bisect(self._searched_offsets, searched_offset)
        if next_token == 0:  # the offset is in the prompt
            return 0
        if next_token == len(self._searched_offsets):
            return len(self._text)
        # Counted back from the token's end, since the text may lack the token's leading space, or
        # the whole token.
        bytes_to_token_end = self._searched_offsets[next_token] - searched_offset
        token_start = self._text_offsets[next_token - 1]
        token_end = self._text_offsets[next_token]
        return max(token_end - bytes_to_token_end, token_start)

    def close(self) -> str:
        """Returns the whole text. From now on, `take_ready_text` holds nothing back."""
        self._closed = True
        return self._text.decode(errors="replace")

    def take_ready_text(self) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text that is new since the last call, and the drafted ranges within it.

        An incomplete character is held back, and so is text that may turn into a stop string.
        """
        ready_start = self._taken_bytes
        ready_end = len(self._text)
        if self._stops and not self._closed:
            ready_end = self._to_text_offset(self._start_of_possible_stop())
        ready = self._text[ready_start:ready_end]
        text, num_bytes = codecs.utf_8_decode(ready, "replace", self._closed)
        self._taken_bytes += num_bytes

        drafted_ranges = []
        held_back = []
        for start, end in self._drafted:
            if end > self._taken_bytes:
                held_back.append((start, end))
            # Clips the range to the bytes that were taken, and makes it relative to them.
            start = start - ready_start if start > ready_start else 0
            end = end - ready_start if end < self._taken_bytes else num_bytes
            if len(text) != num_bytes:  # a character belongs to the token that completes it
                start = _count_whole_characters(ready[:start])
                end = _count_whole_characters(ready[:end])
            if start < end:
                drafted_ranges.append((start, end))
        self._drafted = held_back
        return text, drafted_ranges

    def _start_of_possible_stop(self) -> int:
        """The offset of the search buffer's longest suffix that begins a stop string."""
        end = len(self._searched)
        for offset in range(max(end - self._longest_stop + 1, 0), end):
            if any(stop.startswith(self._searched[offset:]) for stop in self._stops):
                return offset
        return end

    def before_stop(self, tokens: Sequence[int]) -> list[int]:
        """The answer's `tokens` without a stop token or stop string, but with skipped tokens."""
        length = len(self._text)
        if length == self._text_offsets[-1]:
            return list(tokens[:-1] if self.has_stop_token else tokens)
        assert self._tokenizer
        num_whole = bisect.bisect(self._text_offsets, length) - 1
        rest = self._text[self._text_offsets[num_whole] :].decode(errors="replace")
        return [*tokens[:num_whole], *self._tokenizer.encode(rest, add_special_tokens=False)]

    @property
    def num_taken_tokens(self) -> int:
        """How many tokens `take_ready_text` has returned whole. No later one can change those."""
        if self._closed:
            return len(self._text_offsets) - 1
        return bisect.bisect(self._text_offsets, self._taken_bytes) - 1

    def prompt_shares(self, prompt: Sequence[int], given: object) -> list[bytes]:
        """Each token's bytes. If a text was `given`, a BOS that was added to it has none."""
        shares = list(map(self.token_bytes, prompt))
        first = 0
        if isinstance(given, str) and self._tokenizer and self._tokenizer.is_special(prompt[0]):
            first = 0 if given.encode().startswith(shares[0]) else 1
        if first:
            shares[0] = b""
        if first < len(prompt):
            shares[first] = self.token_bytes(prompt[first], first=True)
        return shares

    def token_shares(self, first: int, last: int) -> list[bytes]:
        """The bytes in the text of tokens `[first:last]`. A skipped or cut-off one has none."""
        bounds = itertools.pairwise(self._text_offsets[first : last + 1])
        return [bytes(self._text[start:end]) for start, end in bounds]


def _count_whole_characters(data: bytearray) -> int:
    text, _ = codecs.utf_8_decode(data, "replace", False)
    return len(text)

"""Turns an answer's tokens into text as they arrive, and finds its stop strings."""

import bisect
import codecs
import itertools
from collections.abc import Sequence

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.inputs.options import Options


class IncrementalDetokenizer:
    """Works on bytes, since a token may hold a part of a character.

    As in transformers, stop strings are sought in the bytes of all tokens, special ones included,
    and a match may begin in the prompt. `starts_text` is whether the answer is a text of its own,
    as in a chat, and not the continuation of its prompt.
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

        self._searched = bytearray(self._end_of(prompt))  # where stop strings are sought
        self._shown = bytearray()  # the text, which may skip special tokens
        # Where each token begins in each of those, and where the last one ends.
        self._searched_offsets = [len(self._searched)]
        self._shown_offsets = [0]
        self._first_shown: int | None = None  # the number of the first token that is not skipped
        self._closed = False
        self._taken_bytes = 0
        # The (start, end) in `_shown` of each run of drafts that has not all been taken.
        self._drafted: list[tuple[int, int]] = []

    def _end_of(self, prompt: Sequence[int]) -> bytes:
        end = b""
        for token in reversed(prompt):
            if len(end) >= self._longest_stop:
                break
            end = self._bytes(token) + end
        return end

    def _bytes(self, token: int, first: bool = False) -> bytes:
        return self._tokenizer.token_bytes(token, first) if self._tokenizer else b""

    def _is_skipped(self, token: int) -> bool:
        if self._tokenizer is None or not self._skips_special:
            return False
        return self._tokenizer.is_special(token)

    def spelling(self, token: int, index: int) -> bytes:
        """The bytes that `token` has, or would have, as number `index` of the answer."""
        first = self._first_shown is None or index <= self._first_shown
        return self._bytes(token, self._starts_text and first)

    def add(self, token: int, may_stop: bool, is_stop_token: bool = False) -> bool:
        """Returns whether a stop string has appeared, and if so cuts the text before it."""
        index = len(self._shown_offsets) - 1
        if not is_stop_token and not self._is_skipped(token):
            self._shown += self.spelling(token, index)
            if self._first_shown is None:
                self._first_shown = index
        self._shown_offsets.append(len(self._shown))
        if not self._stops:
            return False

        start = len(self._searched)
        self._searched += self._bytes(token)
        self._searched_offsets.append(len(self._searched))
        if not may_stop:
            return False
        places = (self._searched.find(stop, max(start - len(stop) + 1, 0)) for stop in self._stops)
        earliest = min((place for place in places if place >= 0), default=None)
        if earliest is not None:
            del self._shown[self._shown_before(earliest) :]
        return earliest is not None

    def add_ordinary(self, tokens: Sequence[int]) -> bool:
        """A quicker `add` for a round's tokens, of which none is a stop token.

        Adds nothing and returns False unless the text has begun, and no stop string appears.
        """
        tokenizer = self._tokenizer
        if tokenizer is None or self._first_shown is None:
            return False
        spellings = list(map(tokenizer.token_bytes, tokens))
        if self._stops:
            tail = self._searched[-self._longest_stop :] + b"".join(spellings)
            if any(map(tail.__contains__, self._stops)):
                return False
            for spelling in spellings:
                self._searched += spelling
                self._searched_offsets.append(len(self._searched))
        for token, spelling in zip(tokens, spellings, strict=True):
            if not (self._skips_special and tokenizer.is_special(token)):
                self._shown += spelling
            self._shown_offsets.append(len(self._shown))
        return True

    def mark_drafted(self, start: int, end: int) -> None:
        """Notes that the answer's tokens from number `start` to `end` were drafted."""
        self._drafted.append((self._shown_offsets[start], self._shown_offsets[end]))

    def _shown_before(self, place: int) -> int:
        """How many bytes of the text come before a place in the searched bytes."""
        following = bisect.bisect(self._searched_offsets, place)
        if following == 0:
            return 0
        if following == len(self._searched_offsets):
            return len(self._shown)
        # Counted from the token's end, since the text may lack its first space, or all of it.
        rest = self._searched_offsets[following] - place
        return max(self._shown_offsets[following] - rest, self._shown_offsets[following - 1])

    def close(self) -> str:
        """The whole text. Nothing is held back from now on."""
        self._closed = True
        return self._shown.decode(errors="replace")

    def take_ready_text(self) -> tuple[str, list[tuple[int, int]]]:
        """The text since the last call, and the (start, end) of each drafted stretch of it.

        An unfinished character, and what may be the start of a stop string, are held back.
        """
        first = self._taken_bytes
        last = len(self._shown)
        if self._stops and not self._closed:
            last = self._shown_before(self._start_of_possible_stop())
        ready = self._shown[first:last]
        text, size = codecs.utf_8_decode(ready, "replace", self._closed)
        self._taken_bytes += size

        stretches = []
        held_back = []
        for start, end in self._drafted:
            if end > self._taken_bytes:
                held_back.append((start, end))
            start = start - first if start > first else 0
            end = end - first if end - first < size else size
            if len(text) != size:  # a character belongs to the token that completes it
                start = _whole_characters(ready[:start])
                end = _whole_characters(ready[:end])
            if start < end:
                stretches.append((start, end))
        self._drafted = held_back
        return text, stretches

    def _start_of_possible_stop(self) -> int:
        end = len(self._searched)
        for place in range(max(end - self._longest_stop + 1, 0), end):
            if any(stop.startswith(self._searched[place:]) for stop in self._stops):
                return place
        return end

    def token_shares(self) -> list[bytes]:
        """Each token's bytes in the text, so none for those that were skipped or cut off."""
        return [bytes(self._shown[a:b]) for a, b in itertools.pairwise(self._shown_offsets)]


def _whole_characters(data: bytearray) -> int:
    return len(codecs.utf_8_decode(data, "replace", False)[0])

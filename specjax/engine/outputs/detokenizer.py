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
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._closed = False
        self._taken_bytes = 0
        self.length = 0  # in whole characters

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
            shown = self.spelling(token, index)
            self._shown += shown
            self.length += len(self._decoder.decode(shown))
            if self._first_shown is None:
                self._first_shown = index
        start = len(self._searched)
        self._searched += self._bytes(token)
        self._searched_offsets.append(len(self._searched))
        self._shown_offsets.append(len(self._shown))
        if not may_stop or not self._stops:
            return False

        places = (self._searched.find(stop, max(start - len(stop) + 1, 0)) for stop in self._stops)
        earliest = min((place for place in places if place >= 0), default=None)
        if earliest is not None:
            del self._shown[self._shown_before(earliest) :]
        return earliest is not None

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

    def take_ready_text(self) -> str:
        """The text since the last call, but no unfinished character or start of a stop string."""
        end = len(self._shown)
        if self._stops and not self._closed:
            end = self._shown_before(self._start_of_possible_stop())
        ready = self._shown[self._taken_bytes : end]
        text, used_bytes = codecs.utf_8_decode(ready, "replace", self._closed)
        self._taken_bytes += used_bytes
        return text

    def _start_of_possible_stop(self) -> int:
        end = len(self._searched)
        for place in range(max(end - self._longest_stop + 1, 0), end):
            if any(stop.startswith(self._searched[place:]) for stop in self._stops):
                return place
        return end

    def token_shares(self) -> list[bytes]:
        """Each token's bytes in the text, so none for those that were skipped or cut off."""
        return [bytes(self._shown[a:b]) for a, b in itertools.pairwise(self._shown_offsets)]

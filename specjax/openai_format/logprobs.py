"""Writes log-probabilities, for an answer whole or in parts."""

import codecs
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import TokenLogprob

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity


class _Named(NamedTuple):
    token: str
    logprob: float | None
    bytes: list[int]


class _Step(NamedTuple):
    chosen: _Named
    top: list[_Named] | None  # None for a prompt's first token


class LogprobWriter:
    """A token is named by the text that it adds, so that the names concatenate to the answer.

    A character belongs to the token that completes it. A stop token or stop string belongs to none.
    """

    def __init__(self, answer: RequestState, is_chat: bool) -> None:
        self._answer = answer
        self._is_chat = is_chat
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._steps: list[_Step] = []  # those that have not been taken
        self._num_tokens = 0  # of the answer, that have been named
        self._text_offset = 0

    def add_prompt(self, shares: Sequence[bytes], text: str) -> None:
        """For a prompt that is echoed as `text`. `shares` are the bytes of its tokens."""
        answer = self._answer
        if answer.params.prompt_logprobs is None:
            self._text_offset = len(text)
            return
        spell = answer.detokenizer.token_bytes
        last = len(shares) - 1
        for index, entry in enumerate(answer.prompt_logprobs):
            self._add(answer.prompt[index], shares[index], entry, spell, is_last=index == last)

    def take(self, end: int) -> dict[str, Any]:
        """Those that are new among the answer's first `end` tokens, whose text must be final."""
        answer = self._answer
        shares = answer.detokenizer.token_shares(self._num_tokens, end)
        for index, share in enumerate(shares, self._num_tokens):
            spell = partial(answer.detokenizer.spelling, index=index)
            is_last = answer.result is not None and index == end - 1
            self._add(answer.tokens[index], share, answer.logprobs[index], spell, is_last)
        self._num_tokens = end
        steps = self._steps
        self._steps = []
        return _for_chat(steps) if self._is_chat else self._for_text(steps)

    def _add(
        self,
        token: int,
        share: bytes,
        entry: TokenLogprob | None,
        spell: Callable[[int], bytes],
        is_last: bool,
    ) -> None:
        """The names of a token's alternatives are all distinct."""
        name = self._decoder.decode(share, final=is_last)
        if entry is None:
            self._steps.append(_Step(_Named(name, None, list(share)), None))
            return
        chosen = _Named(name, max(entry.logprob, _LOWEST), list(share))
        taken = {name}
        top = []
        for other, logprob in entry.top.items():
            if other == token:
                top.append(chosen)
                continue
            data = spell(other)
            name = _name(data)
            if name in taken:
                name = f"token_id:{other}"
            taken.add(name)
            top.append(_Named(name, max(logprob, _LOWEST), list(data)))
        self._steps.append(_Step(chosen, top))

    def _for_text(self, steps: list[_Step]) -> dict[str, Any]:
        tokens = [chosen.token for chosen, _ in steps]
        offsets = list(itertools.accumulate(map(len, tokens), initial=self._text_offset))
        self._text_offset = offsets.pop()
        return {
            "tokens": tokens,
            "token_logprobs": [chosen.logprob for chosen, _ in steps],
            "top_logprobs": [
                None if top is None else {each.token: each.logprob for each in top}
                for _, top in steps
            ],
            "text_offset": offsets,
        }


def _for_chat(steps: list[_Step]) -> dict[str, Any]:
    content = [
        chosen._asdict() | {"top_logprobs": [each._asdict() for each in top or ()]}
        for chosen, top in steps
    ]
    return {"content": content}


def _name(data: bytes) -> str:
    """A token's text. If that is not whole characters, its bytes are spelt out as OpenAI does."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
